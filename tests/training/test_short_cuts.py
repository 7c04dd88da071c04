"""The speed-ups of pretraining: a start from counts, shared updates, the sampled softmax and the short context."""

import math
from unittest.mock import Mock

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    SHORT_CUTS,
    TINY,
    UNK,
    WIRED,
    Example,
    ModelConfig,
    before_step,
    command,
    documents,
    open_model,
    read_json,
    read_lines,
    sets,
    tiny,
    trained_inputs,
    weights,
    write_documents,
)

from niels_gpt import api
from niels_gpt.autotune.pretrain_rule import Size
from niels_gpt.training.losses import summed_loss
from niels_gpt.training.model_setup import new_model
from niels_gpt.training.speedups.bigram_init import bigram_init
from niels_gpt.training.speedups.sampled_softmax import NegativeSampler
from niels_gpt.training.speedups.token_features import EMPHASIS, count_features

Q4_0 = gguf.GGMLQuantizationType.Q4_0
ZIPF = (1e5 / np.arange(1, 301) ** 1.3).astype(int)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("text"), documents(40))


def fit(text, run, changes, *more, code=0):
    data = ["--data-dir", text.parent / "short-cuts-data", "--text", text]
    return command("fit", "--stage", "pretrain", "--run-dir", run, *data, *tiny(changes), *more, code=code)


def sampler_of(size):
    return NegativeSampler(np.arange(300).repeat(ZIPF), 300, size)


def drawn_for(targets, sampler, seed):
    return sampler.draw([Example(np.r_[0, targets.numpy()])], [targets], [seed])[0]


def sampled_loss(hidden, head, targets, negatives):
    return sum(summed_loss(*group) for group in negatives.groups(hidden, head, targets))


def scoring_inputs():
    torch.manual_seed(0)
    return (
        torch.randn(50, 16, requires_grad=True),
        (torch.randn(300, 16) / 4).requires_grad_(),
        torch.randint(300, (50,)),
    )


def test_with_every_row_as_a_negative_the_loss_and_its_gradients_are_exact():
    hidden, head, targets = scoring_inputs()
    found = sampled_loss(hidden, head, targets, drawn_for(targets, sampler_of(5000), 0))
    expected = F.cross_entropy(hidden @ head.T, targets, reduction="sum")
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, (hidden, head)) for loss in (found, expected)))


def test_negatives_are_distinct_come_at_their_stated_probabilities_and_estimate_the_whole_softmax():
    sampler, (hidden, head, targets) = sampler_of(60), scoring_inputs()
    draws = [drawn_for(targets, sampler, step) for step in range(1000)]
    assert all(len(set(negatives.ids.tolist())) == 128 for negatives in draws)
    ids, log_probs = torch.cat([one.ids for one in draws]), torch.cat([one.log_probs for one in draws])
    frequencies = torch.bincount(ids, minlength=300) / len(draws)
    torch.testing.assert_close(frequencies[ids], log_probs.exp(), atol=0.06, rtol=0)
    assert frequencies[0] == 1 > frequencies.min() > 0
    estimate = np.mean([sampled_loss(hidden, head, targets, negatives).item() for negatives in draws[:100]])
    assert estimate == pytest.approx(F.cross_entropy(hidden @ head.T, targets, reduction="sum").item(), rel=0.01)


def test_a_model_that_repeats_a_rare_token_of_the_text_pays_for_it_in_full():
    targets, head = torch.tensor([299, *range(49)]), torch.zeros(300, 1)
    head[299] = 10
    hidden, sampler = torch.ones(50, 1), sampler_of(10)
    losses = [sampled_loss(hidden, head, targets, drawn_for(targets, sampler, step)).item() for step in range(20)]
    assert losses == pytest.approx([F.cross_entropy(hidden @ head.T, targets, reduction="sum").item()] * 20, rel=0.01)


def test_a_large_step_is_scored_in_groups_that_each_have_only_their_own_tokens_and_negatives():
    torch.manual_seed(0)
    hidden, head = torch.randn(4500, 16, requires_grad=True), (torch.randn(300, 16) / 4).requires_grad_()
    targets = torch.randint(70, (4500,)) + 70 * (torch.arange(4500) // 1024).clamp(max=3)  # 70 ids for each group
    examples = [Example(np.r_[0, row.numpy()]) for row in targets.view(45, 100)]
    (negatives,) = sampler_of(20).draw(examples, [targets], [0])
    assert (negatives.target_counts, negatives.row_counts) == ([1024, 1024, 1024, 1428], [128] * 4)
    corrections = torch.full((4, 300), -torch.inf)
    corrections[torch.arange(4).repeat_interleave(128), negatives.ids] = -negatives.log_probs
    logits = hidden @ head.T + corrections.repeat_interleave(torch.tensor(negatives.target_counts), dim=0)
    found, expected = sampled_loss(hidden, head, targets, negatives), F.cross_entropy(logits, targets, reduction="sum")
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(loss, (hidden, head)) for loss in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert found.item() == pytest.approx(F.cross_entropy(hidden @ head.T, targets, reduction="sum").item(), rel=0.02)


def test_targets_in_another_order_than_the_text_are_scored_against_all_of_its_tokens():
    targets = torch.arange(4096) // 16
    (negatives,) = sampler_of(20).draw([Example(np.r_[0, targets.numpy()])], [targets.flip(0)], [0])
    assert negatives.target_counts == [4096]
    assert torch.isin(targets, negatives.ids).all()


@pytest.mark.parametrize(("changes", "seq_len"), [({}, 32), ({"pretrain.short_context": 8}, 8)])
def test_the_groups_do_not_depend_on_the_micro_batches_or_the_ranks(text, tmp_path, changes, seq_len):
    changes = TINY | {"pretrain.batch_size": 100, "pretrain.sampled_softmax": 8} | changes
    folders = {"run_dir": tmp_path, "data_dir": text.parent / "short-cuts-data"}
    datamodule = api.PretrainDataModule(api.load_settings(text=text, steps=1, overrides=changes, **folders))
    datamodule.setup("validate")

    def rows_of_each_token(accumulation, ranks):
        rows = []
        for rank in range(ranks):
            datamodule.trainer = Mock(accumulate_grad_batches=accumulation, global_rank=rank, world_size=ranks)
            for batch in filter(lambda batch: batch.negatives, datamodule.micro_batches(0)):
                assert batch.inputs.size(1) == seq_len
                ids, counts = batch.negatives.ids.split(batch.negatives.row_counts), batch.negatives.target_counts
                for group, targets in zip(ids, batch.targets.split(counts), strict=True):
                    assert torch.isin(targets, group).all()
                    rows += [tuple(group.tolist())] * len(targets)
        return rows

    whole = rows_of_each_token(1, 1)
    assert (len(whole), len(set(whole))) == (3200, 3)
    assert whole == rows_of_each_token(7, 1) == rows_of_each_token(2, 3)


def test_a_model_that_starts_from_counts_knows_which_token_follows_which_and_looks_one_back():
    random, ids = np.random.default_rng(0), [0]
    followers = random.integers(20, size=(20, 2))
    for coin in random.integers(2, size=20_000):
        ids.append(followers[ids[-1], coin])
    shape = {"n_layers": 1, "d_model": 32, "n_heads": 1, "d_ff": 32, "max_seq_len": 512}
    model = new_model(ModelConfig.from_dict(shape | {"vocab_size": 300, "tie_embeddings": False}, "test"))
    bigram_init(model, np.array(ids, np.uint16), seed=0)
    sample = torch.tensor([ids[:513]])
    assert F.cross_entropy(model(sample[:, :-1])[0], sample[0, 1:]) < math.log(2) + 0.1
    for _ in range(3):  # the gradient reaches the output, the query and the key in turn
        F.cross_entropy(model(sample[:, :-1])[0], sample[0, 1:]).backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
    assert model.blocks[0].attn.qkv.weight.grad.any(1).all()  # no row of that head is dead
    scores, future = [], torch.full((512, 512), -torch.inf).triu(1)
    model.blocks[0].attn.attend = lambda q, k, v, mask: scores.append((q @ k.mT)[0, 0] + future) or v
    model(sample[:, :-1])
    assert (scores[0].argmax(1) == torch.arange(512) - 1).float().mean() > 0.95


@pytest.mark.parametrize(
    "shape", [{"n_heads": 2}, {"n_heads": 4, "n_kv_heads": 2, "rope_theta": 1e5}, {"n_heads": 3, "head_dim": 96}]
)
def test_a_wide_enough_model_that_starts_from_counts_repeats_what_it_has_read(shape):
    shape = shape | {"n_layers": 3, "d_model": 128, "d_ff": 32, "max_seq_len": 128, "vocab_size": 5000}
    model = new_model(ModelConfig.from_dict(shape | {"tie_embeddings": False}, "test"))
    bigram_init(model, np.random.default_rng(0).integers(5000, size=50_000, dtype=np.uint16), seed=0)
    row, embedding = torch.arange(60).repeat(2), model.tok_emb.weight.detach()
    in_4_bits = gguf.dequantize(gguf.quantize(embedding.numpy(), Q4_0), Q4_0)
    for table in (embedding.clone(), torch.from_numpy(in_4_bits)):
        embedding.copy_(table)
        losses = F.cross_entropy(model(row[None, :-1])[0], row[1:], reduction="none")
        assert losses[60:].mean() < losses[:59].mean() - 3


def test_the_induction_head_of_a_large_plan_copies_from_far_back():
    shape = Size(8).model_settings() | {"n_layers": 2, "d_ff": 32, "vocab_size": 2000}
    model = new_model(ModelConfig.from_dict(shape, "test"))
    bigram_init(model, np.random.default_rng(0).integers(2000, size=50_000, dtype=np.uint16), seed=0)
    row = torch.arange(1000) % 900
    with torch.no_grad():
        losses = F.cross_entropy(model(row[None, :-1])[0], row[1:], reduction="none")
    assert losses[900:].mean() < losses[:899].mean() - 1.5


def test_a_model_that_starts_from_counts_expects_the_tokens_that_share_its_passages():
    """Every other token is the same, so that bigrams cannot tell the four topics apart."""
    random = np.random.default_rng(0)
    ids = np.zeros((4096, 256), np.uint16)
    ids[:, ::2] = 100 * random.integers(1, 5, size=(4096, 1)) + random.integers(100, size=(4096, 128))
    shape = {"n_layers": 1, "d_model": 32, "n_heads": 1, "d_ff": 32, "max_seq_len": 8, "vocab_size": 500}
    model = new_model(ModelConfig.from_dict(shape | {"tie_embeddings": False}, "test"))
    bigram_init(model, ids.ravel(), seed=0)
    by_topic = model(torch.arange(100, 500)[:, None])[:, 0, 100:].unflatten(1, (4, 100)).mean(2)
    assert torch.equal((by_topic - by_topic.mean(0)).argmax(1), torch.arange(400) // 100)
    assert count_features(ids[:3000].ravel(), 500, 8, 8, torch.Generator()).topics.shape == (500, 0)


def test_the_features_are_the_same_factors_as_a_dense_svd_gives():
    random, ids = np.random.default_rng(0), [0]
    followers = random.integers(40, size=(40, 3))
    for choice in random.integers(3, size=5000):
        ids.append(followers[ids[-1], choice])
    whole, few = (count_features(np.array(ids, np.uint16), 40, rank, 0, torch.Generator()) for rank in (40, 24))
    emphasis = (whole.counts / whole.counts.mean())[:, None] ** EMPHASIS
    lifts, found = ((each.as_context * emphasis) @ (each.as_target * emphasis).T for each in (whole, few))
    seen = torch.zeros(40, 40, dtype=torch.bool).index_put_(
        (torch.tensor(ids[:-1]), torch.tensor(ids[1:])), torch.tensor(True)
    )
    assert torch.equal(lifts > 0.01, seen)
    left, values, right = torch.linalg.svd(lifts)
    torch.testing.assert_close(found, left[:, :24] * values[:24] @ right[:24], atol=0.01, rtol=0)


def test_a_few_features_capture_nearly_as_much_as_the_best_that_there_are():
    random = np.random.default_rng(0)
    ids = (300 ** random.random(50_000)).astype(np.uint16) - 1
    whole, few = (count_features(ids, 300, rank, 0, torch.Generator().manual_seed(0)) for rank in (300, 8))
    emphasis = (whole.counts / whole.counts.mean())[:, None] ** EMPHASIS
    lifts, found = ((each.as_context * emphasis) @ (each.as_target * emphasis).T for each in (whole, few))
    values = torch.linalg.svdvals(lifts)
    assert values[8:].norm() <= (lifts - found).norm() < 1.02 * values[8:].norm()


def test_shared_updates_cannot_be_switched_in_a_started_stage(text, tmp_path):
    fit(text, tmp_path / "run", SHORT_CUTS | {"pretrain.shared_updates": "null"}, "--steps", 2)
    assert "shared_updates: None -> 16" in fit(text, tmp_path / "run", SHORT_CUTS, "--steps", 4, code=2).err


def test_the_induction_head_outlasts_pretraining_an_export_and_fine_tuning(text, chat_file, tmp_path):
    fit(text, tmp_path / "run", WIRED | {"pretrain.table_decay_steps": 100}, "--steps", 30)
    command("export", "--model", tmp_path / "run/pretrain/last.ckpt", "--out", tmp_path / "bundle")
    tuning = "--stage", "sft", "--init", tmp_path / "bundle", "--chat", chat_file, "--steps", 20
    shapeless = {key: value for key, value in TINY.items() if key.startswith("sft.")} | {"device": "cpu"}
    command("fit", "--run-dir", tmp_path / "tuned", *tuning, *sets(shapeless | {"sft.lr": 0.02}))
    for checkpoint in ("run/pretrain/last.ckpt", "tuned/sft/last.ckpt"):
        model = open_model(str(tmp_path / checkpoint)).model
        codes = model.lm_head.weight[:, -16:]  # this text has no repeats to reward, so the other channels outvote them
        rare = codes[:, 0].abs().topk(30).indices
        found = model.hidden_states(rare.repeat(2)[None])[0, 30:-1, -16:] @ codes[rare].T
        assert (found.argmax(1) == torch.arange(1, 30)).float().mean() > 0.8


def test_most_windows_are_cut_and_the_update_does_not_depend_on_the_micro_batch(text, tmp_path, monkeypatch):
    trained = trained_inputs(monkeypatch, "pretrain")
    for size in (4, 1):
        fit(text, tmp_path / str(size), SHORT_CUTS | {"pretrain.micro_batch_size": size}, "--steps", 10)
    assert [inputs.shape for inputs in trained[:8]] == ([(16, 8)] * 3 + [(4, 32)]) * 2
    one, four = (weights(tmp_path / size / "pretrain/last.ckpt") for size in "14")
    torch.testing.assert_close(one, four, atol=2e-3, rtol=0)
    fit(text, tmp_path / "plain", {}, "--steps", 10)
    with_cuts, plain = (read_json(tmp_path / run / "pretrain/summary.json") for run in ("4", "plain"))
    assert with_cuts["tokens"] == plain["tokens"]
    assert with_cuts["val_loss"] < plain["val_loss"] - 0.3


def test_table_decay_shrinks_the_rows_that_no_step_reads(text, tmp_path):
    for steps in (10, "null"):
        fit(
            text,
            tmp_path / str(steps),
            {"pretrain.table_decay_steps": steps, "pretrain.decay_fraction": 0},
            "--steps",
            5,
        )
    decayed, plain = (weights(tmp_path / run / "pretrain/last.ckpt")["model.tok_emb.weight"] for run in ("10", "null"))
    torch.testing.assert_close(decayed[UNK], plain[UNK] * 0.9**5)


def test_a_run_with_short_cuts_resumes_exactly(text, tmp_path, monkeypatch):
    changes = SHORT_CUTS | WIRED | {"pretrain.checkpoint_every": 2, "pretrain.log_every": 1}
    fit(text, tmp_path / "whole", changes, "--steps", 18)
    steps = iter(range(100))

    def interrupted(module):
        if next(steps) == 5:
            raise KeyboardInterrupt

    before_step(monkeypatch, interrupted)
    fit(text, tmp_path / "broken", changes, "--steps", 18, code=130)
    assert "resuming from step 4" in fit(text, tmp_path / "broken", changes, "--steps", 18).err
    whole, broken = (tmp_path / run / "pretrain" for run in ("whole", "broken"))
    torch.testing.assert_close(weights(whole / "last.ckpt"), weights(broken / "last.ckpt"), atol=0, rtol=0)
    losses = [[line["train_loss"] for line in read_lines(stage / "metrics.jsonl")] for stage in (whole, broken)]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"pretrain.short_context": 5}, "must divide"),
        ({"model.tie_embeddings": True}, "tie_embeddings=false"),
        ({"pretrain.start_from_counts": False}, "needs pretrain.start_from_counts=true"),
    ],
)
def test_a_short_cut_that_cannot_work_is_refused(text, tmp_path, changes, words):
    assert words in fit(text, tmp_path / "run", SHORT_CUTS | changes, code=2).err
