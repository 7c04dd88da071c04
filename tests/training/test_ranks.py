"""Several processes train as one does, stop together, and never wait for one that has died."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from forking import forks
from helpers import GPT, before_step, command, python, read_json, read_lines, sets, tiny, weights

from niels_gpt.fit import main
from niels_gpt.training import muon
from niels_gpt.training.distributed import Place, launched_place, process_group
from niels_gpt.training.launcher import run_in_workers

pytestmark = pytest.mark.stress

STAGES = ("pretrain", "sft")
PATIENCE_SECONDS = 600  # past this, it hangs
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
EACH_STAGE = {"steps": 8, "batch_size": 5, "log_every": 1, "eval_every": 4}  # 5 do not divide evenly


@pytest.fixture(scope="module")
def job(text_folder, chat_file):
    changes = {f"{stage}.{key}": value for stage in STAGES for key, value in EACH_STAGE.items()}
    return ["--text", str(text_folder), "--chat", str(chat_file), *tiny(changes)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, job):
    run = tmp_path_factory.mktemp("alone")
    command("fit", "--run-dir", run, *job)
    return run


@pytest.fixture
def run(tmp_path, alone):
    shutil.copytree(alone / "data/tokenizer", tmp_path / "run/data/tokenizer")
    return tmp_path / "run"


def assert_same_curves(run, other, stages=STAGES):
    for stage in stages:
        ours, theirs = (read_lines(folder / stage / "metrics.jsonl") for folder in (run, other))
        assert len(ours) == len(theirs) >= 8
        for key in ("step", "tokens", "train_loss", "val_loss"):
            assert [line.get(key) for line in ours] == pytest.approx([line.get(key) for line in theirs], abs=1e-4)


def ranks_of(run):
    return [read_json(run / stage / "resolved_settings.json")["record"]["ranks"] for stage in STAGES]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def watched_rank(flags, variables, log, fault):
    """One process of `fit`, which notes what it does in `log`.json. `fault` runs before each of its steps."""
    os.environ.update(variables)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    seen, patch = {"rows": [], "matrices": 0, "written": [], "steps": 0}, pytest.MonkeyPatch()
    hidden_states, orthogonalise = GPT.hidden_states, muon.orthogonalise

    def reading(self, ids, *args, **options):
        seen["rows"] += ids.tolist() if self.training and ids.any() else []
        return hidden_states(self, ids, *args, **options)

    def counting(matrices):
        seen["matrices"] += len(matrices)
        return orthogonalise(matrices)

    def stepping(module):
        seen["steps"], seen["weights"] = seen["steps"] + 1, sum(float(each.data.sum()) for each in module.parameters())
        if fault:
            fault[0](module, *fault[1:])

    def writing(event, args):
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            seen["written"].append(str(args[0]))

    patch.setattr(GPT, "hidden_states", reading)
    patch.setattr(muon, "orthogonalise", counting)
    before_step(patch, stepping)
    sys.addaudithook(writing)
    try:
        sys.exit(main(flags))
    finally:
        Path(f"{log}.json").write_text(json.dumps(seen))


def srun(run, *flags, faults=None, size=2):
    """Start the ranks with the variables that SLURM's srun gives them."""
    shared = LOOPBACK | {"MASTER_PORT": free_port(), "SLURM_NTASKS": str(size), "SLURM_STEP_NUM_TASKS": str(size)}
    flags, ranks = ["--run-dir", str(run), *map(str, flags)], {}
    with ExitStack() as cleanup:
        for rank in range(size):
            variables, log = shared | {"SLURM_PROCID": str(rank)}, run.with_name(f"{run.name}-rank{rank}")
            ranks[log] = forks.Process(target=watched_rank, args=(flags, variables, log, (faults or {}).get(rank)))
            ranks[log].start()
            cleanup.callback(ranks[log].kill)
        for process in ranks.values():
            process.join(PATIENCE_SECONDS)
        outcomes = [SimpleNamespace(code=process.exitcode, log=log.read_text()) for log, process in ranks.items()]
    for outcome, log in zip(outcomes, ranks, strict=True):
        assert "Traceback" not in outcome.log, outcome.log
        vars(outcome).update(read_json(f"{log}.json") if Path(f"{log}.json").exists() else {})
    return outcomes


def get_signal(module, step, number):
    if module.global_step + 1 == step:
        signal.raise_signal(number)


def ask_to_finish(module, run):
    if module.global_step == 2:
        command("fit", "--run-dir", run, "--finish")


def take_a_minute(module):
    now = time.monotonic
    time.monotonic = lambda: now() + 60


def run_out_of_memory(module):
    def fail(gradient):
        hook.remove()
        raise torch.OutOfMemoryError

    if module.global_step == 2:
        hook = module.model.norm_f.weight.register_hook(fail)


def test_two_devices_match_one_and_resume_what_one_saved(run, job, alone, monkeypatch):
    with monkeypatch.context() as patch:
        before_step(patch, lambda module: get_signal(module, 2, signal.SIGINT))
        command("fit", "--run-dir", run, *job, code=130)
    monkeypatch.chdir(run.parent)
    Path("random.py").write_text("raise SystemExit('A script of the user was imported.')")
    assert "Training on 2 ranks" in command("fit", "--run-dir", run, "--set", "devices=2").err
    assert ranks_of(run) == [2, 2]
    assert_same_curves(run, alone)


def test_two_torchrun_nodes_match_one_process(tmp_path, job, alone):
    meeting = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    fit = "-m", "niels_gpt.fit", "--run-dir", tmp_path / "run", *job
    with ExitStack() as cleanup:
        nodes = []
        for node in range(2):
            log = cleanup.enter_context((tmp_path / f"{node}.log").open("w"))
            torchrun = sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={node}"
            nodes.append(subprocess.Popen([*torchrun, *fit], env=os.environ | LOOPBACK, stdout=log, stderr=log))
            cleanup.callback(nodes[-1].terminate)
        codes = [node.wait(PATIENCE_SECONDS) for node in nodes]
    logs = [(tmp_path / f"{node}.log").read_text() for node in range(2)]
    assert codes == [0, 0], logs
    assert ["Training a tokenizer" in log for log in logs] == [True, False]
    assert ranks_of(tmp_path / "run") == [2, 2]
    assert_same_curves(tmp_path / "run", alone)


def test_auto_times_its_plan_on_rank_0_while_the_others_wait(tmp_path, text_folder):
    changes = {"device": "cpu", "tokenizer.vocab_size": 400, "pretrain.batch_size": 2, "pretrain.sample_tokens": 2}
    flags = "--config", "auto", "--stage", "pretrain", "--steps", 2, "--text", text_folder, *sets(changes)
    assert [rank.code for rank in srun(tmp_path / "run", *flags)] == [0, 0]
    assert read_json(tmp_path / "run/pretrain/summary.json")["steps"] == 2


def test_ranks_share_the_data_and_muon_and_one_writes(run, job, alone):
    first, second = srun(run, *job, "--stage", "pretrain")
    (single,) = srun(run.with_name("single"), *job, "--stage", "pretrain", size=1)
    assert (first.code, second.code) == (0, 0)
    assert (len(first.rows), len(second.rows)) == (8 * 3, 8 * 2)
    assert sorted(first.rows + second.rows) == sorted(single.rows)
    assert first.matrices == second.matrices == single.matrices / 2 > 0
    assert first.weights == second.weights
    assert [any(str(run) in path for path in rank.written) for rank in (first, second)] == [True, False]
    assert_same_curves(run, alone, ["pretrain"])


@pytest.mark.parametrize(("rank", "number"), [(0, signal.SIGINT), (1, signal.SIGTERM)])
def test_a_signal_to_one_rank_stops_all_and_one_process_resumes(run, job, alone, rank, number):
    ranks = srun(run, *job, faults={rank: (get_signal, 3, number)})
    assert [(each.code, each.steps) for each in ranks] == [(128 + number, 3)] * 2
    assert "resuming from step 3" in command("fit", "--run-dir", run).err
    assert ranks_of(run) == [1, 1]
    assert_same_curves(run, alone)


def test_finish_from_another_command_ends_all_ranks_at_the_same_step(run, job):
    first, second = srun(run, *job, "--stage", "pretrain", "--steps", 99, faults={1: (ask_to_finish, run)})
    assert (first.code, second.code) == (0, 0)
    assert first.steps == second.steps == read_json(run / "pretrain/summary.json")["steps"] == 7
    assert first.weights == second.weights


def test_two_ranks_resume_exactly_with_dropout(run, job):
    flags = *job, "--stage", "pretrain", "--set", "model.dropout=0.1"
    whole = shutil.copytree(run, run.with_name("whole"))
    srun(whole, *flags)
    assert srun(run, *flags, faults={1: (get_signal, 3, signal.SIGTERM)})[0].code == 143
    assert srun(run, *flags)[0].steps == 5
    ours, theirs = (weights(folder / "pretrain/last.ckpt") for folder in (run, whole))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_two_ranks_match_one_with_the_short_cuts(run, job):
    cuts = "start_from_counts=true", "shared_updates=16", "sampled_softmax=64", "short_context=8", "steps=18"
    flags = *job, "--stage", "pretrain", "--set=model.d_model=128", *(f"--set=pretrain.{cut}" for cut in cuts)
    single = shutil.copytree(run, run.with_name("single"))
    command("fit", "--run-dir", single, *flags)
    first, second = srun(run, *flags)
    assert (first.code, second.code, first.steps, first.weights) == (0, 0, 18, second.weights)
    assert_same_curves(run, single, ["pretrain"])


def test_ranks_whose_clocks_differ_stop_at_the_same_step(run, job):
    budget = "--set", "pretrain.steps=null", "--set", "pretrain.time=20m"
    first, second = srun(run, *job, "--stage", "pretrain", *budget, faults={0: (take_a_minute,)})
    assert (first.code, second.code) == (0, 0)
    assert 10 < first.steps == second.steps == read_json(run / "pretrain/summary.json")["steps"] <= 20
    assert first.weights == second.weights


def test_when_one_of_a_launchers_ranks_runs_out_of_memory_the_same_command_takes_less(run, job, alone):
    first, second = srun(run, *job, "--stage", "pretrain", faults={1: (run_out_of_memory,)})
    assert (first.code, second.code) == (2, 2)
    assert "micro-batch size is now 2. The update stays the same. The same command resumes" in second.log
    assert [rank.code for rank in srun(run, *job, "--stage", "pretrain")] == [0, 0]
    assert read_json(run / "pretrain/resolved_settings.json")["record"]["micro_batch_size"] == 2
    assert_same_curves(run, alone, ["pretrain"])


def test_a_rank_without_a_sequence_keeps_in_step(run, job):
    pairs = [{"prompt": f"Say {number}", "chosen": f"{number}", "rejected": "No"} for number in range(20)]
    (preferences := run.with_name("pairs.json")).write_text(json.dumps(pairs))
    changes = (
        *(f"{stage}.batch_size=2" for stage in (*STAGES, "dpo")),
        "precision=fp16",
        "sft.lora_rank=2",
        "dpo.steps=3",
    )
    ranks = srun(run, *job, "--preferences", preferences, *(f"--set={change}" for change in changes), size=3)
    assert [(rank.code, rank.steps, rank.weights) for rank in ranks] == [(0, 19, ranks[0].weights)] * 3
    assert not ranks[2].rows


@pytest.mark.parametrize("dead", [0, 1])
def test_a_dead_rank_ends_the_job_and_the_run_resumes(run, job, alone, dead):
    ranks = srun(run, *job, faults={dead: (get_signal, 6, signal.SIGKILL)})
    assert ranks[1 - dead].code == 2
    assert "Another rank has ended" in ranks[1 - dead].log
    assert "resuming from step 4" in command("fit", "--run-dir", run).err
    assert_same_curves(run, alone)


def test_a_mistake_in_the_settings_ends_every_rank(run, job):
    first, second = srun(run, *job, "--set", "model.n_layer=3")
    assert (first.code, second.code) == (2, 2)
    assert "model.n_layers" in first.log


SCRIPT = """
import json, os, pathlib, signal, sys, torch
from lightning import Callback
from niels_gpt import api

print("the script ran", flush=True)
run, parent = pathlib.Path(sys.argv[1]), os.getpid()


class Fault(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_rank == 1 and trainer.global_step == step:
            exec(action, {"os": os, "signal": signal, "torch": torch, "parent": parent, "trainer": trainer})


for step, action in json.loads(sys.argv[2]):
    try:
        api.fit(run_dir=run, stage="pretrain", overrides={"devices": 2}, callbacks=[Fault()])
    except (Exception, KeyboardInterrupt) as error:
        print(type(error).__name__, error, flush=True)
"""


def test_whatever_befalls_a_worker_that_fit_started_the_run_goes_on(run, job, alone, tmp_path):
    command("prepare", "--run-dir", run, *job)
    faults = [
        (2, "os.kill(parent, signal.SIGTERM); import time; time.sleep(2)"),
        (5, "os.kill(os.getpid(), signal.SIGKILL)"),
        (6, "if trainer.accumulate_grad_batches == 1: raise torch.OutOfMemoryError"),
    ]
    (tmp_path / "script.py").write_text(SCRIPT)
    done = python(tmp_path / "script.py", run, json.dumps(faults), timeout=PATIENCE_SECONDS)
    assert [line[:28] for line in done.out.splitlines() if "was told" not in line] == [
        "the script ran",
        "Interrupted 15",
        "RankLostError Another rank h",
        "Rank 1 was ended by signal 9",
    ]
    assert "Stopped and saved after step 3" in done.err
    assert "micro-batch size is now 2" in done.err
    assert_same_curves(run, alone, ["pretrain"])


def test_a_workers_error_keeps_its_cause_and_a_killed_fit_leaves_no_worker_behind(run, job, tmp_path):
    command("prepare", "--run-dir", run, *job)
    faults = [(0, "{}['the cause']"), (0, "os.kill(parent, signal.SIGKILL); import time; time.sleep(600)")]
    (tmp_path / "script.py").write_text(SCRIPT)
    done = python(tmp_path / "script.py", run, json.dumps(faults), code=-signal.SIGKILL, timeout=PATIENCE_SECONDS / 2)
    assert "KeyError 'the cause'" in done.out  # and the output has closed, which a live worker would hold open


def test_a_worker_that_fails_as_it_starts_says_why(tmp_path, monkeypatch, capfd):
    (tmp_path / "cloudpickle.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"Rank \d ended with exit code 1, after what it printed"):
        run_in_workers(int, 2)
    assert "ImportError: a broken installation" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("error", "message"),
    [(KeyError("ours"), "ours"), (dist.DistBackendError("NCCL error\nLast error:\nno /dev/shm"), "no /dev/shm")],
)
def test_after_an_error_a_rank_does_not_wait_for_the_others_to_destroy_the_group(monkeypatch, error, message):
    """Under NCCL it would wait for ever. gloo does not, so only the call can be watched."""
    monkeypatch.setattr(dist, "init_process_group", lambda *_: None)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: pytest.fail("it waits"))
    with pytest.raises(Exception, match=message), process_group(Place("env://", 0, 2, 0)):
        raise error


SLURM = {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("variables", "parent", "size"),
    [
        (SLURM, "slurmstepd", 4),
        (SLURM | {"RANK": "5", "WORLD_SIZE": "8"}, "python", 8),
        (SLURM | {"SLURM_JOB_NAME": "interactive"}, "slurmstepd", 4),  # srun under salloc
        (SLURM | {"SLURM_JOB_NAME": "mine", "SLURM_PTY_PORT": "1"}, "bash", None),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}, "slurm_script", None),  # without srun
    ],
)
def test_a_rank_knows_whether_others_were_started(monkeypatch, variables, parent, size):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(psutil.Process, "name", lambda process: parent)
    assert (launched_place() and launched_place().size) == size


def test_sruns_tasks_meet_on_the_first_node_at_a_port_of_their_job(monkeypatch):
    job = {"SLURM_STEP_NODELIST": "gpu[07-08]", "SLURM_JOB_ID": "120042", "SLURM_LOCALID": "1"}
    monkeypatch.setattr(os, "environ", SLURM | job)
    assert launched_place() == ("tcp://gpu07:15042", 3, 4, 1)


def test_fit_trains_alone_in_an_interactive_shell_of_several_tasks(run, job):
    shell = SLURM | LOOPBACK | {"SLURM_PROCID": "0", "SLURM_JOB_NAME": "bash", "MASTER_PORT": free_port()}
    process = forks.Process(
        target=watched_rank, args=(["--run-dir", str(run), *job], shell, run.with_name("log"), None)
    )
    process.start()
    process.join(PATIENCE_SECONDS / 2)
    process.kill()
    assert ranks_of(run) == [1, 1]
