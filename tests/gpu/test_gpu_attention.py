"""The attention kernels against their references in float64."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_checks import TOLERANCE, launches, layouts, reference, some, values

from blockloom.blocks import ops
from blockloom.testing import assert_close

pytestmark = pytest.mark.usefixtures("seeded_inference")


def attention(score_cap, sink_logits, *arguments):
    return ops.attention(*arguments, softmax=ops.Softmax(score_cap, sink_logits))


def check_attention(device, dtype, starts, counts, tokens, groups, share, size, spare, window=None, **options):
    layout, stored = options.get("layout", "dense"), options.get("stored", dtype)
    sinks = options.get("sinks", 0) if window else 0
    starts, counts = (torch.tensor(numbers, device=device) for numbers in (starts, counts))
    column, rows, entries = torch.arange(tokens, device=device), len(starts), int(starts.max()) + tokens + spare
    real = column < counts[:, None]
    seen = torch.maximum(column + 1, counts.clamp(max=options.get("prefix", 0))[:, None])
    kv_end = torch.where(real, starts[:, None] + seen, 1)
    kv_start = None if window is None else (kv_end - window).clamp(min=0)
    q = values(device, dtype, rows, tokens, groups * share, size, layout=layout)
    caches = [values(device, stored, rows, groups, entries, size, layout=kind) for kind in (layout, "dense")]
    softmax = options.get("score_cap"), 3 * values(device, dtype, q.shape[2]) if options.get("sink_logits") else None
    expected, _ = reference(attention, *softmax, q, *caches, kv_end, counts, kv_start, sinks)
    entry = torch.arange(entries, device=device)
    unread = (entry >= (starts + counts)[:, None]) | (
        (entry >= sinks) & (entry < (0 if kv_start is None else kv_start[:, :1]))
    )
    for cache in caches:
        cache.masked_fill_(unread[:, None, :, None], torch.nan)
    with launches() as names:
        y = attention(*softmax, q, *caches, kv_end, counts, kv_start, sinks)
    assert y.isfinite().all()
    assert_close(y[real].cpu(), expected[real.cpu()], TOLERANCE[dtype])
    return names


@settings(max_examples=14)
@given(data=st.data(), tokens=some([1, 5, 47]), window=some([None, 1, 7, 150]), layout=layouts)
def test_attention(device, dtype, data, tokens, window, layout):
    starts = [data.draw(some([0, 3, 64, 190])) for _ in range(2)]
    counts = [tokens, data.draw(st.integers(0, tokens))]
    sizes = [data.draw(some(choices)) for choices in ([2, 1], [3, 1], [10, 16, 33], [0, 9])]
    options = {"prefix": data.draw(some([0, 4])), "stored": data.draw(some([dtype, torch.float16]))}
    options["sinks"] = data.draw(some([4, 0, 70]))
    if dtype == torch.bfloat16:
        del options["stored"]
    assert check_attention(device, dtype, starts, counts, tokens, *sizes, window, layout=layout, **options)


@pytest.mark.parametrize(("window", "sinks"), [(None, 0), (200, 0), (200, 4)])
@pytest.mark.parametrize("tokens", [1, 3])
def test_attention_split_over_keys(device, dtype, window, sinks, tokens):
    names = check_attention(device, dtype, [333, 0, 5], [tokens, 1, 0], tokens, 1, 2, 10, 100, window, sinks=sinks)
    assert names == ["attend", "merge"]


@pytest.mark.parametrize(("score_cap", "sink_logits"), [(0.7, False), (None, True), (50.0, True)])
@pytest.mark.parametrize(("tokens", "spare"), [(1, 300), (19, 0)], ids=["split", "whole"])
def test_soft_caps_and_sink_logits(device, dtype, tokens, spare, score_cap, sink_logits):
    options = {"score_cap": score_cap, "sink_logits": sink_logits, "sinks": 2}
    assert check_attention(device, dtype, [70, 0], [tokens, 1], tokens, 2, 2, 10, spare, 40, **options)


def check_latent_attention(device, dtype, starts, tokens, heads, rank, shared, own, width, spare):
    """The second row has one real token. As in a compiled step, the queries are absorbed however many they are."""
    starts, counts = torch.tensor(starts, device=device), torch.tensor([tokens, 1], device=device)
    column, entries = torch.arange(tokens, device=device), int(starts.max()) + tokens + spare
    real = column < counts[:, None]
    kv_end = torch.where(real, starts[:, None] + column + 1, 1)
    q = values(device, dtype, 2, tokens, heads, own + shared)
    latents = values(device, dtype, 2, 1, entries, rank + shared)
    up = values(device, dtype, heads, own + width, rank) * rank**-0.5
    expected, _ = reference(ops.latent_attention, q, latents, up, kv_end, counts)
    latents[(torch.arange(entries, device=device) >= (starts + counts)[:, None])[:, None]] = torch.nan
    with launches() as names, mock.patch.object(torch.compiler, "is_compiling", return_value=True):
        y = ops.latent_attention(q, latents, up, kv_end, counts)
    assert names == (["attend", "merge"] if spare else ["attend"])
    assert y.isfinite().all()
    assert_close(y[real].cpu(), expected[real.cpu()], 2 * TOLERANCE[dtype])  # two more products round their results


@pytest.mark.parametrize(("tokens", "rank", "shared", "spare"), [(1, 21, 6, 200), (9, 32, 0, 0), (9, 5, 18, 0)])
def test_latent_attention(device, dtype, tokens, rank, shared, spare):
    check_latent_attention(device, dtype, [150, 3], tokens, 3, rank, shared, 7, 9, spare)


@pytest.mark.usefixtures("cuda")
class TestFullSizes:
    @pytest.mark.parametrize("tokens", [1, 300])
    @pytest.mark.parametrize("heads", [(1, 20, 128), (8, 4, 128), (2, 2, 256), (4, 1, 64)], ids=str)
    def test_attention(self, device, dtype, tokens, heads):
        check_attention(device, dtype, [1500, 7], [tokens, tokens // 2], tokens, *heads, 20_000)

    @pytest.mark.parametrize(("tokens", "spare"), [(1, 2000), (300, 0)])
    def test_latent_attention(self, device, dtype, tokens, spare):
        check_latent_attention(device, dtype, [1500, 7], tokens, 32, 512, 64, 128, 128, spare)
