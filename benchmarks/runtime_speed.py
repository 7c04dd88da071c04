"""The runtime beside Transformers and llama.cpp, as a Markdown table for each model.

    python benchmarks/runtime_speed.py FOLDER_OF_BOOKS [--models laptop M...] [--measures NAME...] [--rounds 3]

A preset's name stands for its shape with random weights. The prompts are passages of the books. Runtimes take turns,
and each result is the median of the rounds. `llama-bench` must be on PATH or in .tools. Run it on an idle machine.
"""

import argparse
import copy
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from niels_gpt.config.files import preset_names, read_config
from niels_gpt.config.settings import SourceSettings, TokenizerSettings
from niels_gpt.data.readers.texts import read_texts
from niels_gpt.data.sources.records import Dropped
from niels_gpt.data.tokenizer_training import train_tokenizer
from niels_gpt.formats.bundle.exporting import export_bundle
from niels_gpt.formats.gguf.exporting import MODEL_FILE, export_gguf
from niels_gpt.formats.hf.exporting import export_transformers
from niels_gpt.formats.loading import open_model
from niels_gpt.pipeline.evaluating import measure
from niels_gpt.runs.checkpoint import SavedModel
from niels_gpt.runtime.bundle import load_bundle
from niels_gpt.runtime.config import ModelConfig
from niels_gpt.runtime.conversation import Conversation
from niels_gpt.runtime.decoder import Answer, Decoder
from niels_gpt.runtime.generation import generate_ids
from niels_gpt.runtime.model import GPT
from niels_gpt.runtime.request import Request
from niels_gpt.runtime.sampling import Sampling

PROMPT_TOKENS, NEW_TOKENS, LONG_PROMPT_TOKENS = 32, 96, 448
BATCH_PROMPT_TOKENS, BATCH_NEW_TOKENS = range(8, 72, 4), 48
TURN_TOKENS, ANSWER_TOKENS = 16, 24
SCORED_CHARACTERS = 6000  # of each book
NEVER = -1  # a stop id, so that every runtime makes the same number of tokens
LLAMA_CPP = Path(__file__).resolve().parents[1] / ".tools/llama.cpp/bin"

THEIR_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, prompt = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
inputs = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1:]), flush=True)
"""  # noqa: E501

Row = tuple[str, str, str, str, str]  # measure, ours, baseline, ratio, target


class Subject:
    """A model in each runtime's format, made when a measure first needs it."""

    def __init__(self, name: str, books: list[str], folder: Path, rounds: int) -> None:
        self.name, self.books, self.folder, self.rounds = name, books, folder, rounds
        self.saved = random_model(name, books) if name in preset_names() else open_model(name)
        self.ids = self.saved.tokenizer.encode(" ".join(middle(books[0], 20_000).split()))

    def passage(self, number: int, tokens: int) -> list[int]:
        return self.ids[100 * number :][:tokens]

    def medians(self, *runs: Callable[[], float]) -> list[float]:
        """After a round to warm up."""
        rounds = [[run() for run in runs] for _ in range(1 + self.rounds)]
        return [statistics.median(values) for values in zip(*rounds[1:], strict=True)]

    def exported(self, name: str, export: Callable[[SavedModel, Path], None]) -> Path:
        if not (self.folder / name).exists():
            export(self.saved, self.folder / name)
        return self.folder / name

    @cached_property
    def fp32(self) -> GPT:
        return load_bundle(self.exported("bundle", export_bundle))[0]

    @cached_property
    def int8(self) -> GPT:
        return load_bundle(self.exported("bundle", export_bundle), quantize="int8")[0]

    @cached_property
    def theirs(self) -> Any:
        folder = self.exported("transformers", export_transformers)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model.generation_config.eos_token_id = None
        return model

    @torch.inference_mode()
    def their_ids(self, prompts: list[list[int]], cap: int, **options: Any) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        return self.theirs.generate(ids, attention_mask=mask, max_new_tokens=cap, **options)[:, width:].tolist()


def random_model(preset: str, books: list[str]) -> SavedModel:
    values = read_config(preset)
    tokenizer = train_tokenizer(books, TokenizerSettings(**values["tokenizer"]), seed=0)
    model = GPT(ModelConfig.from_dict(values["model"] | values["tokenizer"], preset)).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in model.state_dict().values():  # large enough for the context to decide each token
        weight.normal_(mean=float(weight.ndim == 1), std=0.05, generator=generator)
    return SavedModel(model, tokenizer)


def middle(book: str, characters: int) -> str:
    return book[len(book) // 2 :][:characters]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def memory_bandwidth() -> float:
    """Bytes a second, in the quickest of several ways to read far more than the processor's cache holds."""
    data = torch.ones(16, 2**13, 2**10)
    column = torch.ones(16, 1, 2**10).mT
    ways = data.sum, data.max, partial(torch.bmm, data, column)
    return data.nbytes / min(seconds(way) for way in ways * 5)


def decoding(subject: Subject) -> Iterator[Row]:
    """Tokens a second from the first token to the last."""
    prompt, answers = subject.passage(0, PROMPT_TOKENS), {}

    def ours(kind: str) -> float:
        answer = Answer(Request(prompt, NEW_TOKENS, NEVER))
        times = [time.perf_counter() for _ in Decoder(getattr(subject, kind), None).run([answer])]
        answers[kind] = answer.ids
        return (NEW_TOKENS - 1) / (times[-1] - times[0])

    def theirs() -> float:
        times = []  # the first is the prompt's
        clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
        (answers["theirs"],) = subject.their_ids([prompt], NEW_TOKENS, streamer=clock)
        return (NEW_TOKENS - 1) / (times[-1] - times[1])

    def llama_cpp() -> float:
        """The better of its two attention kernels. It is spared choosing the tokens."""
        program = shutil.which("llama-bench") or LLAMA_CPP / "llama-bench"
        model = subject.exported("gguf", partial(export_gguf, dtype="q8_0")) / MODEL_FILE
        options = f"-p 0 -d {PROMPT_TOKENS} -n {NEW_TOKENS - 1} -t {torch.get_num_threads()} -fa 0,1 -r 1 -o json"
        output = subprocess.run([program, "-m", model, *options.split()], capture_output=True, check=True).stdout
        return max(run["avg_ts"] for run in json.loads(output))

    runs = partial(ours, "fp32"), theirs, partial(ours, "int8"), llama_cpp, memory_bandwidth
    fp32, their_fp32, int8, q8_0, bandwidth = subject.medians(*runs)
    same = "the same tokens" if answers["fp32"] == answers["theirs"] else "OTHER TOKENS"
    yield compared(f"FP32 decoding, tokens/s ({same})", fp32, "Transformers", their_fp32, "at least 1.4")
    yield compared("int8 decoding, tokens/s", int8, "Transformers in FP32", their_fp32, "at least 2.5")
    yield compared("int8 decoding, tokens/s", int8, "llama.cpp's Q8_0", q8_0, "at least 1")
    for kind, model, speed in (("FP32", subject.fp32, fp32), ("int8", subject.int8, int8)):
        size = sum(
            tensor.nbytes for tensor in (*model.blocks.state_dict().values(), *model.lm_head.state_dict().values())
        )
        limit = f"reading {size / 1e6:.0f} MB at {bandwidth / 1e9:.1f} GB/s"
        yield compared(f"{kind} decoding, tokens/s", speed, limit, bandwidth / size, "")


def long_prompt(subject: Subject) -> Iterator[Row]:
    requests = [Request(subject.passage(0, LONG_PROMPT_TOKENS), 1, NEVER)]
    runs = (partial(generate_ids, model, requests, None) for model in (subject.int8, subject.fp32))
    int8, fp32 = subject.medians(*(partial(seconds, run) for run in runs))
    yield compared(f"A prompt of {LONG_PROMPT_TOKENS} tokens in int8, s", int8, "ours in FP32", fp32, "at most 1")


def int8_cost(subject: Subject) -> Iterator[Row]:
    if not subject.saved.trained:
        return  # random weights have no quality to lose
    passages, quantized = subject.folder / "passages.jsonl", copy.copy(subject.saved)
    passages.write_text("".join(json.dumps({"text": middle(book, SCORED_CHARACTERS)}) + "\n" for book in subject.books))
    quantized.model = subject.int8
    int8, fp32 = (
        measure(saved, subject.name, {"text": SourceSettings(path=[str(passages)])}, {}, None)[0]["text"][
            "bits_per_byte"
        ]
        for saved in (quantized, subject.saved)
    )
    yield "int8 bits per byte", f"{int8:.4f}", f"ours in FP32: {fp32:.4f}", f"{int8 / fp32 - 1:+.2%}", "under +0.5%"


def batch(subject: Subject) -> Iterator[Row]:
    prompts = [subject.passage(number, tokens) for number, tokens in enumerate(BATCH_PROMPT_TOKENS)]
    requests, answers = [Request(prompt, BATCH_NEW_TOKENS, NEVER) for prompt in prompts], []
    tokens = len(prompts) * BATCH_NEW_TOKENS
    ours, theirs = subject.medians(
        lambda: tokens / seconds(lambda: answers.append(generate_ids(subject.fp32, requests, None))),
        lambda: tokens / seconds(lambda: answers.append(subject.their_ids(prompts, BATCH_NEW_TOKENS))),
    )
    same = sum(first == second for first, second in zip(*answers[-2:], strict=True))
    name = f"{len(prompts)} unequal prompts, tokens/s ({same} with the same tokens)"
    yield compared(name, ours, "Transformers", theirs, "at least 1.3")


def start(subject: Subject) -> Iterator[Row]:
    def first_output(*arguments: object) -> float:
        command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
            assert process.stdout and process.stdout.read(1), f"no output from {command}"
            elapsed = time.perf_counter() - started
            process.stdout.read()
        assert process.returncode == 0, f"{command} failed"
        return elapsed

    environment, prompt = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, "Who are you?"
    script = subject.exported("bundle", export_bundle) / "inference.py"
    ours, theirs = subject.medians(
        partial(first_output, script, "--prompt", prompt, "--stream", "--max-new-tokens", 1, "--device", "cpu"),
        partial(first_output, "-c", THEIR_SCRIPT, subject.exported("transformers", export_transformers), prompt),
    )
    yield compared("Command start to first token, s", ours, "a Transformers script", theirs, "at most 0.5")


def tenth_turn(subject: Subject) -> Iterator[Row]:
    tokenizer = subject.saved.tokenizer

    def waits() -> Iterator[float]:
        conversation = Conversation(Decoder(subject.fp32, None), tokenizer.runtime, ANSWER_TOKENS, Sampling())
        for turn in range(10):
            text, started = tokenizer.decode(subject.passage(turn, TURN_TOKENS)), time.perf_counter()
            pieces = conversation.ask(text)
            answer = next(pieces)
            yield 1000 * (time.perf_counter() - started)
            conversation.remember(text, answer + "".join(pieces))
        assert not conversation.forgotten, "the context is too short for ten turns"

    chats = [list(waits()) for _ in range(1 + subject.rounds)][1:]
    tenth, first = (statistics.median(chat[turn] for chat in chats) for turn in (9, 0))
    yield compared("First token of a chat's tenth turn, ms", tenth, "its first turn", first, "at most 2")


def compared(name: str, ours: float, baseline: str, theirs: float, target: str) -> Row:
    first, second = (f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}" for value in (ours, theirs))
    return name, first, f"{baseline}: {second}", f"{ours / theirs:.2f}", target


MEASURES = {each.__name__: each for each in (decoding, long_prompt, int8_cost, batch, start, tenth_turn)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("books", help="a folder of text that the models were not trained on")
    parser.add_argument("--models", nargs="+", default=["laptop", "HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    books = [str(record.content) for record in read_texts([args.books], Dropped())]
    print(f"Threads: {torch.get_num_threads()}; torch {torch.__version__}; Transformers {transformers.__version__}")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            subject = Subject(name, books, Path(folder), args.rounds)
            print(f"\n| {name} | Ours | Beside | Ratio | Target |\n|{' --- |' * 5}", flush=True)
            for chosen in args.measures:
                for row in MEASURES[chosen](subject):
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
