"""Tiny fixed specs, and models and blocks with every tensor randomised."""

import torch

from blockloom.blocks import build_block
from blockloom.graphs.building import build
from blockloom.graphs.layout import locate
from blockloom.specs import BLOCK_SPECS, load_spec
from blockloom.testing import randomize
from blockloom.testing.strategies import WIDTH, ModelInputs

KINDS = sorted(BLOCK_SPECS)
VOCABULARY = 29

_MIXTURE = {
    "name": "mixture",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_layers": 4,
    "blocks": {
        "ssm": {"kind": "mamba", "state_size": 5, "dt_rank": 3, "inner_norms": True},
        "attn": {"kind": "attention", "num_heads": 6, "num_kv_heads": 2, "head_dim": 10, "rope": True},
        "switch": {"kind": "switch", "intermediate_size": 17, "num_experts": 3, "expert_capacity": 2},
        "moe": {"kind": "moe", "intermediate_size": 19, "num_experts": 7},
        "dense": {"kind": "mlp", "intermediate_size": 21},
        "ext": {"kind": "ext", "intermediate_size": 23},
    },
    "schedule": {"mixer": [{"pattern": ["ssm", "attn"]}], "ffn": [{"pattern": ["switch", "moe", "dense", "ext"]}]},
    "learned_positions": 80,
    "prefix_lm": True,
    "spout": {"size": 13, "depth": 2},
}

_ATTENTION = {"kind": "attention", "num_heads": 4, "num_kv_heads": 2, "head_dim": 8, "rope": True, "qk_norm": True}
_LOCAL = _ATTENTION | {"window": 3, "sink_tokens": 1}
_WIRED = {
    "name": "wired",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_layers": 5,
    "blocks": {
        "ssm": {"kind": "mamba2", "num_heads": 4, "state_size": 5, "output_scale": 0.5},
        "attn": _ATTENTION | {"weight_sets": 1, "input_scale": 0.7},
        "local": _LOCAL | {"norm_placement": "post_branch"},
        "reader": _ATTENTION | {"kv_from": "attn", "num_heads": 8, "output_gate": True, "bias": True},
        "local_reader": _LOCAL | {"kv_from": "local"},
        "dense": {"kind": "mlp", "intermediate_size": 20, "weight_sets": 2},
    },
    "schedule": {
        "mixer": [{"pattern": [["ssm", "attn"], "local", "attn", ["local_reader", "ssm"], ["reader", "dense"]]}],
        "ffn": [{"use": "dense", "stop": -1}],
    },
    "norm": {"placement": "sandwich"},
    "head": {"logit_softcap": 4.0},
}


def wired(changes=None):
    """Blocks in parallel, shared weights, shared keys and values with and without a window, and norms by block."""
    return load_spec(_WIRED).replace(changes or {})


def mixture(changes=None):
    """Mamba, attention and every sort of feed-forward block, with learned positions, a prefix and a spout."""
    return load_spec(_MIXTURE).replace(changes or {})


def stack(block, num_layers=1, **fields):
    """A model of one block, repeated."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_layers": num_layers}
    return load_spec(sizes | {"blocks": {"only": block}, "schedule": {block.slot: [{"use": "only"}]}} | fields)


def random_model(spec, dtype=torch.float64):
    """In float64 by default, where rounding cannot change a route."""
    return randomize(build(spec, dtype=dtype))


def noise(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def tokens(rows, length, seed=0):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def mixed_batch():
    """For `mixture`: rows padded on the left, on the right and within, with prefixes of three lengths and a spout."""
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 1, 1, 0]]).bool()
    prefix = (torch.arange(8) < torch.tensor([[5], [0], [3]])).long()
    return ModelInputs(tokens(3, 8), mask, prefix, noise(3, 13, dtype=torch.float32))


def random_block(spec, dtype=torch.float64):
    return randomize(build_block(spec, WIDTH, 1e-5).to(dtype)).eval()


def new_state(spec, rows, max_length, weights="float64"):
    declared = spec.state(WIDTH, max_length).items()
    return {name: torch.zeros(rows, *s.shape, dtype=getattr(torch, s.dtype_name(weights))) for name, s in declared}


def run_block(block, x, counts=None, generated=False):
    """A block's output from empty state, for rows whose first `counts` tokens are real."""
    rows, length, _ = x.shape
    counts = torch.tensor(counts or [length] * rows)
    context = locate(torch.zeros_like(counts), counts, length, length, generated=generated)
    return block(x, new_state(block.spec, rows, length, str(x.dtype).removeprefix("torch.")), context)


def runner_of(engine):
    return engine._core.runner


def count_work(engine):
    """From now on: the tokens that prefill reads, pads included; the decode steps; and the tokens through the head."""
    work, runner = {"prefill": 0, "steps": 0, "head": 0}, runner_of(engine)
    prefill, decode, logits = runner.prefill, runner.decode, runner.logits

    def counted_prefill(slot, chunks, *arguments):
        work["prefill"] += len(chunks) * max(map(len, chunks))
        return prefill(slot, chunks, *arguments)

    def counted_decode(*arguments):
        work["steps"] += 1
        return decode(*arguments)

    def counted_logits(x):
        work["head"] += x.shape[:2].numel()
        return logits(x)

    runner.prefill, runner.decode, runner.logits = counted_prefill, counted_decode, counted_logits
    return work
