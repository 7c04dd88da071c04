"""With no unusual setting, the right model is trained and exported, and private text is not passed on."""

import shutil

import pytest
import torch
from helpers import ROOT, chats, command, documents, read_json, sets, tiny, write_chats, write_documents

from niels_gpt import api


def export(run, out, *flags, code=0):
    return command("export", *(flags or ("--run-dir", run)), "--out", out, "--format", "transformers", code=code).err


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, text_folder):
    run = tmp_path_factory.mktemp("pretrained") / "run"
    command("fit", "--run-dir", run, "--stage", "pretrain", "--text", text_folder, *tiny({"pretrain.steps": 6}))
    return run


@pytest.fixture
def run(pretrained, tmp_path):
    return shutil.copytree(pretrained, tmp_path / "run")


@pytest.mark.parametrize("way", ["flag", "set", "config"])
def test_a_users_chats_get_a_budget_by_their_size_and_the_best_checkpoint(run, tmp_path, way):
    mine = write_chats(tmp_path / "mine.jsonl", chats(30))
    (tmp_path / "my.yaml").write_text(
        f"extends: quickstart\nsft: {{sources: {{primer: null, mine: {{path: {mine}}}}}}}"
    )
    flags = {
        "flag": ["--chat", mine],
        "set": sets({"sft.sources.primer": "null", "sft.sources.mine.path": mine}),
        "config": ["--config", tmp_path / "my.yaml"],
    }[way]
    command("fit", "--run-dir", run, "--stage", "sft", *flags)
    assert 3 <= read_json(run / "sft/summary.json")["epochs"] < 4
    assert read_json(run / "sft/resolved_settings.json")["sft"]["max_repeats"] == 4
    assert "best.ckpt" in export(run, tmp_path / "out")


def test_what_a_user_asks_for_stays_and_the_demo_still_learns_by_heart(run, tmp_path):
    def planned(*flags):
        return command("fit", "--run-dir", run, "--stage", "sft", "--dry-run", *flags).out

    mine, by_heart = write_chats(tmp_path / "mine.jsonl", chats(30)), ("steps: 300", "checkpoint: last")
    assert all(line in planned() for line in by_heart)
    command(
        "prepare", "--run-dir", run, "--stage", "sft", "--chat", mine, "--steps", 300, "--set=export.checkpoint=last"
    )
    assert all(line in planned() for line in by_heart)


def test_an_earlier_releases_run_on_a_users_chats_exports_its_best_checkpoint(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format-1-unfinished.zip", tmp_path)
    assert read_json(tmp_path / "run/run.json")["settings"]["export"]["checkpoint"] == "last"
    command("fit", "--run-dir", tmp_path / "run", "--text", tmp_path / "text", "--chat", tmp_path / "chats.jsonl")
    assert "best.ckpt" in export(tmp_path / "run", tmp_path / "out")


def test_fine_tuning_that_only_did_harm_is_exported_only_by_name(chat_run, chat_file, tmp_path, capsys):
    run, out = tmp_path / "run", tmp_path / "out"
    harmful = {"sft.lr": 0.3, "sft.warmup_steps": 0, "sft.val_sources.held.path": chat_run.parent / "taught.jsonl"}
    flags = "--stage", "sft", "--init", chat_run, "--chat", chat_file, "--steps", 3
    said = command("fit", "--run-dir", run, *flags, *tiny(harmful))
    assert (said.out + said.err).count("The start was better") == 1
    api.fit(run_dir=run, stage="sft")
    assert "The start was better" in capsys.readouterr().err
    for named in ((), ("--model", run)):
        assert f"--model {run / 'sft/best.ckpt'}" in export(run, out, *named, code=2)
    assert not out.exists()
    export(run, out, "--model", run / "sft/best.ckpt")


def test_sft_is_stale_exactly_when_its_starting_weights_have_changed(run, chat_file, tmp_path):
    def best_step():
        return torch.load(run / "pretrain/best.ckpt", weights_only=True)["global_step"]

    command("fit", "--run-dir", run, "--stage", "sft", "--chat", chat_file, "--steps", 4)
    shutil.rmtree(run / "pretrain")
    assert "sft has already finished" in command("fit", "--run-dir", run).err  # the same weights, in another file

    command("fit", "--run-dir", run, "--stage", "pretrain", "--steps", 7, "--set", "pretrain.lr=1e-20")
    assert best_step() == 6
    assert "sft has already finished" in command("fit", "--run-dir", run).err
    export(run, tmp_path / "out")

    command("fit", "--run-dir", run, "--stage", "pretrain", "--steps", 60, "--set", "pretrain.lr=0.02")
    assert best_step() > 6
    error = export(run, tmp_path / "stale", code=2)
    assert "fit --stage sft" in error
    assert f"--model {run / 'sft/best.ckpt'}" in error
    assert "is stale" in command("evaluate", "--model", run, "--limit", 1, code=2).err
    assert "starts anew" in command("fit", "--run-dir", run).err
    export(run, tmp_path / "fresh")


def test_pretraining_that_comes_after_sft_from_the_same_model_makes_it_stale(
    pretrained, chat_file, text_folder, tmp_path
):
    flags = "--run-dir", tmp_path / "run", "--init", pretrained, "--steps", 4, *tiny()
    command("fit", *flags, "--stage", "sft", "--chat", chat_file)
    command("fit", *flags, "--stage", "pretrain", "--text", text_folder)
    assert "is stale" in export(tmp_path / "run", tmp_path / "out", code=2)


@pytest.mark.parametrize("stage", ["all", "pretrain"])
def test_a_restart_that_names_sources_forgets_the_users_earlier_ones(tmp_path, text_folder, chat_file, stage):
    run, notes = tmp_path / "run", write_documents(tmp_path / "notes", documents(5, seed=3))
    private = "--text", notes, "--val-text", text_folder, "--notes", notes, "--chat", chat_file
    command("prepare", "--run-dir", run, "--stage", "pretrain", *private[2:], *tiny({"tokenizer.sample_bytes": 20_000}))
    kept = command("fit", "--run-dir", run, "--restart", "--dry-run").out
    assert all(str(path) in kept for path in private[3::2])

    public = write_documents(tmp_path / "public", documents(30, seed=4))
    command("fit", "--run-dir", run, "--restart", "--stage", stage, "--text", public, "--steps", 1)
    settings = read_json(run / "run.json")["settings"]
    assert [list(settings[name]["sources"]) for name in ("pretrain", "sft")] == [["public"], ["primer"]]
    assert not any(str(path) in str(settings) for path in private[1::2])
    assert settings["export"]["checkpoint"] == "last"


def test_a_restart_of_sft_alone_keeps_the_sources_of_pretraining(run, chat_file):
    command("fit", "--run-dir", run, "--stage", "sft", "--restart", "--chat", chat_file, "--steps", 1)
    assert command("fit", "--run-dir", run).err.count("has already finished") == 2


def test_both_stages_read_their_sources_once(tmp_path, text_folder, chat_file, monkeypatch):
    from niels_gpt.data.stage_caches import Reader

    read, names = Reader.read, []
    monkeypatch.setattr(Reader, "read", lambda self, name, *more: names.append(name) or read(self, name, *more))
    command("fit", "--run-dir", tmp_path, "--text", text_folder, "--chat", chat_file, "--steps", 1, *tiny())
    assert names == ["text", "chats"]
