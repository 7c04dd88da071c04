"""Which kernels decoding takes on other hardware, as far as an x86 CPU can show it."""

import json

import pytest
import torch
import torch.nn.functional as F
from helpers import Answer, Decoder, Request, chat, generate, load_bundle, python
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

H100_ORDER = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Slows down one of the two ways to multiply by an int8 matrix, and counts the calls that a second answer makes to each.
WITH_A_SLOW_KERNEL = """
import json, sys, time, torch

calls = {"bag": 0, "expanding": 0}

def counted(name, function):
    def call(*args):
        calls[name] += 1
        time.sleep(0.03 * (name == sys.argv[2] and slowed))
        return function(*args)
    return call

operators = torch.ops.quantized
operators.embedding_bag_byte_rowwise_offsets = counted("bag", operators.embedding_bag_byte_rowwise_offsets)
torch.addcmul = counted("expanding", torch.addcmul)
sys.path.insert(0, sys.argv[1])
from inference import complete, load_bundle

model, tokenizer = load_bundle(sys.argv[1], quantize="int8")
for slowed in (True, False):
    calls.update(bag=0, expanding=0)
    complete(model, tokenizer, "", cap=2)
print(json.dumps(calls))
"""


class WatchedAttention(TorchFunctionMode):
    """Notes the queries, the keys and the order of the kernels at each call of attention."""

    def __init__(self):
        super().__init__()
        self.shapes, self.orders = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            self.shapes.append((args[0].size(2), args[1].size(2)))
            self.orders.append(torch._C._get_sdp_priority_order())
        return function(*args, **kwargs or {})


def test_decoding_does_not_prefer_cudnn_and_puts_the_order_back(bundle, device):
    model, tokenizer = load_bundle(bundle)
    generate(model.to(device), tokenizer, chat("Hello"), 1, "bf16_native")
    with sdpa_kernel(H100_ORDER, set_priority=True):
        before = torch._C._get_sdp_priority_order()
        with WatchedAttention() as attention:
            generate(model, tokenizer, chat("Hello"), 1, "bf16_native")
        assert torch._C._get_sdp_priority_order() == before
    flash, efficient = int(SDPBackend.FLASH_ATTENTION), int(SDPBackend.EFFICIENT_ATTENTION)
    assert {tuple(order[:2]) for order in attention.orders} == {(flash, efficient)}


@pytest.mark.parametrize(("slow", "quick"), [("bag", "expanding"), ("expanding", "bag")])
def test_off_x86_int8_takes_the_kernel_that_is_quicker_there(bundle, slow, quick):
    like_arm = {"ATEN_CPU_CAPABILITY": "default"}
    calls = json.loads(python("-B", "-c", WITH_A_SLOW_KERNEL, bundle, slow, env=like_arm).out)
    assert calls[slow] == 0 < calls[quick]


def test_past_the_longest_sum_of_an_m1_a_prompt_is_read_in_small_pieces(bundle):
    model, _ = load_bundle(bundle)
    whole, in_pieces = (Answer(Request([*range(7, 107)], 6, -1)) for _ in range(2))
    list(Decoder(model, "fp32_math").run([whole]))
    decoder = Decoder(model, "fp32_math")
    decoder.longest_sum = 40  # an M1's is 32,766
    with WatchedAttention() as attention:
        list(decoder.run([in_pieces]))
    assert in_pieces.ids == whole.ids
    assert attention.shapes[0] == (40, 40)
    assert all(queries < 16 for queries, keys in attention.shapes if keys > 40)
