"""The sampling kernel against the reference, which sorts."""

import pytest
import torch
from kernel_checks import launches, values

from blockloom.blocks.ops import reference_ops
from blockloom.engine.sampling import GREEDY, sample

pytestmark = pytest.mark.usefixtures("seeded_inference")

FILTERS = [(1.0, 0, 1.0, 0), (0.7, 20, 0.9, 0), (4.0, 3, 1.0, 0), (0.3, 0, 0.35, 0), (1.0, 1e6, 1.0, 0.1)]


def chosen(logits, settings):
    out = torch.full((len(logits),), -9, device=logits.device)
    with launches() as names:
        sample(logits, torch.tensor(settings, device=logits.device), out)
    return out.tolist(), names


def check_sampling(device, dtype, size):
    """Rounding may move a draw that lies within 1e-5 of a border between two tokens."""
    rows = [GREEDY, *((*filters, noise) for filters, noise in zip(FILTERS, (0.93, 0.8, 0.1, 0.5, 0.99), strict=True))]
    logits = values(device, dtype, len(rows), size, layout="sliced").mul_(16).round_().div_(8)  # with ties
    logits[:, 1::5] = -torch.inf
    actual, names = chosen(logits, rows)
    assert names == ["sample"]
    with reference_ops():
        low, high = (chosen(logits.cpu(), [(*r[:4], r[4] + shift) for r in rows])[0] for shift in (-1e-5, 1e-5))
    assert all(first <= token <= last for first, token, last in zip(low, actual, high, strict=True))
    assert logits[range(len(rows)), actual].isfinite().all()


@pytest.mark.parametrize("size", [1, 37, 17_000])
def test_the_same_tokens_as_the_reference(device, dtype, size):
    check_sampling(device, dtype, size)


def test_extremes_stay_among_the_allowed_tokens(device):
    logits = torch.tensor([[-torch.inf, 3e4, 2e4, -torch.inf, -3e38]], device=device).repeat(5, 1)
    last = 1 - 2**-24
    rows = [(1e-35, 0, 1, 0, last), (1e9, 0, 1, 0, 0), (1e9, 0, 1, 0, last), (1e9, 1, 1, 0, last), (1, 9, 0, 1, last)]
    assert chosen(logits, rows)[0] == [1, 1, 2, 1, 1]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_means_nothing_gets_no_token(device, temperature):
    logits = torch.zeros(4, 3, device=device)
    logits[0, -1], logits[1, 1], logits[2], logits[3, 2] = torch.nan, torch.inf, -torch.inf, 99
    assert chosen(logits, [(temperature, 2, 0.5, 0, 0.5)] * 4)[0] == [-1, -1, -1, 2]


@pytest.mark.usefixtures("cuda")
class TestFullSizes:
    def test_sampling(self, device, dtype):
        check_sampling(device, dtype, 151_936)
