"""A chat in the terminal."""

import io
import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from tokenizers import Tokenizer

from .chat_format import Message
from .decoder import Decoder
from .errors import UserError
from .generation import Stream
from .request import RequestBuilder, checked_cap, encode_prompt
from .sampling import Sampling
from .terminal import log, show
from .tokenizer import chat_format_of

HELP = """\
/reset         start a new chat
/system TEXT   set the system turn; without TEXT, go back to the model's default, or to none
/save [FILE]   write the chat to a new JSON Lines file
/quit          leave, as Ctrl-D does
Ctrl-C stops an answer. To begin a message with a slash, type two."""


class Conversation:
    """The turns of a chat so far, with a decoder that has them in its KV cache."""

    def __init__(
        self, decoder: Decoder, tokenizer: Tokenizer, cap: int | None, sampling: Sampling, unbound: bool = False
    ) -> None:
        """If `unbound`, only the context limits `cap`, and without one an answer may take all that is left of it."""
        self.decoder, self.tokenizer, self.sampling = decoder, tokenizer, sampling
        self.config = replace(decoder.config, max_new_tokens=decoder.config.max_seq_len) if unbound else decoder.config
        self.cap, self.open_ended = checked_cap(self.config, cap), unbound and cap is None
        # Keeping the default cap free would leave a small model half its context to remember with.
        self.least_room = cap or max(1, min(self.cap, self.config.max_seq_len // 4))
        # Spelled out, so that a saved chat holds what the model saw.
        self.system = self.default_system = _system_turn(chat_format_of(tokenizer).default_system or "")
        self.turns: list[Message] = []
        self.forgotten = 0  # how many of the oldest turns the model no longer sees

    def ask(self, text: str) -> Stream:
        """Stream the answer to `text`, after forgetting the oldest turns if it needs their room."""
        # Forgetting spoils the whole cache, so a quarter of the exchanges go at once, and the next turns are quick.
        at_once = 2 * max(1, (len(self.turns) - self.forgotten) // 8)
        for first in (self.forgotten, *range(self.forgotten + at_once, len(self.turns) + 1, 2)):
            messages = [*self.system, *self.turns[first:], {"role": "user", "content": text}]
            if (room := self._room_after(messages)) >= self.least_room:
                self.forgotten = first
                cap = room if self.open_ended else min(self.cap, room)
                request = RequestBuilder(self.config, self.tokenizer, cap, **self.sampling.given()).chat(messages)
                return Stream(self.decoder, self.tokenizer, replace(request, open_ended=self.open_ended))
        raise UserError(
            f"That message is {self.least_room - room:,} tokens too long: the context of {self.config.max_seq_len:,} "
            f"must also hold {'the system turn and ' * len(self.system)}{self.least_room} for the answer. Shorten it."
        )

    def set_system(self, text: str) -> None:
        """Set the system turn. Empty text restores the model's default."""
        system = _system_turn(text)
        excess = self.least_room - self._room_after([*system, {"role": "user", "content": "?"}])
        if system and excess > 0:
            raise UserError(f"That system turn is {excess:,} tokens too long to leave room for a chat. Shorten it.")
        self.system = system or self.default_system

    def _room_after(self, messages: list[Message]) -> int:
        return self.config.max_seq_len - len(encode_prompt(self.config, self.tokenizer, messages))

    def remember(self, text: str, answer: str) -> None:
        self.turns += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]


def _system_turn(text: str) -> list[Message]:
    return [{"role": "system", "content": text}] if text.strip() else []


def talk(conversation: Conversation) -> None:
    """Answer what is typed, or each line of standard input, until that ends."""
    refused, typed = 0, sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):  # a wrong byte then costs its message, and not the chat
        encoding = None if typed else json.detect_encoding(sys.stdin.buffer.peek(4)[:4])
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    for line in _typed_lines() if typed else (line.rstrip("\r\n") for line in sys.stdin):
        try:
            if line.strip() in ("/quit", "/exit"):
                break
            if line.startswith("/") and not line.startswith("//"):
                _run_command(conversation, *line.split(maxsplit=1))
            elif line.strip():
                _answer(conversation, line.removeprefix("/"))
        except UserError as error:
            refused += 1
            log(str(error))
        except KeyboardInterrupt:
            if not typed:
                raise
    if refused and not typed:
        raise UserError(f"{refused} of the lines could not be used.")


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows edits lines by itself
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one message
    log("Type a message, /help for the commands, or Ctrl-D to leave.")
    while True:
        try:
            log("")
            if not sys.stdout.isatty():  # then it is a file of answers
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            log("\n(Ctrl-D or /quit leaves.)")
        except EOFError:
            log("")
            return


def _answer(conversation: Conversation, text: str) -> None:
    started, forgotten = time.perf_counter(), conversation.forgotten
    stream = conversation.ask(text)
    if exchanges := (conversation.forgotten - forgotten) // 2:
        log(f"(The context is full: the model no longer sees the oldest {_counted(exchanges, 'exchange')}.)")
    answer, first_time, first_count = "", started, 0
    try:
        for chunk in stream:
            if not answer:
                first_time, first_count = time.perf_counter(), len(stream.answer.ids)
            answer += chunk
            show(chunk)
    finally:  # an answer that Ctrl-C stopped counts as far as it came
        show("\n")
        tokens = len(stream.answer.ids)
        notes = [_counted(tokens, "token")]
        if answer and tokens > first_count:
            speed = (tokens - first_count) / (time.perf_counter() - first_time)
            notes += [f"{speed:.1f} tokens/s", f"first after {first_time - started:.2f} s"]
        if not stream.answer.stopped:
            cut = "cut off, as it went round in circles" if stream.answer.is_looping else "cut at the limit"
            notes.append(cut if stream.answer.done else "stopped")
        if answer.strip():
            conversation.remember(text, answer)
        else:
            notes.append("no text, so this exchange is left out of the chat")
        log(f"({', '.join(notes)})")


def _run_command(conversation: Conversation, command: str, argument: str = "") -> None:
    argument = argument.strip()
    if command == "/reset" and not argument:
        conversation.turns, conversation.forgotten = [], 0
        log("(A new chat, with the same system turn.)" if conversation.system else "(A new chat.)")
    elif command == "/system":
        conversation.set_system(argument)
        default = f"the model's default again: {conversation.system[0]['content']}" if conversation.system else ""
        log(f"(The system turn is {'set.' if argument else default or 'removed.'})")
    elif command == "/save":
        log(f"(Saved to {_save(conversation, argument)}.)")
    elif command == "/help":
        log(HELP)
    else:
        raise UserError(f"{f'{command} {argument}'.strip()} is not a command. These are:\n{HELP}")


def _save(conversation: Conversation, name: str) -> Path:
    """Write all turns, the forgotten ones too, to a new JSON Lines file."""
    if not conversation.turns:
        raise UserError("There is nothing to save yet.")
    numbered = (Path(f"chat-{number}.jsonl") for number in count(1))
    line = json.dumps({"messages": conversation.system + conversation.turns}, ensure_ascii=False)
    try:
        path = Path(name.strip("'\"")).expanduser() if name else next(path for path in numbered if not path.exists())
        with path.open("x", encoding="utf-8") as file:
            file.write(line + "\n")
    except FileExistsError:
        raise UserError(f"{name} exists, and is left as it is. Choose another name.") from None
    except (OSError, RuntimeError, ValueError) as error:  # the last two: an unknown ~user, a null character
        raise UserError(f"Cannot save the chat: {error}. Choose another place.") from None
    return path


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
