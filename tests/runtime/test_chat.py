"""The chat: with turns from a pipe, and on a real terminal."""

import io
import itertools
import json
import os
import select
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from conftest import IDENTITY
from gguf_models import own_tokenizer, random_model
from helpers import (
    NATIVE_FORMAT,
    WORDS,
    Decoder,
    Dropped,
    Sampling,
    chat,
    command,
    generate,
    load_tokenizer,
    read_chats,
    read_lines,
)

from niels_gpt.evaluation.answers import Answerer
from niels_gpt.runtime.conversation import Conversation, talk

SYSTEM = {"role": "system", "content": "Be brief."}
PATIENCE_SECONDS = 300


@pytest.fixture
def piped(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def pipe(*lines, encoding="utf-8"):
        data = "".join(f"{line}\r\n" for line in lines).encode(encoding)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))

    return pipe


def random_conversation(default_system=None, **shape):
    saved = random_model(own_tokenizer("unigram"), **shape)
    tokenizer = load_tokenizer(saved.tokenizer.definition, replace(NATIVE_FORMAT, default_system=default_system), "")
    return saved.model, tokenizer, Conversation(Decoder(saved.model, None), tokenizer, 6, Sampling())


@pytest.mark.parametrize(("flags", "encoding"), [((), "utf-16"), (("--quantize", "int8", "--top-k", 1), "utf-8-sig")])
def test_each_line_is_a_turn_and_only_answers_go_to_standard_output(chat_run, piped, flags, encoding):
    piped("Who are you?", "", "/reset", "Hello", "/quit", "Who are you?", encoding=encoding)
    done = command("chat", "--model", chat_run, *flags)
    assert done.out == f"{IDENTITY}\nHello there!\n"
    assert done.err.count("tokens/s") == 2


def test_a_saved_chat_is_one_that_fit_reads_and_nothing_is_overwritten(bundle, piped, tmp_path):
    (tmp_path / "chat-1.jsonl").write_text("mine")
    piped(
        "/save", "Who are you?", "/system Be brief.", "/save", "/system", "/save 'my chat.jsonl'", "/save chat-1.jsonl"
    )
    error = command("chat", "--model", bundle, code=2).err
    assert all(part in error for part in ("nothing to save", "chat-1.jsonl exists", "2 of the lines"))
    assert (tmp_path / "chat-1.jsonl").read_text() == "mine"
    assert read_lines("chat-2.jsonl") == [{"messages": [SYSTEM, *chat("Who are you?", IDENTITY)]}]
    assert [record.content for record in read_chats(["my chat.jsonl"], Dropped())] == [chat("Who are you?", IDENTITY)]


def test_a_default_system_turn_is_saved_and_comes_back_when_the_users_is_removed(piped, capsys):
    model, tokenizer, conversation = random_conversation(default_system="Be brief.")
    piped("Hi", "/save", "/reset", "/system Rhyme.", "Hi", "/save", "/reset", "/system", "Hi", "/save")
    talk(conversation)
    assert "the model's default again: Be brief." in capsys.readouterr().err
    for number, system in enumerate(["Be brief.", "Rhyme.", "Be brief."], 1):
        *asked, answer = read_lines(f"chat-{number}.jsonl")[0]["messages"]
        assert asked == [{"role": "system", "content": system}, *chat("Hi")]
        assert answer["content"] == generate(model, tokenizer, asked, 6)["output_text_for_scoring"]


def test_a_refused_line_costs_nothing_else(bundle, piped):
    piped("/rest", "long " * 500, "/system" + " long" * 500, "Who are you?", "/save no/such/folder")
    done = command("chat", "--model", bundle, code=2)
    assert done.out == f"{IDENTITY}\n"
    for part in ("/rest is not a command", "That message is", "That system turn is", "Cannot save the chat"):
        assert part in done.err


def test_bad_flags_are_refused_before_a_model_is_looked_for():
    for flag, value, message in (("--top-p", 2, "top_p must be"), ("--max-new-tokens", 0, "1 or more")):
        assert message in command("chat", "--model", "absent", flag, value, code=2).err


def test_the_trainers_chat_is_bound_by_the_context_alone_but_cuts_off_a_loop(piped, monkeypatch):
    saved = random_model(own_tokenizer("bpe"), max_seq_len=480)
    monkeypatch.setattr("niels_gpt.formats.load.open_model", lambda *_, **__: saved)
    room = 480 - len(saved.tokenizer.chat_format.encode_prompt(chat("Hi"), saved.tokenizer.encode))
    for period, flags, tokens, note in (
        (900, (), room, "at the limit"),
        (5, (), 256, "round in circles"),
        (5, ("--max-new-tokens", 400), 400, "at the limit"),
    ):
        said_next = itertools.cycle(range(20, 20 + period))
        monkeypatch.setattr(Sampling, "choose", lambda *_, ids=said_next, **__: next(ids))
        piped("Hi")
        said = command("chat", "--model", "random", *flags).err
        assert f"({tokens} tokens" in said and note in said
        if not flags:
            (prediction,) = Answerer(saved)([SimpleNamespace(prompt=[2] * (480 - room))])
            due = [20 + (tokens + n) % period for n in range(tokens)]
            assert prediction.text == saved.tokenizer.decode(due).strip()


def test_a_turn_computes_only_what_is_new_and_answers_as_generate_does():
    model, tokenizer, _ = random_conversation()
    computed = []
    model.blocks[0].register_forward_pre_hook(lambda block, inputs: computed.append(inputs[0].size(1)))
    conversation, held = Conversation(Decoder(model, None), tokenizer, 6, Sampling()), []
    for turn in range(8):
        conversation.system = [SYSTEM] if turn >= 5 else []
        computed.clear()
        pieces = conversation.ask(WORDS[turn])
        answer, prefill = "".join(pieces), computed[0]
        messages = [*conversation.system, *conversation.turns, *chat(WORDS[turn])]
        assert pieces.result == generate(model, tokenizer, messages, 6)
        prompt = pieces.result["prompt_token_ids"]
        assert prefill == len(prompt) - len(os.path.commonprefix([held, prompt]))  # noqa: RUF071
        assert turn in (0, 5) or prefill < 25
        held = prompt + pieces.result["generated_token_ids"][:-1]
        conversation.remember(WORDS[turn], answer)


def test_a_full_context_drops_the_oldest_turns_now_and_then_and_says_so(piped, capsys):
    model, tokenizer, conversation = random_conversation(max_seq_len=200)
    piped("/system Be brief.", *WORDS[:30], "/save all.jsonl")
    talk(conversation)
    assert 2 <= capsys.readouterr().err.count("The context is full") <= 8  # each time, the cache is filled anew
    (saved,) = read_lines("all.jsonl")
    assert [turn["content"] for turn in saved["messages"][1::2]] == WORDS[:30]
    seen = [SYSTEM, *saved["messages"][1 + conversation.forgotten : -1]]
    result = generate(model, tokenizer, seen, 6)
    assert result["output_text_for_scoring"] == saved["messages"][-1]["content"]
    assert len(result["prompt_token_ids"]) > 100


# A bundle's command, with a model that answers Paint with escape sequences, and waits for ever in the midst of Stall.
ON_A_TERMINAL = """
import fcntl, signal, sys, termios, time
from pathlib import Path
from niels_gpt.runtime import cli, conversation

fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)
ask = conversation.Conversation.ask

def stalling(pieces):
    yield "Well, "
    time.sleep(3600)

def scripted(self, text):
    stream = ask(self, text)
    if text == "Paint":
        stream._chunks = iter(["\\x1b", "]0;title\\x07\\x9b2J\\rred"])
    if text == "Stall":
        stream._chunks = stalling(stream._chunks)
    return stream

conversation.Conversation.ask = scripted
sys.exit(cli.main(Path(sys.argv.pop(1))))
"""


class Terminal:
    def __init__(self, descriptor):
        self.descriptor = descriptor

    def press(self, keys, until="\n> "):
        """What appears in reply."""
        os.write(self.descriptor, keys.encode(errors="surrogateescape"))
        shown = b""
        while until.encode() not in shown.replace(b"\x1b[?2004h", b""):
            assert select.select([self.descriptor], [], [], PATIENCE_SECONDS)[0], shown
            shown += os.read(self.descriptor, 4096)
        return shown.decode(errors="replace")


@contextmanager
def on_a_terminal(*arguments, cwd):
    ours, theirs = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull, "LC_ALL": "C.UTF-8"}
    environment["PYTHONIOENCODING"] = "utf-8:strict"  # as in any locale but that one
    line = [sys.executable, "-c", ON_A_TERMINAL, *arguments]
    with subprocess.Popen(line, **streams, cwd=cwd, env=environment, start_new_session=True) as process:
        os.close(theirs)
        try:
            yield Terminal(ours), process
        finally:
            process.kill()
            os.close(ours)


def test_a_session_on_a_terminal(bundle, tmp_path):
    left, up, control_a, control_c, control_d = "\x1b[D", "\x1b[A", "\x01", "\x03", "\x04"
    with on_a_terminal(bundle, "--chat", "--device", "cpu", cwd=tmp_path) as (terminal, process):
        assert "/help" in terminal.press("")
        shown = terminal.press(f"ho are yo?{left}u{control_a}W\n")
        assert IDENTITY in shown and "tokens/s" in shown
        assert "A new chat" in terminal.press("/reset\n")
        assert IDENTITY in terminal.press(f"{up}{up}\n")

        terminal.press("Stall\n", until="Well, ")
        assert "stopped" in terminal.press(control_c)
        shown = terminal.press("Paint\n")
        assert r"\x1b]0;title\x07\x9b2J\rred" in shown
        assert not any(raw in shown for raw in ("\x1b]", "\x07", "\x9b"))

        assert "not Unicode text" in terminal.press("caf\udcff au lait\n")
        terminal.press("/system Be brief.\n")
        assert "chat-1.jsonl" in terminal.press("/save\n")
        terminal.press(control_d, until="\n")
        assert process.wait(PATIENCE_SECONDS) == 0
    turns = chat("Who are you?", IDENTITY, "Stall", "Well, ", "Paint", "\x1b]0;title\x07\x9b2J\rred")
    assert json.loads((tmp_path / "chat-1.jsonl").read_text()) == {"messages": [SYSTEM, *turns]}
