import pytest
import torch
from helpers import command, python, read_json, request_of, sets, tiny, weights


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resolved(*args, store=False):
    request = request_of(*args)
    if store:
        request.run.path.mkdir(parents=True, exist_ok=True)
        request.store()
    return request.settings


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (sets({"model.n_layer": 3}), "Did you mean model.n_layers?"),
        (sets({"modle.d_ff": 3}), "Did you mean model.d_ff?"),
        (sets({"d_model": 3}), "Did you mean model.d_model?"),
        (sets({"sft.sources.primer.wieght": 1}), "Did you mean sft.sources.primer.weight?"),
        (sets({"model.n_layers": 0}), "model.n_layers: must be greater than or equal to 1"),
        (sets({"model.n_layers": "true"}), "model.n_layers: must be a valid integer"),
        (sets({"model.n_heads": 5}), "d_model (192) must be a multiple of n_heads (5)"),
        (sets({"model.n_kv_heads": 2}), "n_heads (3) must be a multiple of n_kv_heads (2)"),
        (sets({"model.rope_pct": 0.5}), "rope_pct must be 1.0"),
        (sets({"model.dropout": 1}), "dropout must be"),
        (sets({"model.vocab_size": 999}), "Set tokenizer.vocab_size instead"),
        (sets({"sft.seq_len": 513}), "exceeds the model's context"),
        (sets({"pretrain.lr": "1e999"}), "pretrain.lr: must be a finite number"),
        (sets({"precision": "fp8"}), "'bf16'"),
        (sets({"sft.sources.a/b.path": "x"}), "a source's name"),
        (["--set", "seed"], "KEY=VALUE"),
        (["--time", "5"], "such as 90s, 30m or 8h"),
        (["--steps", "0"], "steps: must be greater"),
        (["--config", "lapto"], "Did you mean laptop?"),
        (["--chat", "absent.jsonl"], "absent.jsonl does not exist"),
        (["--text", "~nobody-at-all/x"], "does not exist"),
        (["--config", "finetune"], "Give it --chat PATH"),
        (["--stage", "sft"], "Run --stage pretrain first, or give --init"),
    ],
)
def test_a_mistake_is_refused_before_any_work(tmp_path, args, message):
    assert message in command("fit", *args, code=2).err
    assert not list(tmp_path.iterdir())


def test_a_device_that_is_absent_is_an_error():
    absent = "mps" if torch.cuda.is_available() else "cuda"
    assert f"Device '{absent}' is not available" in command("fit", *sets({"device": absent}), code=2).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2, is not valid YAML: the key 'seed' appears twice"),
        ("model:\n\tn_layers: 2\n", "line 2"),
        ("- 1\n", "key: value"),
        ("extends: nothing\n", "must name a preset"),
        ("seed: !!python/object/apply:os.getpid []\n", "not valid YAML"),
        ("a: &a [*a]\n", "nested too deeply"),
        ("[" * 5000, "nested too deeply"),
        ("pretrain:\n  batchsize: 2\n", "Did you mean pretrain.batch_size?"),
    ],
    ids=range(8),
)
def test_a_bad_config_file_is_named(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    error = command("fit", "--config", "my.yaml", code=2).err
    assert "my.yaml" in error
    assert message in error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_reads_as_people_write_it(tmp_path, encoding):
    text = (
        "extends: laptop\nsft:\n  lr: 3e-4\n  time: 1h30m\n  sources:\n    dolly: null\n    oasst1: {languages: no}\n"
    )
    (tmp_path / "my.yaml").write_text(text, encoding, newline="\r\n")
    sft = resolved("--config", "my.yaml").sft
    assert (sft.lr, sft.time, list(sft.sources)) == (3e-4, 5400, ["oasst1", "primer"])
    assert (sft.sources["oasst1"].languages, sft.sources["oasst1"].weight) == (["no"], 0.7)


def test_time_is_divided_between_the_stages():
    both = resolved("--time", "10m")
    assert (both.pretrain.time, both.pretrain.steps, both.sft.time, both.sft.epochs) == (540, None, 60, 3)
    assert resolved("--time", "10m", "--stage", "pretrain").pretrain.time == 600


def test_a_budget_that_is_set_replaces_the_presets():
    sft = resolved(*sets({"sft.epochs": 30})).sft
    assert (sft.steps, sft.epochs) == (None, 30)
    sft = resolved("--steps", 9, *sets({"sft.epochs": 30})).sft
    assert (sft.steps, sft.epochs) == (9, 30)


def test_paths_replace_the_presets_sources_and_notes_join_them():
    settings = resolved("--config", "laptop", "--text", "a/b.txt", "--text", "c/b.txt", "--notes", "n", "--chat", "x")
    assert list(settings.pretrain.sources) == ["b", "b-2", "notes"]
    assert list(settings.sft.sources) == ["x"]
    assert list(resolved("--notes", "n").pretrain.sources) == ["stdlib", "notes"]


def test_a_later_command_changes_only_what_it_names(tmp_path):
    config = tmp_path / "my.yaml"
    config.write_text("seed: 1\nmodel: {n_layers: 3}\n")
    resolved("--config", config, "--text", "books", *sets({"model.n_layers": 4}), store=True)
    config.write_text("seed: 2\nmodel: {n_layers: 3}\n")
    later = resolved("--config", config, "--stage", "sft", "--chat", "talk")
    assert (later.seed, later.model.n_layers) == (2, 4)
    assert later.pretrain.sources["books"].path == [str(tmp_path / "books")]


def test_another_config_leaves_nothing_of_the_earlier_one(tmp_path):
    resolved("--run-dir", "r", "--val-text", "held", store=True)
    later = resolved("--run-dir", "r", "--config", "laptop")
    assert later.model_dump() == resolved("--config", "laptop", "--val-text", "held").model_dump()
    config = tmp_path / "my.yaml"
    config.write_text("pretrain: {steps: 3, lr: 0.5}")
    resolved("--config", config, store=True)
    config.write_text("pretrain: {time: 1h}\nsft: {time: 1m}")
    edited = resolved("--config", config)
    assert (edited.pretrain.steps, edited.pretrain.lr, edited.pretrain.time, edited.sft.epochs) == (
        None,
        None,
        3600,
        None,
    )


def test_the_demos_settings_go_with_the_primer_unless_a_file_names_them(tmp_path):
    def sft(*flags):
        settings = resolved("--run-dir", "r", *flags, store=True)
        return settings.sft.steps, settings.sft.epochs, settings.sft.max_repeats, settings.export.checkpoint

    assert sft() == (300, None, 20, "last")
    assert sft("--chat", "talk") == (None, 3, 4, "best")
    assert sft("--restart", "--text", "books") == (300, None, 20, "last")
    (tmp_path / "my.yaml").write_text("extends: quickstart\nsft: {max_repeats: 20, epochs: 5}")
    assert sft("--config", "my.yaml") == (None, 5, 20, "last")
    assert sft("--chat", "talk") == (None, 5, 20, "best")


def test_the_paths_of_a_wildcard_are_one_source():
    assert list(resolved("--text", *(f"{number}.txt" for number in range(300))).pretrain.sources) == ["files"]


def test_resolved_settings_record_the_run_and_reproduce_it(tmp_path, text_folder):
    command("fit", "--stage", "pretrain", "--run-dir", "a", "--text", text_folder, "--steps", 3, *tiny())
    command("fit", "--stage", "pretrain", "--run-dir", "b", "--config", "a/pretrain/resolved_settings.json")
    torch.testing.assert_close(weights("a/pretrain/last.ckpt"), weights("b/pretrain/last.ckpt"), atol=0, rtol=0)
    record = read_json("a/pretrain/resolved_settings.json")["record"]
    meta = read_json(tmp_path / "a/data/cache" / record["caches"]["text"]["folder"] / "meta.json")
    assert (record["device"], record["precision"]) == ("cpu", "fp32")
    assert record["versions"]["torch"] == torch.__version__
    assert record["tokenizer_sha256"] == meta["tokenizer_sha256"]


@pytest.mark.parametrize("name", ["fit", "prepare", "export"])
def test_help_needs_no_heavy_import(name):
    done = python("-X", "importtime", "-m", "niels_gpt", name, "--help")
    assert "--run-dir" in done.out
    assert "torch" not in done.err
