"""Which Triton kernels each op chooses, in each way that it can be called. None of them runs."""

import pytest
import torch

from blockloom.blocks import ops
from blockloom.blocks.gpu import runtime
from blockloom.blocks.ops.dispatch import gpu_ops
from blockloom.blocks.weight_formats import INT4, INT8

TOKENS = 20
COUNTS, KV_END = torch.tensor([TOKENS]), torch.arange(1, TOKENS + 1).unsqueeze(0)
CHOICES = torch.arange(2 * TOKENS).view(1, TOKENS, 2) % 3

# Whether gradients are enabled, the input needs one, the weights need theirs, and autocast is on.
MODES = {
    "inference": (False, False, True, False),
    "inference under autocast": (False, False, True, True),
    "frozen, before any trained layer": (True, False, False, True),
    "frozen, after a trained layer": (True, True, False, False),
    "training": (True, True, True, False),
    "training under autocast": (True, True, True, True),
}


def quantised(format):
    def call(x, weight):
        values = weight(40, 32).detach()
        scale = format.scales(values, lambda own: own)
        return ops.project(x(32), format.quantize(values, scale), scale)

    return call


def dense(x, weight):
    return ops.project(x(32), weight(40, 32))


def experts(x, weight):
    return ops.project(x(1, 32), weight(3, 40, 32), choices=CHOICES)


def scan(x, weight):
    return ops.selective_scan(
        x(8), x(8), x(4), x(4), x(8), weight(4, 8), weight(8), weight(8), torch.zeros(1, 4, 8), COUNTS
    )


def convolution(x, weight):
    return ops.causal_conv(x(8), weight(4, 8), weight(8), torch.zeros(1, 3, 8), COUNTS)


def linear_attention(x, weight):
    return ops.linear_attention(x(2, 4), x(2, 4), x(2, 3), -x(2, 4), x(2), torch.zeros(1, 2, 4, 3), COUNTS, delta=True)


def attention(x, weight):
    cache = x(1, 8).transpose(1, 2)
    return ops.attention(x(2, 8), cache, cache, KV_END, COUNTS, softmax=ops.Softmax(30.0, weight(2)))


def latent_attention(x, weight):
    return ops.latent_attention(x(2, 10)[:, :1], x(1, 12).transpose(1, 2), weight(2, 16, 10), KV_END[:, :1], COUNTS)


GROUPED, CHUNKS = "group multiply", "within_chunks across_chunks"
GRADIENTS = f"{GROUPED} {GROUPED} group weight_gradient"
# The kernels of the forward and the backward pass, in the order of MODES. With none, plain PyTorch runs.
TABLE = {
    "dense": (dense, "", "", "", "", "", ""),
    "int8": (quantised(INT8), "multiply", "multiply", "multiply", "", "", ""),
    "int4": (quantised(INT4), "multiply", "multiply", "multiply", "", "", ""),
    "experts": (experts, GROUPED, GROUPED, GROUPED, f"{GROUPED} {GROUPED}", GRADIENTS, GRADIENTS),
    "scan": (scan, "scan", "scan", "scan", "scan backward", "scan backward", "scan backward"),
    "convolution": (convolution, "convolve", "convolve", "convolve", "", "", ""),
    "linear attention": (linear_attention, "step", CHUNKS, CHUNKS, "", "", ""),
    "attention": (attention, "attend", "attend", "attend", "", "", ""),
    "latent attention": (latent_attention, "attend", "attend", "attend", "", "", ""),
}


def kernels_of(call, mode):
    (grad_enabled, input_grad, weight_grad, autocast), names = MODES[mode], []

    def x(*shape):
        return torch.ones(1, TOKENS, *shape, dtype=torch.bfloat16 if autocast else None, requires_grad=input_grad)

    def weight(*shape):
        return torch.ones(shape, requires_grad=weight_grad)

    with pytest.MonkeyPatch.context() as patch, gpu_ops(), torch.set_grad_enabled(grad_enabled):
        patch.setattr(runtime, "launch", lambda name, *_, **__: names.append(name.partition(":")[2]))
        with torch.autocast("cpu", enabled=autocast):
            y = call(x, weight)
        assert y.requires_grad == input_grad
        if input_grad:
            y.sum().backward()
    return " ".join(names)


@pytest.mark.parametrize("op", TABLE)
def test_each_op_chooses_as_the_table_says(op):
    call, *expected = TABLE[op]
    assert {mode: kernels_of(call, mode) for mode in MODES} == dict(zip(MODES, expected, strict=True))
