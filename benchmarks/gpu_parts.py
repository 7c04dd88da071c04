"""The parts of `gpu.py`: `python gpu_parts.py PART DEVICE` works in the current folder, and prints Markdown.

They use only niels-gpt's public interface: the commands, `niels_gpt.api`, and a bundle's `inference.py`.
"""

import gc
import json
import random
import string
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from niels_gpt import api

ROOT = Path(__file__).resolve().parents[1]
NIELS_GPT = [sys.executable, "-m", "niels_gpt"]
# So many steps warm up, and as many more are timed.
STEPS = 5
# The model that `auto` plans at depth 12.
DEPTH_12 = {"n_layers": 12, "d_model": 768, "n_heads": 6, "d_ff": 2048, "max_seq_len": 2048}
TINY = {"n_layers": 2, "d_model": 64, "n_heads": 2, "d_ff": 128, "max_seq_len": 128}


def show_command(*command: Any, **options: Any) -> None:
    print("```")
    code = subprocess.run(command, **options).returncode
    print("```")
    if code:
        sys.exit(f"The exit code was {code}.")


def doctor(device: str) -> None:
    show_command(*NIELS_GPT, "doctor")


def tests(device: str) -> None:
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-rfE", "--disable-warnings"]
    pytest += ["--continue-on-collection-errors", "-p", "benchmarks.gpu_skip_plugin"]
    show_command(*pytest, "-m", "gpu and not download and not real_data", cwd=ROOT)


def demo(device: str) -> None:
    import torch

    fit = [*NIELS_GPT, "fit", "--run-dir", "run", "--set", f"device={device}"]
    if device == "cpu":
        fit += ["--steps", "40", "--set", "tokenizer.sample_bytes=200000", "--set", "tokenizer.vocab_size=500"]
        fit += [f"--set=model.{key}={TINY[key]}" for key in ("d_model", "n_heads", "d_ff")]
    checkpoint = Path("run/pretrain/last.ckpt")
    with subprocess.Popen([*fit, "--set", "pretrain.checkpoint_every=10"], stdout=sys.stderr) as process:
        while not checkpoint.exists():
            if process.poll() is not None:
                sys.exit("fit ended before its first checkpoint.")
            time.sleep(0.01)
        process.kill()
    print(f"- Killed after the checkpoint of step {torch.load(checkpoint, 'cpu', weights_only=True)['global_step']}.")

    # The first line of the metrics holds a time, so a run that began anew would write another.
    metrics = checkpoint.with_name("metrics.jsonl")
    first_line = metrics.read_bytes().splitlines()[0]
    subprocess.run(fit, stdout=sys.stderr, check=True)
    if not metrics.read_bytes().startswith(first_line):
        sys.exit("fit began anew instead of resuming.")
    for stage in ("pretrain", "sft"):
        summary = json.loads(Path("run", stage, "summary.json").read_text("utf-8"))
        print(f"- `{stage}` ended at step {summary['steps']}, with a validation loss of {summary['val_loss']:.2f}.")
    ask = [sys.executable, str(api.export(run_dir="run") / "inference.py"), "--device", device]
    result = json.loads(subprocess.check_output([*ask, "--prompt", "Who are you?"]))
    print(f"- Asked who it is, the bundle answers: `{result['output_text_for_scoring']!r:.200}`")


def timed_fit(stage: str, settings: dict[str, Any], **flags: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Train a stage. Return the metrics of its timed steps, and its record of what was chosen."""
    schedule = {"log_every": STEPS, "eval_every": 1000, "eval_tokens": 2048, "sample_tokens": 1}
    settings = settings | {f"{stage}.{key}": value for key, value in schedule.items()}
    api.fit(stage=stage, steps=2 * STEPS, overrides=settings, **flags)
    folder = Path(flags["run_dir"], stage)
    metrics = json.loads((folder / "metrics.jsonl").read_text("utf-8").splitlines()[-1])
    return metrics, json.loads((folder / "resolved_settings.json").read_text("utf-8"))["record"]


def made_up_words(count: int) -> list[str]:
    return ["".join(random.choices(string.ascii_lowercase, k=random.randint(3, 8))) for _ in range(count)]


def write_text(path: Path, documents: int) -> Path:
    """Write documents of 500 words, with enough different words for a vocabulary of 32,000."""
    words = made_up_words(40 * documents)
    path.write_text("\n<|endoftext|>\n".join(" ".join(random.choices(words, k=500)) for _ in range(documents)))
    return path


def pretraining(device: str) -> None:
    shape, vocab_size, documents = (TINY, 500, 50) if device == "cpu" else (DEPTH_12, 32_000, 800)
    batch_size = 16 if device == "cuda" else 2
    settings = {f"model.{key}": value for key, value in shape.items()} | {
        "device": device,
        "compile": device != "mps",  # `fit` does not compile there unless it is told to
        "tokenizer.type": "bpe",
        "tokenizer.vocab_size": vocab_size,
        "pretrain.batch_size": batch_size,
    }
    metrics, record = timed_fit("pretrain", settings, text=write_text(Path("text.txt"), documents), run_dir="run")
    print(f"Depth {shape['n_layers']}, {record['parameters']}, {batch_size} × {shape['max_seq_len']} tokens a step.\n")
    print("| Precision | Compiled | Tokens a second | MFU | Peak memory |\n| --- | --- | --- | --- | --- |")
    speed = f"{metrics['tokens_per_second']:,.0f} | {metrics['share_of_peak']:.1%}"
    memory = f"{metrics['peak_memory_bytes'] / 1e9:.1f} GB" if metrics["peak_memory_bytes"] else "not measured"
    print(f"| {record['precision']} | {record['compiled']} | {speed} | {memory} |")


def fine_tuning(device: str) -> None:
    import gpu_peers

    model = gpu_peers.save_random_model(Path("model"), tiny=device == "cpu")
    batch_size = 8 if device == "cuda" else 2
    # A character is a token. The chats are equally long, so that neither side computes padding.
    texts = ["".join(made_up_words(200))[:500] for _ in range(200)]
    chats = [[{"role": "user", "content": text[:100]}, {"role": "assistant", "content": text[100:]}] for text in texts]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    batches = [chats[step * batch_size : (step + 1) * batch_size] for step in range(2 * STEPS)]

    print(f"A random model, with AdamW, not compiled, on {batch_size} chats of about 500 tokens a step.\n")
    print("| Training | Precision | Tokens a second | Peak memory |\n| --- | --- | --- | --- |")
    for method, peer, rank in ("SFT", "Transformers", None), ("LoRA of rank 16", "PEFT", 16):
        settings = {"device": device, "compile": False, "sft.replay": 0, "sft.optimizer": "adamw"}
        settings |= {"sft.batch_size": batch_size, "sft.lora_rank": rank}
        metrics, record = timed_fit("sft", settings, init=model, chat="chats.jsonl", run_dir=f"run-{rank}")
        precision, speed = record["precision"], metrics["tokens_per_second"]
        print(f"| {method}, niels-gpt | {precision} | {speed:,.0f} | {take_peak_memory(device)} |")
        speed = gpu_peers.training_speed(model, batches, rank, device, precision)
        print(f"| {method}, {peer} | {precision} | {speed:,.0f} | {take_peak_memory(device)} |")


def take_peak_memory(device: str) -> str:
    """Return the peak since the last call. Only CUDA can begin a new peak within a process."""
    import torch

    if device != "cuda":
        return "not measured"
    peak = torch.cuda.max_memory_allocated()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return f"{peak / 1e9:.1f} GB"


def decoding(device: str) -> None:
    import gpu_peers

    folder = gpu_peers.save_random_model(Path("model"), tiny=device == "cpu")
    bundle = api.export(model=folder)
    sys.path.insert(0, str(bundle))
    import inference

    model, tokenizer = inference.load_bundle(bundle)
    chat = [{"role": "user", "content": "Tell me a story."}]
    generate = partial(inference.generate, model.to(device), tokenizer, chat, cap=128)
    generate()  # to warm up
    started = time.perf_counter()
    result = generate()
    tokens, seconds = len(result["generated_token_ids"]), time.perf_counter() - started

    precision = result["profile"].partition("_")[0]
    print(f"One greedy answer of {tokens} tokens from a random model, in {precision}.\n")
    print(f"| Decoder | Tokens a second |\n| --- | --- |\n| The bundle | {tokens / seconds:,.0f} |")
    speed = gpu_peers.decoding_speed(folder, result["prompt_token_ids"], tokens, device, precision)
    print(f"| Transformers | {speed:,.0f} |")


if __name__ == "__main__":
    random.seed(0)
    globals()[sys.argv[1]](sys.argv[2])
