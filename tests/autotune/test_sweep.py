import json
import os
import signal
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from helpers import GPT, TINY, Settings, command, read_json, sets
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from niels_gpt.autotune import sweep as sweeping
from niels_gpt.autotune.isolation import isolated
from niels_gpt.autotune.sweep import (
    Candidate,
    Machine,
    Measurement,
    Search,
    Workload,
    measure_candidate,
    micro_batch_sizes,
)
from niels_gpt.config.files import parse_yaml, yaml_text
from niels_gpt.config.settings import ModelSettings, PretrainSettings
from niels_gpt.sweep import parse_memory
from niels_gpt.training import measure

SMALL = {key: value for key, value in TINY.items() if key != "precision"} | {"compile": "false"}
ONE_WAY = {"precision": "fp32", "pretrain.activation_checkpointing": "false"}
MACHINE = Machine(
    device="cuda",
    device_name="imagined",
    threads=1,
    torch_version="2",
    precisions=["bf16"],
    free_memory_bytes=10**9,
    start_seconds=10.0,
    peak_flops=1e12,
)


def sweep(folder, *flags, changes=None, code=0):
    return command(
        "sweep", "--run-dir", folder, "--measure", "0.01s", *sets(SMALL | (changes or {})), *flags, code=code
    )


def run_candidates_with(monkeypatch, stand_in):
    def dispatch(function, *args):
        return (stand_in if function.func is measure_candidate else isolated)(function, *args)

    monkeypatch.setattr(sweeping, "isolated", dispatch)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return folder, json.loads(sweep(folder, "--json").out)


def test_candidates_are_ranked_and_fit_trains_with_the_best(swept, tmp_path, text_folder):
    folder, results = swept
    rows = [row for row in results["candidates"] if row["status"] == "ok"]
    assert rows == results["candidates"][: len(rows)] == sorted(rows, key=lambda row: -row["estimated_tokens"])
    assert {row["micro_batch_size"] for row in rows} == {1, 2, 4}
    assert {row["precision"] for row in results["candidates"]} == {"fp32", "bf16"}
    assert {row["activation_checkpointing"] for row in rows} == {False, True}
    assert not any(row["compile"] for row in rows)
    for row in rows:
        assert 0.9 < row["estimated_tokens"] / (row["tokens_per_second"] * 8 * 3600) < 1
        assert 10**8 < row["peak_memory_bytes"] <= results["memory_cap_bytes"]
        assert 0 < row["share_of_peak"] < 1

    flags = "--stage", "pretrain", "--run-dir", tmp_path, "--text", text_folder, "--steps", 2
    command("fit", "--config", folder / "fastest.yaml", *flags)
    used = read_json(tmp_path / "pretrain/resolved_settings.json")
    assert used["record"]["model"]["d_model"] == TINY["model.d_model"]
    assert used["record"]["micro_batch_size"] == rows[0]["micro_batch_size"]
    assert used["record"]["precision"] == rows[0]["precision"]
    assert used["pretrain"]["activation_checkpointing"] == rows[0]["activation_checkpointing"]


def test_a_finished_sweep_prints_its_table_without_measuring(swept, monkeypatch):
    folder, results = swept
    run_candidates_with(monkeypatch, None)
    lines = sweep(folder).out.splitlines()
    assert "in 8h00m" in lines[0]
    for row, line in zip(results["candidates"], lines[2:], strict=False):
        assert line.startswith(row["precision"])
        assert f"{row['tokens_per_second']:,.0f}" in line if row["status"] == "ok" else row["status"] in line


def test_an_interrupted_sweep_resumes_and_failures_do_not_end_it(tmp_path, monkeypatch):
    tried = []

    def faulty(function, *args):
        tried.append(size := function.args[1].micro_batch_size)
        if len(tried) == 2:
            raise KeyboardInterrupt
        return isolated(os.abort if size == 4 else function, *args)

    run_candidates_with(monkeypatch, faulty)
    sweep(tmp_path, changes=ONE_WAY, code=130)
    done = sweep(tmp_path, "--json", "--time", "8h", changes=ONE_WAY)
    assert tried[:4] == [2, 4, 4, 1]
    assert [row["status"] for row in json.loads(done.out)["candidates"]] == ["ok", "ok", "error"]
    written = yaml.safe_load((tmp_path / "fastest.yaml").read_text())["pretrain"]
    assert written["time"] == 8 * 3600
    assert "steps" not in written  # the preset's


@pytest.mark.parametrize(
    ("flags", "status"), [(["--memory", "50MB"], "oom"), (["--measure", "0.001s", "--timeout", "0.002s"], "timeout")]
)
def test_a_sweep_in_which_nothing_works_says_so(swept, tmp_path, flags, status):
    done = sweep(swept[0], "--json", "--out", tmp_path / "out.yaml", *flags, changes=ONE_WAY)
    assert {row["status"] for row in json.loads(done.out)["candidates"]} == {status}
    assert "No candidate worked" in done.err
    assert not (tmp_path / "out.yaml").exists()


def test_memory_that_was_freed_since_the_first_sitting_counts(tmp_path):
    one_size = ONE_WAY | {"pretrain.micro_batch_size": 4}
    assert "No candidate worked" in sweep(tmp_path, "--memory", "50MB", changes=one_size).err
    assert "To train with the best" in sweep(tmp_path, changes=one_size).err


def test_configs_are_ranked_together_and_the_winner_is_written(swept, tmp_path, monkeypatch):
    measured = read_json(swept[0] / "measurements.json")["trials"].values()
    usual = next(trial["measurement"] for trial in measured if trial["measurement"])

    def slower_when_grouped(function, *args):
        return "ok", Measurement(**usual | {"step_seconds": 3.0 - function.args[0].model.n_kv_heads})

    run_candidates_with(monkeypatch, slower_when_grouped)
    for heads in (1, 2):
        (tmp_path / f"[b]{heads}.yaml").write_text(f"model: {{n_kv_heads: {heads}}}")
    table = sweep(tmp_path, "--config", *sorted(tmp_path.glob("*.yaml")), changes=ONE_WAY).out
    assert table.index("[b]2.yaml") < table.index("[b]1.yaml")
    assert yaml.safe_load((tmp_path / "fastest.yaml").read_text())["model"]["n_kv_heads"] == 2


@pytest.fixture
def timed_batches(monkeypatch):
    batches, loss = [], measure.next_token_loss
    monkeypatch.setattr(measure, "next_token_loss", lambda *args: batches.append(args[1]) or loss(*args))
    return batches


def test_a_config_is_measured_with_its_speedups(swept, tmp_path, monkeypatch, timed_batches):
    run_candidates_with(monkeypatch, lambda function, *_: ("ok", function()))
    speedups = {"pretrain.short_context": 8, "pretrain.sampled_softmax": 64, "pretrain.micro_batch_size": 2}
    sweep(swept[0], "--out", tmp_path / "out.yaml", changes=ONE_WAY | speedups)
    assert {(batch.inputs.size(1), batch.negatives is not None) for batch in timed_batches} == {(8, True), (32, True)}


def test_a_small_micro_batch_is_timed_with_the_head_rows_of_its_whole_group(timed_batches):
    shape = ModelSettings(n_layers=1, d_model=16, n_heads=1, d_ff=16, max_seq_len=32)
    settings = Settings(device="cpu", model=shape, pretrain=PretrainSettings(batch_size=32, sampled_softmax=64))
    for size in (1, 32):
        measure_candidate(Workload(settings, replace(MACHINE, device="cpu")), Candidate(size, "fp32"), 10**12, 0.001)
    assert len({len(batch.negatives.ids) for batch in timed_batches}) == 1


def running(code):
    return partial(exec, code, {})


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize(
    ("function", "status", "words"),
    [
        (running("import torch; raise torch.OutOfMemoryError('CUDA out of memory.')"), "oom", "CUDA"),
        (running("raise RuntimeError('MPS backend out of memory')"), "oom", "MPS"),
        (running("raise RuntimeError('Invalid buffer size: 9 GB')"), "oom", "buffer"),
        (partial(torch.empty, 2**60, dtype=torch.uint8), "oom", "RuntimeError"),
        (running("import os; os.kill(os.getpid(), 9)"), "oom", "the system killed it"),
        (partial(signal.raise_signal, signal.SIGSEGV), "error", "Segmentation fault"),
        (partial(os._exit, 3), "error", "exit code 3"),
        (partial(int, "x"), "error", "ValueError"),
    ],
)
def test_each_way_of_failing_is_told_apart(tmp_path, function, status, words):
    found, detail = isolated(function, tmp_path / "log", timeout=100)
    assert found == status
    assert words in detail
    assert (tmp_path / "log").exists() == (status == "error")


def test_a_process_that_outgrows_the_cap_is_ended_with_its_children(tmp_path):
    cap = isolated(partial(eval, "__import__('psutil').Process().memory_info().rss", {}), tmp_path / "log", 100)[1]
    code = f"""
import pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(100)"])
pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(child.pid))
held = b"x" * 200_000_000
time.sleep(100)
"""
    assert isolated(running(code), tmp_path / "log", 100, cap + 10**8) == ("oom", "it went over the memory cap")
    pid = int((tmp_path / "pid").read_text())
    for _ in range(1000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    pytest.fail("the child outlived its candidate")


def search(attempt, rows=256):
    found = Search(attempt, micro_batch_sizes(rows), ["bf16", "fp32"], [False, True], [False, True])
    found.run()
    return {candidate: score for candidate, score in found.outcomes.items() if not isinstance(score, str)}, found


@pytest.mark.parametrize("fitting", [1, 2, 7, 20, 64, 255, 256])
def test_the_search_finds_the_largest_micro_batch_in_few_tries(fitting):
    scores, found = search(lambda way: way.micro_batch_size if way.micro_batch_size <= fitting else "oom")
    largest = max(way.micro_batch_size for way in scores)
    assert largest <= fitting
    assert -(-256 // largest) == -(-256 // fitting)  # as few micro-batches as can be
    assert sum(way == Candidate(way.micro_batch_size, "bf16") for way in found.outcomes) <= 8


def test_the_search_finds_a_fastest_size_below_the_largest_and_combines_choices():
    def speed(way):
        return (
            100 / (way.micro_batch_size / 4 + 4 / way.micro_batch_size) * (1 + (way.precision == "fp32") + way.compile)
        )

    scores, _ = search(speed, rows=32)
    assert max(scores, key=scores.get) == Candidate(4, "fp32", compile=True)


def test_the_search_falls_back_on_checkpointing_when_nothing_else_fits():
    scores, _ = search(
        lambda way: way.micro_batch_size if way.activation_checkpointing and way.micro_batch_size < 6 else "oom"
    )
    assert max(scores, key=scores.get) == Candidate(5, "bf16", activation_checkpointing=True)


@pytest.mark.parametrize(("time", "compiles"), [("2m", False), ("8h", True)])
def test_compiling_wins_only_if_the_budget_repays_its_warm_up(tmp_path, monkeypatch, time, compiles):
    def quicker_when_compiled(function, *args):
        step, warm_up = (0.5, 100) if function.args[1].compile else (1, 0)
        return "ok", Measurement(step_seconds=step, warm_up_seconds=warm_up, peak_memory_bytes=1)

    run_candidates_with(monkeypatch, quicker_when_compiled)
    sweep(tmp_path, "--time", time, changes=ONE_WAY | {"compile": "auto"})
    assert yaml.safe_load((tmp_path / "fastest.yaml").read_text())["compile"] == compiles


def test_the_operations_of_a_token_are_those_that_torch_counts():
    settings = Settings(model=ModelSettings(n_kv_heads=1, head_dim=48, max_seq_len=64), devices=8)
    workload = Workload(settings, MACHINE)
    assert (workload.rows, workload.ranks) == (2, 8)
    with torch.device("meta"), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        GPT(workload.model).to("meta")(torch.zeros(1, 64, dtype=torch.long)).sum().backward()
    workload.seq_len *= 2  # torch counts the masked half
    assert counter.get_total_flops() == 64 * workload.flops_per_token()


@pytest.mark.parametrize(
    ("text", "size"), [("16GB", 16 * 10**9), ("16 gb", 16 * 10**9), ("1.5GiB", 3 * 2**29), ("900M", 9 * 10**8)]
)
def test_amounts_of_memory(text, size):
    assert parse_memory(text) == size


def test_text_that_looks_like_another_type_stays_text_in_a_written_config():
    values = {"prompts": ["1e3", "null", "no", "1_0", "a: b\n#\x1b", "\U0001f600", "<<", ""], "lr": 1e-5, "on": True}
    assert parse_yaml(yaml_text(values), "it") == values


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--memory", "16"], "with its unit"),
        (["--memory", "0GB"], "with its unit"),
        (["--time", "8"], "with its unit"),
        (["--time", "0s"], "above zero"),
        (["--measure", "5m"], "larger --timeout"),
        (["--config", "labtop"], "Did you mean laptop?"),
        (["--config", "auto"], "chooses its model from the text"),
        (["--set", "model.n_layer=3"], "n_layers"),
        (["--out", "mine.yaml"], "will not be replaced"),
        (["--out", "."], "will not be replaced"),
        (["--out", "new.json"], "YAML"),
        (["--run-dir", "trained"], "holds a training run"),
        (["--run-dir", "damaged"], "--restart"),
        (["--run-dir", "newer"], "newer niels-gpt"),
    ],
)
def test_mistakes_are_named_and_nothing_is_lost(tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    files = {
        "mine.yaml": "seed: 1",
        "trained/run.json": "{}",
        "damaged/measurements.json": '{"format_version": 1, "trials": {"a": {"status": "ok", "seconds": 1}}}',
        "newer/measurements.json": '{"format_version": 2}',
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    assert words in command("sweep", *flags, code=2).err
    assert {name: Path(name).read_text() for name in files} == files
