"""The sampling kernel and its reference, against transformers' filters."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from blockloom.blocks.ops import reference_ops
from blockloom.engine.sampling import sample

both = pytest.mark.parametrize("mode", [contextlib.nullcontext, reference_ops])


def draw(logits, noise, temperature, top_k=0, top_p=1.0, min_p=0.0):
    out, settings = (
        torch.full((len(logits),), -9),
        torch.tensor([temperature, top_k, top_p, min_p], dtype=torch.float32),
    )
    sample(logits, torch.cat([settings.expand(len(noise), -1), noise.unsqueeze(1)], dim=1), out)
    return out


@both
@given(
    size=st.sampled_from([1, 7, 16, 33, 500]),
    temperature=st.sampled_from([0.3, 1.0, 4.0]),
    top_k=st.sampled_from([0, 1, 3, 20, 1000]),
    top_p=st.sampled_from([1.0, 0.9, 0.35, 0.01]),
    min_p=st.sampled_from([0.0, 0.1]),
    seed=st.integers(0, 99),
)
def test_tokens_come_with_the_filtered_probabilities(mode, size, temperature, top_k, top_p, min_p, seed):
    logits, draws = 2 * torch.randn(1, size, generator=torch.Generator().manual_seed(seed)), 1000
    scores = TemperatureLogitsWarper(temperature)(None, logits.double())
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or size)(None, scores))
    scores = MinPLogitsWarper(min_p)(None, scores)
    with mode():
        chosen = draw(logits.repeat(draws, 1), (torch.arange(draws) + 0.5) / draws, temperature, top_k, top_p, min_p)
    counts, expected = chosen.bincount(minlength=size), scores.softmax(-1)[0] * draws
    assert not counts[expected == 0].any()
    assert (counts - expected).abs().max() <= 1  # evenly spaced noise misses a count by less than one


@both
@given(size=st.integers(1, 100), seed=st.integers(0, 99))
def test_greedy_takes_the_first_of_the_best(mode, size, seed):
    logits = torch.randint(-9, -3, (4, size), generator=torch.Generator().manual_seed(seed)).float()
    with mode():
        assert torch.equal(draw(logits, torch.zeros(4), 0), logits.argmax(-1))


@both
def test_extremes_stay_among_the_allowed_tokens(mode):
    logits = torch.tensor([[-torch.inf, 3e4, 2e4, -torch.inf]]).repeat(2, 1)
    noise = torch.tensor([0, 1 - 2**-24])
    with mode():
        assert draw(logits, noise, 1e-35).tolist() == [1, 1]
        assert draw(logits, noise, 1e9).tolist() == [1, 2]
        assert draw(logits, noise, 1e9, top_k=1).tolist() == [1, 1]
        assert draw(logits, noise, 1e9, top_k=3, top_p=0.9).tolist() == [1, 2]


@both
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("size", [3, 40])
def test_a_row_that_means_nothing_gets_no_token(mode, temperature, size):
    logits = torch.zeros(4, size)
    logits[0, -1], logits[1, 1], logits[2], logits[3, 2] = torch.nan, torch.inf, -torch.inf, 99
    with mode():
        assert draw(logits, torch.full((4,), 0.5), temperature).tolist() == [-1, -1, -1, 2]
