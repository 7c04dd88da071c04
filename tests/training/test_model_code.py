"""A changed model: `--model-code`, and never taking one model for another."""

import json
import math
import runpy
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    TINY,
    WIRED,
    SwiGLU,
    command,
    decoded_logits,
    open_model,
    python,
    quantize_model,
    read_json,
    read_lines,
    tiny,
    weights,
)

from niels_gpt import api
from niels_gpt.runtime.model import RMSNorm

MOE = ROOT / "examples/moe.py"
IDS = [5, 80, 33, 7, 210, 9, 33, 7, 100, 41]
HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
SQUARED_RELU = """
class SquaredReLU(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.w1, self.w2, self.w3 = stock.w1, stock.w2, stock.w3

    def forward(self, x):
        return self.w2(F.relu(self.w1(x)).square() * self.w3(x))

def modify(model):
    for block in model.blocks:
        block.mlp = SquaredReLU(block.mlp)
"""
OWN_NAMES = """
def modify(model):
    for block in model.blocks:
        block.mlp = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
"""
NORMS = """
def modify(model):
    model.norm_f = nn.LayerNorm(32, elementwise_affine=False)
    for block in model.blocks:
        block.norm1, block.norm2 = nn.LayerNorm(32), nn.LayerNorm(32)
"""
SHARED_BLOCK = """
class Parallel(nn.Module):
    def __init__(self, stock, mlp):
        super().__init__()
        self.norm, self.attn, self.mlp, self.gain = stock.norm1, stock.attn, mlp, nn.Parameter(torch.tensor(1.0))

    def forward(self, x, rope, mask, cache):
        normed = self.norm(x)
        return x + self.attn(normed, rope, mask, cache) + self.gain * self.mlp(normed)

def modify(model):
    model.blocks = nn.ModuleList(Parallel(block, model.blocks[0].mlp) for block in model.blocks)
"""
HOOKED = """
def modify(model):
    first, second = model.blocks
    first.mlp.w1.register_forward_hook(lambda layer, inputs, output: output.relu())
    nn.utils.parametrizations.spectral_norm(second.mlp.w1)
    second.register_buffer("prime", torch.tensor(2654435761))  # FP32 would round it to an even number
    second.mlp.register_forward_hook(lambda layer, inputs, output: output * (second.prime % 2))
"""
UNSAVED = """
def modify(model):
    model.norm_f.register_buffer("gains", torch.rand(32), persistent=False)
    model.norm_f.register_forward_hook(lambda layer, inputs, output: output * layer.gains)
"""
ATTENTION = (ROOT / "examples/gated_attention.py").read_text()
# It takes the last key for the newest token, which holds only in a cache that is full.
WINDOW_AT_THE_END = ATTENTION.replace(
    "attn_mask=mask", "attn_mask=mask & (torch.arange(k.size(2)) >= k.size(2) - 16) if mask is not None else None"
)


@pytest.fixture
def code_file(tmp_path):
    def write(source, name="change.py"):
        (tmp_path / name).write_text(HEADER + source)
        return tmp_path / name

    return write


def changed_by(path, base=api.PretrainModule):
    class Changed(base):
        def __init__(self, settings):
            super().__init__(settings)
            runpy.run_path(str(path))["modify"](self.model)

    return Changed


def logits_of(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([IDS]))[0]


def bundle_model(folder):
    return runpy.run_path(str(folder / "inference.py"))["load_bundle"](folder)[0]


@pytest.mark.parametrize("source", [SQUARED_RELU, OWN_NAMES], ids=["same names", "own names"])
def test_a_subclasses_model_is_refused_as_stock_and_exported_with_its_code(train, code_file, tmp_path, source):
    code, path = code_file(source), tmp_path / "changed.ckpt"
    trainer = train(module=changed_by(code), changes=WIRED if source is SQUARED_RELU else None)
    trainer.save_checkpoint(path)
    out = "--out", tmp_path / "bundle"
    for name, *flags in (("export", *out), ("chat",), ("evaluate", "--text", ROOT / "README.md")):
        assert "--model-code" in command(name, "--model", path, *flags, code=2).err
    command("export", "--model", path, "--model-code", code, *out)
    trained = logits_of(trainer.lightning_module.model)
    torch.testing.assert_close(logits_of(bundle_model(tmp_path / "bundle")), trained)
    loaded = api.PretrainModule.load_from_checkpoint(path, model_code=code)
    torch.testing.assert_close(logits_of(loaded.model), trained)


def test_a_checkpoint_loads_into_the_subclass_that_trained_it_and_no_other(train, code_file, tmp_path):
    changed, path = changed_by(code_file(SQUARED_RELU)), tmp_path / "changed.ckpt"
    trainer = train(module=changed)
    trainer.save_checkpoint(path)
    loaded = changed.load_from_checkpoint(path)
    torch.testing.assert_close(logits_of(loaded.model), logits_of(trainer.lightning_module.model))
    with pytest.raises(ValueError, match="--model-code"):
        api.PretrainModule.load_from_checkpoint(path)
    with pytest.raises(ValueError, match="--model-code"):
        train(ckpt_path=path, max_steps=10)


def test_a_hook_that_changed_the_outputs_is_refused_but_one_that_only_watched_is_not(train, tmp_path):
    for name, hook in {"watched": lambda *_: None, "scaled": lambda layer, inputs, output: output * 2}.items():

        class Hooked(api.PretrainModule):
            def __init__(self, settings, hook=hook):
                super().__init__(settings)
                self.model.blocks[0].mlp.register_forward_hook(hook)

        train(module=Hooked).save_checkpoint(tmp_path / f"{name}.ckpt")
    assert open_model(str(tmp_path / "watched.ckpt")).trained
    with pytest.raises(ValueError, match="--model-code"):
        open_model(str(tmp_path / "scaled.ckpt"))


def test_an_edit_of_the_runtime_is_trained_and_never_passes_for_the_stock_model(fit, bundle, tmp_path, monkeypatch):
    with monkeypatch.context() as edit:
        edit.setattr(RMSNorm, "forward", lambda self, x: F.layer_norm(x, self.weight.shape, self.weight))
        assert "fast CPU kernels are off" in fit("run", "--stage", "pretrain", "--steps", 4).err
        command("evaluate", "--model", tmp_path / "run")
        flags = "--run-dir", tmp_path / "run", "--out", tmp_path / "out", "--format", "transformers"
        assert "an edit of runtime/model.py" in command("export", *flags, code=2).err
        assert "gave other outputs" in command("chat", "--model", bundle, code=2).err
    assert "gave other outputs" in command("evaluate", "--model", tmp_path / "run", code=2).err


@pytest.mark.parametrize(
    "source", [NORMS, ATTENTION, SHARED_BLOCK, HOOKED], ids=["norms", "attention", "block", "hooks"]
)
def test_each_kind_of_layer_can_be_replaced(fit, code_file, tmp_path, source):
    code = "--model-code", code_file(source)
    fit("run", "--steps", 8, *code, changes={"sft.lora_rank": 2, "model.dropout": 0.1})
    assert read_json(tmp_path / "run/pretrain/summary.json")["val_loss"] < math.log(TINY["tokenizer.vocab_size"])
    last = tmp_path / "run/sft/last.ckpt"
    trained = logits_of(api.SFTModule.load_from_checkpoint(last, model_code=code[1]).model)
    command("export", "--model", last, "--out", tmp_path / "bundle", *code)
    torch.testing.assert_close(logits_of(bundle_model(tmp_path / "bundle")), trained, atol=1e-4, rtol=1e-4)
    model = open_model(str(last), api.load_settings(model_code=code[1], run_dir=tmp_path / "run").code).model
    torch.testing.assert_close(decoded_logits(model, IDS), trained, atol=1e-4, rtol=1e-4)


def test_saving_leaves_the_training_of_a_shared_layer_alone(flags, code_file, tmp_path):
    for every in (2, 100):
        api.fit(
            **flags(changes={"pretrain.checkpoint_every": every}, run=f"{every}"), model_code=code_file(SHARED_BLOCK)
        )
    torch.testing.assert_close(weights(tmp_path / "2/pretrain/last.ckpt"), weights(tmp_path / "100/pretrain/last.ckpt"))


def test_int8_keeps_the_biases_of_a_users_layers(train, code_file):
    model = train(module=changed_by(code_file(OWN_NAMES))).lightning_module.model
    exact = logits_of(model)
    assert (logits_of(quantize_model(model, "int8")) - exact).abs().max() < 0.05


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def change(model): pass", "must define a function modify"),
        ("def modify(model:", "is not valid Python"),
        ("def modify(model): return nn.Sequential(model)", "not return another"),
        ("def modify(model): model.lm_head = nn.Linear(32, 400)", "without a bias"),
        ("def modify(model): model.lm_head.register_forward_hook(lambda *io: io[2] * 2)", "change the logits"),
        (SQUARED_RELU.replace("self.w3(x)", "self.w3(x).cumsum(1)"), "mix positions"),
        (ATTENTION.replace("cache is not None", "False").replace("mask=mask", "mask=None if cache else mask"), "KV"),
        (WINDOW_AT_THE_END, "KV"),
        (UNSAVED, "outside the state dict"),
    ],
    ids=["no modify", "syntax", "new model", "head", "logits", "leak", "cache", "window", "unsaved"],
)
def test_code_that_some_path_would_compute_wrongly_is_refused_before_training(
    fit, code_file, tmp_path, source, complaint
):
    assert complaint in fit("run", "--steps", 2, "--model-code", code_file(source), changes={"seed": 1}, code=2).err
    assert not (tmp_path / "run/pretrain").exists()


@pytest.fixture(scope="module")
def moe(tmp_path_factory, text_folder, chat_file):
    folder = tmp_path_factory.mktemp("moe")
    flags = "--text", text_folder, "--chat", chat_file, "--steps", 12, *tiny(WIRED | {"model.tie_embeddings": False})
    done = command("fit", "--run-dir", folder / "run", "--model-code", MOE, *flags)
    command("export", "--run-dir", folder / "run", "--out", folder / "bundle", "--model-code", MOE)
    return SimpleNamespace(run=folder / "run", bundle=folder / "bundle", flags=flags, **vars(done))


def test_the_example_trains_is_exported_and_answers(moe, tmp_path):
    assert "without the wired induction head" in moe.err
    assert f"export --run-dir {moe.run} --model-code {MOE}" in moe.out
    assert weights(moe.run / "sft/best.ckpt")["model.blocks.0.mlp.down"].flatten(1).any(1).all()
    assert (moe.bundle / "src/own_model.py").read_bytes() == MOE.read_bytes()
    assert "src/own_model.py" in (moe.bundle / "SHA256SUMS").read_text()
    (tmp_path / "asked.json").write_text(json.dumps([{"role": "user", "content": "Hello"}]))
    answer = python(moe.bundle / "inference.py", "--messages-json", tmp_path / "asked.json", "--max-new-tokens", 4)
    assert json.loads(answer.out)["generated_token_ids"]

    (tmp_path / "new.csv").write_text("prompt\nHello\n")
    files = {"input": tmp_path / "new.csv", "out": tmp_path / "out.csv"}
    assert api.predict(model=moe.bundle, model_code=MOE, max_new_tokens=4, **files)["rows"] == 1
    trained = read_json(moe.run / "pretrain/summary.json")["best"]["val_loss"]
    assert api.evaluate(model=moe.run / "pretrain", model_code=MOE)["text"]["loss"] == pytest.approx(trained, abs=0.1)


def test_code_runs_only_if_the_command_names_it(moe, bundle, chat_run, code_file, tmp_path):
    for name, *flags in (
        ("fit", "--run-dir", moe.run),
        ("evaluate", "--model", moe.run),
        ("chat", "--model", moe.bundle),
        ("fit", "--run-dir", tmp_path / "run", "--stage", "sft", "--init", moe.run),
        ("evaluate", "--model", moe.run, "--model-code", code_file(MOE.read_text().replace("F.silu", "F.gelu"))),
    ):
        assert "--model-code" in command(name, *flags, code=2).err
    with pytest.raises(ValueError, match="never run unasked"):
        runpy.run_path(str(bundle / "inference.py"))["load_bundle"](moe.bundle)
    for name, flag in (("evaluate", "--model"), ("fit", "--run-dir")):
        assert "trained without --model-code" in command(name, flag, chat_run, "--model-code", MOE, code=2).err


@pytest.mark.parametrize("format", ["transformers", "gguf", "peft"])
def test_formats_without_code_refuse_a_changed_model(moe, tmp_path, format):
    flags = "--run-dir", moe.run, "--model-code", MOE, "--out", tmp_path / "out", "--format", format
    assert "Export a bundle" in command("export", *flags, code=2).err


def test_a_changed_model_resumes_exactly_and_trains_on_two_devices(flags, tmp_path):
    from lightning.pytorch.callbacks import LambdaCallback

    def interrupt(trainer, *_):
        if trainer.global_step == 5:
            raise KeyboardInterrupt

    changes = {"pretrain.checkpoint_every": 2, "pretrain.batch_size": 4}
    api.fit(**flags(changes=changes, run="whole"), model_code=MOE)
    with pytest.raises(KeyboardInterrupt):
        api.fit(**flags(changes=changes), model_code=MOE, callbacks=[LambdaCallback(on_train_batch_start=interrupt)])
    shutil.copytree(tmp_path / "run", tmp_path / "ranks")
    api.fit(**flags(changes=changes), model_code=MOE)
    whole = weights(tmp_path / "whole/pretrain/last.ckpt")
    torch.testing.assert_close(weights(tmp_path / "run/pretrain/last.ckpt"), whole, atol=0, rtol=0)
    summary = api.fit(**flags(changes=changes | {"devices": 2}, run="ranks"), model_code=MOE)["pretrain"]
    assert summary["val_loss"] == pytest.approx(read_json(tmp_path / "whole/pretrain/summary.json")["val_loss"], 1e-2)


def test_a_layers_extra_loss_is_trained_and_not_reported(flags, code_file, tmp_path):
    source = SQUARED_RELU.replace("stock.w3\n", "stock.w3\n        self.x = nn.Parameter(torch.zeros(()))\n")
    source = source.replace("        return self", "        self.extra_loss = (self.x - 100) ** 2\n        return self")
    api.fit(**flags(changes={"pretrain.activation_checkpointing": True}), model_code=code_file(source))
    assert weights(tmp_path / "run/pretrain/last.ckpt")["model.blocks.1.mlp.x"] > 0
    assert all(line.get("train_loss", 0) < 10 for line in read_lines(tmp_path / "run/pretrain/metrics.jsonl"))


def test_muon_updates_stacked_matrices_as_it_does_each_alone(flags, code_file, tmp_path):
    source = SQUARED_RELU.replace(
        "self.w1, self.w2, self.w3 = stock.w1, stock.w2, stock.w3",
        "self.both, self.w2 = nn.Parameter(torch.stack([stock.w1.weight, stock.w3.weight])), stock.w2",
    ).replace("F.relu(self.w1(x)).square() * self.w3(x)", "F.silu(x @ self.both[0].T) * (x @ self.both[1].T)")
    api.fit(**flags(run="stacked"), model_code=code_file(source))
    api.fit(**flags(run="stock"))
    stacked, stock = (weights(tmp_path / run / "pretrain/last.ckpt") for run in ("stacked", "stock"))
    expected = torch.stack([stock[f"model.blocks.0.mlp.{name}.weight"] for name in ("w1", "w3")])
    torch.testing.assert_close(stacked["model.blocks.0.mlp.both"], expected, atol=1e-3, rtol=0)

    command("report", tmp_path / "stacked", tmp_path / "stock", "--out", tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert all(text in page for text in ("change.py", "Loss against time", "Loss against tokens"))


def test_the_flops_are_those_of_the_active_experts(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("niels_gpt.training.callbacks.logs.peak_flops", lambda precision: 1.0)

    def flops_per_token(run, **code):
        api.fit(**flags(run=run, steps=2), **code)
        line = read_lines(tmp_path / run / "pretrain/metrics.jsonl")[-1]
        return line["share_of_peak"] / line["tokens_per_second"]

    routers = 6 * TINY["model.n_layers"] * TINY["model.d_model"] * 4  # two experts of half the width equal the MLP
    assert flops_per_token("moe", model_code=MOE) - flops_per_token("stock") == pytest.approx(routers)


def test_a_stock_model_can_gain_layers_for_a_later_stage(flags, code_file, tmp_path):
    code = code_file(SQUARED_RELU)
    api.fit(**flags("sft"), model_code=code)
    model = api.SFTModule.load_from_checkpoint(tmp_path / "run/sft/last.ckpt", model_code=code).model
    assert not any(isinstance(layer, SwiGLU) for layer in model.modules())
