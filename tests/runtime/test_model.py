import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import GPT, ModelConfig, greedy_ids

from niels_gpt.config.files import read_config
from niels_gpt.evaluation.log_probs import token_losses
from niels_gpt.runtime.kv_cache import KVCache
from niels_gpt.training.amp import PrecisionConfig
from niels_gpt.training.losses import summed_loss
from niels_gpt.training.muon import MuonAdamW
from niels_gpt.training.speedups.cpu_kernels import BandedAttention, ByteDropout, use_cpu_kernels

SHAPE = {"vocab_size": 97, "n_layers": 2, "d_model": 32, "n_heads": 4, "d_ff": 48, "max_seq_len": 64}
GEMMA = {"family": "gemma3_text", "sliding_window": 4, "sliding_layers": [0], "sliding_theta": 50.0, "qk_norm": True}
VARIANTS = [
    {},
    {"n_kv_heads": 2, "qk_norm": True},
    {"n_kv_heads": 1, "head_dim": 16, "tie_embeddings": False},
    {"n_kv_heads": 1, "tie_embeddings": False, **GEMMA},
]


@pytest.fixture(params=VARIANTS, ids=str)
def model(request):
    torch.manual_seed(0)
    model = GPT(ModelConfig.from_dict(SHAPE | request.param, "test")).eval()
    for block in model.blocks:
        torch.nn.init.normal_(block.attn.proj.weight)  # so that the context decides, not the last token
    return model


def test_cached_logits_equal_uncached_ones(model, device):
    model, ids = model.to(device), torch.randint(97, (3, 20), device=device)
    cache = KVCache(model.config, 20, device, torch.float32, batch_size=3)
    storage = cache.entries.data_ptr()
    with torch.no_grad():
        expected = model(ids)
        torch.testing.assert_close(model(ids[:, :5], cache), expected[:, :5], atol=1e-4, rtol=0)
        torch.testing.assert_close(model(ids[:, 5:12], cache), expected[:, 5:12], atol=1e-4, rtol=0)
        for at in range(12, 20):
            torch.testing.assert_close(model(ids[:, at, None], cache)[:, 0], expected[:, at], atol=1e-4, rtol=0)
        assert cache.entries.data_ptr() == storage
        with pytest.raises(ValueError, match="holds 20 tokens"):
            model(ids[:, :1], cache)


@pytest.mark.parametrize("profile", ["fp32_math", "fp32_native"])
def test_cached_greedy_decoding_equals_uncached(model, device, profile):
    model, ids = model.to(device), [5, 17, 3]
    for _ in range(40):
        ids.append(int(model(torch.tensor([ids], device=device))[0, -1].argmax()))
    assert len(set(ids)) > 5
    assert greedy_ids(model, ids[:3], 40, stop_id=-1, profile=profile) == ids[3:]


def test_packed_sequences_do_not_see_each_other(model, device):
    model, ids = model.to(device), torch.randint(97, (1, 12), device=device)
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1, 2, 3, 4, 5]], device=device)
    alone = torch.cat([model.hidden_states(part) for part in ids.split([5, 1, 6], dim=1)], dim=1)
    torch.testing.assert_close(model.hidden_states(ids, positions), alone, atol=1e-4, rtol=0)


def test_activation_checkpointing_saves_less_and_changes_no_gradient(model):
    ids, results = torch.randint(97, (2, 16)), []
    for model.activation_checkpointing in (False, True):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            loss = model.train()(ids).square().mean()
        results.append((len(saved), torch.autograd.grad(loss, list(model.parameters()))))
    assert results[1][0] < results[0][0] / 2
    torch.testing.assert_close(results[0][1], results[1][1])


def test_the_laptop_preset_has_its_stated_size():
    preset = read_config("laptop")
    with torch.device("meta"):
        model = GPT(ModelConfig.from_dict(preset["model"] | preset["tokenizer"], "laptop"))
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6, 1) == 21.5


def test_the_chunked_loss_equals_torchs(device):
    torch.manual_seed(0)
    hidden, head = (torch.randn(size, 8, device=device, requires_grad=True) for size in (5000, 50))
    targets = torch.randint(50, (5000,), device=device).masked_fill(torch.rand(5000, device=device) < 0.3, -100)
    expected = F.cross_entropy(hidden @ head.T, targets, reduction="none")
    model = SimpleNamespace(lm_head=SimpleNamespace(weight=head), finish_logits=lambda logits: logits)
    torch.testing.assert_close(token_losses(model, hidden, targets), expected)
    gradients = [
        torch.autograd.grad(loss / 5000, (hidden, head))
        for loss in (summed_loss(hidden, head, targets), expected.sum())
    ]
    torch.testing.assert_close(*gradients)


def test_the_loss_in_bf16_has_the_gradients_of_fp32():
    torch.manual_seed(0)
    hidden, head = torch.randn(700, 16, requires_grad=True), (torch.randn(4000, 16) / 2).requires_grad_()
    targets = (hidden @ head.T).argmax(-1).where(torch.rand(700) < 0.5, torch.randint(4000, (700,)))
    expected = F.cross_entropy(hidden @ head.T, targets, reduction="sum")
    with torch.autocast("cpu", torch.bfloat16):
        found = summed_loss(hidden, head, targets)
    assert found.item() == pytest.approx(expected.item(), rel=1e-3)
    for ours, exact in zip(*(torch.autograd.grad(loss, (hidden, head)) for loss in (found, expected)), strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(("tokens", "kv_heads"), [(1, 4), (128, 4), (129, 2), (300, 1)])
def test_attention_in_bands_equals_torchs(tokens, kv_heads):
    torch.manual_seed(0)
    qkv = [torch.randn(2, heads, tokens, 8, requires_grad=True) for heads in (4, kv_heads, kv_heads)]
    banded = BandedAttention(ModelConfig.from_dict(SHAPE, "test"), layer=0)
    results = banded.attend(*qkv, None), F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), qkv) for result in results))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.04)])
@pytest.mark.parametrize("qk_norm", [False, True])
def test_the_cpu_kernels_give_the_plain_models_gradients(precision, tolerance, qk_norm):
    torch.manual_seed(0)
    shape = {"n_layers": 2, "d_model": 32, "n_heads": 4, "n_kv_heads": 2, "d_ff": 64, "max_seq_len": 150}
    plain = GPT(ModelConfig.from_dict(shape | {"vocab_size": 300, "qk_norm": qk_norm}, "test"))
    for weight in plain.parameters():
        if weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
    quick, ids = copy.deepcopy(plain), torch.randint(300, (2, 150))
    swapped = use_cpu_kernels(quick, PrecisionConfig(torch.device("cpu"), precision), 150, compiled=False)
    quick.residual_dtype = torch.bfloat16 if precision == "bf16" else None
    for model in (plain, quick):
        with torch.autocast("cpu", torch.bfloat16, enabled=model is quick and precision == "bf16"):
            F.cross_entropy(model(ids).float().flatten(0, 1), ids.flatten()).backward()
    for exact, ours in zip(plain.parameters(), quick.parameters(), strict=True):
        assert (ours.grad - exact.grad).norm() < tolerance * exact.grad.norm()
    assert quick(ids).isfinite().all()  # without autocast too
    assert len(swapped) >= 7


def test_the_cpus_dropout_drops_its_share_everywhere_and_keeps_the_mean():
    torch.manual_seed(0)
    layer, ones = ByteDropout(0.1), torch.ones(20_001, 8)
    dropped = layer(ones)
    torch.testing.assert_close((dropped == 0).float().mean(0), torch.full((8,), 0.1), atol=0.01, rtol=0)
    assert dropped.mean().item() == pytest.approx(1, abs=0.003)
    assert layer.eval()(ones).equal(ones)


def test_the_optimizer_agrees_with_torchs_muon_and_adamw():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(16, 48), (48, 16), (48, 16), (7,)]]
    ours, theirs = ([weight.requires_grad_() for weight in copy.deepcopy(start)] for _ in range(2))
    groups = [{"params": ours[:3], "muon": True, "lr": 0.02, "weight_decay": 0.1}, {"params": ours[3:], "lr": 0.01}]
    optimizers = [
        MuonAdamW(groups, torch.float32, fused=True),
        torch.optim.Muon(theirs[:3], lr=0.02, weight_decay=0.1),
        torch.optim.AdamW(theirs[3:], lr=0.01, betas=(0.9, 0.95), weight_decay=0),
    ]
    for _ in range(3):
        for mine, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = other.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, mine, other in zip(start, ours, theirs, strict=True):
        assert (mine - other).norm() < 0.03 * (other - first).norm()  # torch's Muon rounds to BF16
