"""Speculation changes how many steps a reply takes, and nothing else."""

from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from drafts import assert_some_rejected, forced_drafts
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import KINDS, VOCABULARY, mixture, random_model, runner_of, stack, tokens, wired

import blockloom as bl
from blockloom.blocks import BLOCKS, Block, register_block
from blockloom.engine import lookup, speculation
from blockloom.engine.lookup import PromptLookup
from blockloom.engine.speculation import StepCosts
from blockloom.specs import BLOCK_SPECS, BlockSpec, StateSpec
from blockloom.specs.kinds import AttentionSpec, MLPSpec
from blockloom.testing import assert_close
from blockloom.testing.strategies import MAX_TOKENS, batches, model_specs

HYBRID = {"num_layers": 2, "schedule.ffn": [{"pattern": ["moe", "dense"]}], "learned_positions": 200}
PROMPTS = [tokens(1, length, seed=length)[0].tolist() for length in (9, 3, 14, 6)]


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """So that the drafts do not depend on how busy the machine is."""
    monkeypatch.setattr(StepCosts, "record", lambda *arguments: None)


@pytest.fixture(scope="module")
def hybrid():
    return random_model(mixture(HYBRID), torch.float32)


def engines(model, slots, length, **options):
    return [bl.Engine(model, slots, length, "eager", speculate=way, **options) for way in (None, "lookup")]


def assert_same_replies(actual, expected, tolerance=1e-9):
    for result, plain in zip(actual, expected, strict=True):
        assert (result.token_ids, result.text) == (plain.token_ids, plain.text)
        assert (result.finish_reason, result.cached_tokens) == (plain.finish_reason, plain.cached_tokens)
        assert result.logprobs == pytest.approx(plain.logprobs, abs=tolerance)
        for top, plain_top in zip(result.top_logprobs or (), plain.top_logprobs or (), strict=True):
            assert top == pytest.approx(plain_top, abs=tolerance)


def assert_undone(model, prompts, count, length, inputs=None, **forcing):
    """Drafts that are partly wrong leave the same replies and the same cache as plain steps."""
    plain, speculating = engines(model, len(prompts), length, prefix_cache_bytes=0)
    options = (inputs or {"input_ids": prompts}) | {"max_new_tokens": count, "temperature": 2.0, "seed": 0}
    expected = plain.complete(**options)
    with forced_drafts(prompts, [result.token_ids for result in expected], **forcing):
        actual = speculating.complete(**options)
    assert_same_replies(actual, expected)
    if len(prompts) == 1:  # several may end in another order, and so in other slots
        ours, theirs = runner_of(speculating).cache, runner_of(plain).cache
        for tensor, other in zip([ours.lengths, *ours.tensors()], [theirs.lengths, *theirs.tensors()], strict=True):
            torch.testing.assert_close(tensor, other, rtol=0, atol=1e-9)
    return actual


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=2)
@given(data=st.data())
def test_rejected_tokens_leave_no_trace_in_any_design(kind, data):
    spec = data.draw(model_specs(kind))
    batch = data.draw(batches(spec))
    prompts = [ids[mask].tolist() for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)]
    length = min(MAX_TOKENS, batch.entries + 14)
    assert_some_rejected(assert_undone(random_model(spec), prompts, 14, length, batch.inputs()))


@pytest.mark.parametrize(
    ("fields", "is_replayed"),
    [
        ({"window": 16}, False),
        ({"window": 17, "sink_tokens": 5}, False),
        ({"window": 18, "sink_tokens": 2, "global_kv_heads": 1}, False),
        ({"window": 99, "sink_tokens": 2}, False),
        ({"window": 3, "sink_tokens": 2, "global_kv_heads": 1}, True),
    ],
)
@pytest.mark.parametrize("prompts", [PROMPTS[1:2], PROMPTS[:3]])
def test_a_window_gets_back_what_rejected_tokens_overwrote(fields, is_replayed, prompts):
    model = random_model(stack(AttentionSpec(num_heads=4, num_kv_heads=2, rope=True, **fields), 2))
    assert_some_rejected(assert_undone(model, prompts, 50, 50 + max(map(len, prompts))))
    assert engines(model, 1, 60)[1]._core.speculator._verifier._rollback.needs_replay == is_replayed


@pytest.mark.parametrize("window", [3, 17])
def test_rejected_tokens_leave_no_trace_in_shared_keys_and_values(window):
    model = random_model(wired({"blocks.local.window": window, "blocks.local_reader.window": window}))
    assert_some_rejected(assert_undone(model, PROMPTS[:1], 24, 40))


@pytest.fixture
def own_block():
    """It counts on its per-token state being zero at first, and its window is no ring: it shifts."""

    class OwnSpec(BlockSpec):
        slot = "mixer"
        kind: Literal["own"] = "own"
        shifts: bool

        def state(self, width, max_length):
            state = {"inputs": StateSpec((max_length, width), "float32", token_axis=0)}
            return state | ({"latest": StateSpec((20, width), "float32", 0, wraps=True)} if self.shifts else {})

    @register_block(OwnSpec)
    class Own(Block):
        def forward(self, x, state, context):
            rows = torch.arange(len(x)).unsqueeze(1)
            state["inputs"][rows, context.slots] += x * context.mask.unsqueeze(-1)
            y = state["inputs"].cumsum(1)[rows, context.kv_end - 1] / context.kv_end.unsqueeze(-1)
            if self.spec.shifts:
                joined = torch.cat([state["latest"].flip(1), x], dim=1)
                state["latest"].copy_(joined[rows, context.counts.unsqueeze(1) + torch.arange(20)].flip(1))
                y = y + joined[:, : x.shape[1]]
            return y

    yield OwnSpec
    del BLOCKS["own"], BLOCK_SPECS["own"]


@pytest.mark.parametrize("shifts", [False, True])
def test_a_users_block_needs_no_code_for_it(own_block, shifts):
    model = random_model(stack(own_block(shifts=shifts), 2))
    for prompts in (PROMPTS[:1], PROMPTS):
        assert_some_rejected(assert_undone(model, prompts, 30, 44))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": [3, 4, 5]},
        {"repetition_penalty": 1.6, "frequency_penalty": 0.3, "no_repeat_ngram_size": 3},
        {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "presence_penalty": 0.5, "seed": 1},
    ],
)
@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_requests_that_queue_give_the_same_in_float32_and_so_do_their_next_turns(hybrid, options, like_a_gpu):
    plain, speculating = engines(hybrid, 3, 200)
    runner_of(speculating).multi_step, runner_of(speculating).rounds_rows = (3, True) if like_a_gpu else (1, False)
    prompts = PROMPTS
    for _ in range(2):
        expected = plain.complete(prompts, 18, logprobs=2, **options)
        with forced_drafts(prompts, [result.token_ids for result in expected]):
            actual = speculating.complete(prompts, 18, logprobs=2, **options)
        assert_same_replies(actual, expected, 1e-4)
        assert_some_rejected(actual)
        prompts = [prompt + result.token_ids + [1] for prompt, result in zip(prompts, actual, strict=True)]
    assert any(result.cached_tokens for result in actual)


def test_a_stop_string_in_the_middle_of_a_draft_ends_the_reply_there():
    tokenizer = bl.load_tokenizer(Path(__file__).parents[1] / "golden" / "tokenizer")
    model = random_model(mixture(HYBRID | {"vocab_size": len(tokenizer)}))
    plain, speculating = engines(model, 1, 80, tokenizer=tokenizer)
    options = {"temperature": 1.0, "seed": 0, "ignore_eos": True}
    (whole,) = plain.complete(PROMPTS[:1], 30, **options)
    speculating.complete(PROMPTS[:1], 1)
    options["stop_strings"] = [tokenizer.decode(whole.token_ids[7:9])]
    expected = plain.complete(PROMPTS[:1], 30, **options)
    with forced_drafts(PROMPTS[:1], [whole.token_ids], widths=[16], wrong_every=99):
        (result,) = speculating.complete(PROMPTS[:1], 30, **options)
    assert_same_replies([result], expected)
    assert result.finish_reason == "stop"
    assert (result.drafted_tokens, result.accepted_tokens) == (15, len(result.token_ids) - 2)
    next_turn = [PROMPTS[0] + result.token_ids + [1]]
    assert_same_replies(speculating.complete(next_turn, 2), plain.complete(next_turn, 2))


def test_a_logits_processor_sees_each_token_of_the_reply_once_and_no_draft(hybrid):
    seen, expected = [], hybrid_reply(hybrid)

    def watch(ids, scores):
        seen.append(ids[0].tolist())
        return scores

    with forced_drafts(PROMPTS[:1], [expected]):
        assert_some_rejected(engines(hybrid, 1, 40)[1].complete(PROMPTS[:1], 20, logits_processor=watch))
    assert seen == [PROMPTS[0] + expected[:length] for length in range(20)]


def hybrid_reply(hybrid):
    return bl.Engine(hybrid, 1, 40, "eager").complete(PROMPTS[:1], 20)[0].token_ids


def test_samples_follow_the_models_distribution():
    """The third token's distribution is a sum over the two before it. A draft is offered for the second."""
    model, prompt, samples = random_model(stack(MLPSpec(intermediate_size=9), vocab_size=4)), [0], 1500
    step = (model(torch.arange(4).unsqueeze(1)).logits[:, 0] / 2).softmax(-1).detach()  # it has no memory
    exact = torch.einsum("a,ab,bc->bc", step[0], step, step).flatten() * samples
    engine = bl.Engine(model, 32, 8, "eager", speculate="lookup")
    with forced_drafts([prompt], [[0, int(exact.view(4, 4).sum(1).argmax())]], widths=[2], wrong_every=10**9):
        results = engine.complete([prompt] * samples, 3, temperature=2.0, seed=0, logprobs=None)
    assert_some_rejected(results)
    counts = torch.tensor([4 * result.token_ids[1] + result.token_ids[2] for result in results]).bincount(minlength=16)
    assert ((counts - exact) ** 2 / exact).sum() < 37.7  # chi-squared with 15 degrees of freedom, at 0.1%


def follow_text(text):
    """A logits processor that makes the model write `text`, prompt included."""
    return lambda ids, scores: scores.index_fill(1, torch.tensor(text[ids.shape[1]]), 1e4)


def test_drafts_grow_where_the_reply_quotes_and_stop_where_it_does_not(hybrid):
    engine, prompt = engines(hybrid, 1, 200)[1], tokens(1, 80)[0].tolist()
    (quoting,) = engine.complete([prompt], 80, logits_processor=follow_text(prompt * 2))
    (free,) = engine.complete([prompt], 80, logits_processor=follow_text(prompt + tokens(1, 80, seed=1)[0].tolist()))
    assert quoting.token_ids == prompt
    assert quoting.accepted_tokens > 60
    assert free.drafted_tokens < 10


def test_a_stream_gets_no_further_ahead_than_without_speculation(hybrid):
    engine, prompt = engines(hybrid, 2, 200)[1], tokens(1, 80)[0].tolist()
    stream = engine.stream([prompt], 80, logits_processor=follow_text(prompt * 2))
    first, (generation,) = next(stream), engine._core.sequences
    engine.generate(PROMPTS[:1], 60)
    assert (len(generation.new_tokens), generation.accepted_tokens > 0) == (32, True)
    assert torch.cat([first, *stream]).tolist() == prompt


def test_reading_in_decode_steps_shares_them_with_a_reply(hybrid):
    engine, ids, expected = engines(hybrid, 2, 40)[1], tokens(1, 6), hybrid_reply(hybrid)
    with forced_drafts(PROMPTS[:1], [expected]):
        stream = engine.stream(PROMPTS[:1], 20)
        first = next(stream)
        assert_close(engine.logits(ids, decode_last=4), hybrid(ids).logits)
        assert torch.cat([first, *stream]).tolist() == expected


def test_a_hook_never_sees_a_draft():
    model, widths = random_model(mixture(HYBRID)), []
    model.layers[0].register_forward_hook(lambda module, inputs, output: widths.append(output.shape[1]))
    engines(model, 1, 40)[1].generate([[1] * 20], 9, logits_processor=follow_text([1] * 40))
    assert widths == [20] + [1] * 8


def test_other_ways_and_tensorrt_are_refused(hybrid):
    with pytest.raises(bl.InputError, match='speculate must be "lookup" or None, not True'):
        bl.Engine(hybrid, speculate=True)
    with pytest.raises(bl.InputError, match="does not run on TensorRT"):
        bl.Engine(hybrid, backend="tensorrt", speculate="lookup")


@given(st.lists(st.sampled_from([0, 1, 2, 0xD800]), min_size=2, max_size=15), st.integers(1, 14))
def test_a_draft_follows_a_longest_match(text, prompt_length):
    drafts = PromptLookup(np.array(text[:prompt_length]))
    drafts.follow(text[prompt_length:])
    ends = range(1, len(text))
    lengths = {end: max(n for n in range(end + 1) if text[end - n : end] == text[len(text) - n :]) for end in ends}
    longest = max(lengths.values())
    if longest:
        assert drafts.draft(20) in [(text[end:] * 20)[:20] for end in ends if lengths[end] == longest]
    else:
        assert drafts.chances(9) == []


def test_an_id_beyond_the_last_character_drafts_a_valid_one():
    drafts = PromptLookup(np.array([1, 2**21, 1]))
    assert 0 <= drafts.draft(1)[0] < 2**21


def test_guesses_that_fail_shorten_later_drafts():
    run = list(range(lookup._LONGEST_SEARCH))
    drafts = PromptLookup(np.array([*run, VOCABULARY, *run]))
    at_first = len(drafts.chances(15))
    drafts.follow([token for other in range(100, 120) for token in (other, *run)])
    assert at_first == 15 > 4 > len(drafts.chances(15))


def test_a_width_that_proves_slow_is_left_alone_and_later_tried_again(hybrid, monkeypatch):
    monkeypatch.undo()
    speculator, chances = engines(hybrid, 1, 40)[1]._core.speculator, [[0.6]]
    for seconds in (60, 9, 1, 1, 1):  # the first two compile and capture
        speculator.costs.record(1, 1, seconds)
    for seconds in (60, 9, 2, 2, 2):
        assert speculator._best_width(1, chances) == 2
        speculator.costs.record(1, 2, seconds)
    for _ in range(speculation._FORGET_AFTER + 1):
        assert speculator._best_width(1, chances) == 1
        speculator.costs.record(1, 1, 1)
    assert speculator._best_width(1, chances) == 2
