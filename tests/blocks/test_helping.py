"""Threads that take over each other's work do every item once, and give the same bits."""

import ctypes
from itertools import permutations

import pytest
import torch
from launching import launching

from blockloom.blocks import ops
from blockloom.blocks.cpu import runtime, target
from blockloom.blocks.cpu.matmul_op import matmul
from blockloom.compile.recording import Recording

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")


def experts(tokens, quantised):
    """Expert 1 gets no token, and expert 2 gets most of them."""
    x, choices = torch.randn(tokens, 64), torch.tensor([0, 2, 2, 2, 3])[torch.randint(5, (tokens,))]
    weight = torch.randn(4, 900, 64).mul(30).to(torch.int8 if quantised else torch.bfloat16)
    scale = torch.rand(4, 900) if quantised else None
    return lambda: matmul(x, weight, choices, False, scale)


def scan():
    u, dt, gate = torch.randn(3, 2, 5, 900)
    arguments = u, dt, *torch.randn(2, 2, 5, 4), gate, torch.randn(4, 900), *torch.randn(2, 900)
    return lambda: ops.selective_scan(*arguments, torch.zeros(2, 4, 900), torch.tensor([5, 3]))


def attention():
    q, (keys, values) = torch.randn(1, 400, 12, 32), torch.randn(2, 1, 3, 400, 32)
    return lambda: ops.attention(q, keys, values, torch.arange(1, 401)[None], torch.tensor([400]), None, 0)


@pytest.mark.parametrize(
    "prepare",
    [lambda: experts(600, True), lambda: experts(600, False), scan, attention],
    ids=["integers", "panels", "scan", "attention"],
)
def test_parts_may_run_one_after_another_in_any_order(prepare, monkeypatch):
    """The first to run then does all of the next part's items."""
    torch.manual_seed(0)
    run = prepare()
    with launching(3):
        expected = run()

    def in_order(first, end, grain, address, block):
        entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(address)
        for part in (part for part in order if part < end):
            entry(part, part + 1, block)

    monkeypatch.setattr(runtime, "parallel_for", lambda: in_order)
    for order in permutations(range(3)):
        with launching(3):
            result = run()
        assert torch.equal(result, expected), order
        result.fill_(torch.nan)  # the next result may get its memory


def test_a_launch_can_be_replayed():
    run = experts(40, quantised=True)
    with launching(3):
        expected, recording = run(), Recording(run)
        for _ in range(20):
            recording.result.fill_(torch.nan)
            recording()
            assert torch.equal(recording.result, expected)
