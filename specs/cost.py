"""What a spec costs, from its sizes alone."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from blockloom.common.arguments import Length, as_length, require_count
from blockloom.common.errors import InputError

from .base import DTYPE_BYTES, linear_size
from .block import BlockSpec
from .model import ModelSpec

if TYPE_CHECKING:
    from .sharding.precision import Quantize


@dataclass(frozen=True)
class Cost:
    """What a model costs. The sizes of the cache and the state are for the whole batch."""

    parameters: int
    """Weights that several layers share count once."""
    active_parameters: int
    """All parameters but the experts that a token doesn't visit."""
    weight_bytes: int
    kv_cache_bytes: int
    """The state that grows with the context."""
    state_bytes: int
    """The state of fixed size, such as Mamba's."""
    flops_per_token: int
    """A forward pass of one token at the end of the context."""


def dtype_name(dtype: object) -> str:
    """The name of a floating-point dtype, given as a string or as torch's own."""
    name = str(dtype).removeprefix("torch.")
    name = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(name, name)
    if "float" not in name or name not in DTYPE_BYTES:
        raise InputError(f"dtype must be float32, bfloat16, float16 or float64, not {dtype!r}")
    return name


def float32_surplus(block: BlockSpec, width: int, dtype: object) -> int:
    """The extra bytes of a block's parameters that stay in float32, in a model of a narrower dtype."""
    return block.float32_parameters(width) * max(0, DTYPE_BYTES["float32"] - DTYPE_BYTES[dtype_name(dtype)])


def state_bytes(block: BlockSpec, width: int, context: int, dtype: object) -> tuple[int, int]:
    """What a block keeps for one row: the bytes that grow with the context, and those of fixed size."""
    weights, growing, fixed = dtype_name(dtype), 0, 0
    for state in block.state(width, context).values():
        size = math.prod(state.shape) * DTYPE_BYTES[state.dtype_name(weights)]
        if state.token_axis is None:
            fixed += size
        else:
            growing += size
    return growing, fixed


def estimate(
    spec: ModelSpec,
    context: Length = 4096,
    batch_size: int = 1,
    dtype: object = "bfloat16",
    quantize: "Quantize" = None,
) -> Cost:
    """The cost of running `spec` on `batch_size` rows of `context` tokens."""
    context = as_length("context", context)
    require_count("batch_size", batch_size)
    weights, width, head = dtype_name(dtype), spec.hidden_size, spec.head
    blocks = [(spec.blocks[name], count) for name, count in spec.uses.items()]
    weight_sets = [(block, min(count, block.weight_sets or count)) for block, count in blocks]

    position_tables = 1 if spec.extra_positions_layer is None else 2
    tables = (spec.vocab_size + position_tables * (spec.learned_positions or 0)) * width
    norms = norms_applied = spec.norm.parameters(width) if spec.norm.final else 0
    for placed in spec.placements:
        size = spec.norm.parameters_around(placed.block, width)
        norms_applied += size
        norms += size if placed.owns_norms else 0
    projection = linear_size(width, width, bias=True) if head.projection else 0
    scores = linear_size(width, head.num_labels or spec.vocab_size)
    shared = tables + norms + projection + (0 if head.tied else scores)
    if spec.spout:
        entries = sum(count * block.spout_size(width) for block, count in blocks)
        shared += spec.spout.size * (spec.spout.depth * spec.spout.size + entries)

    kv_cache_bytes = fixed_bytes = 0
    for block, count in blocks:
        growing, fixed = state_bytes(block, width, context, weights)
        kv_cache_bytes += count * batch_size * growing
        fixed_bytes += count * batch_size * fixed

    parameters = shared + sum(count * block.parameters(width) for block, count in weight_sets)
    surplus = sum(count * float32_surplus(block, width, weights) for block, count in weight_sets)
    flops = sum(count * block.flops(width, context) for block, count in blocks)
    weight_bytes = parameters * DTYPE_BYTES[weights] + surplus
    if quantize is not None:
        from .sharding import WHOLE, plan  # it knows each block's matrices, and imports this module

        weight_bytes = sum(plan.weight_bytes(spec, WHOLE, dtype, quantize).values())
    return Cost(
        parameters=parameters,
        active_parameters=shared + sum(count * block.active_parameters(width) for block, count in weight_sets),
        weight_bytes=weight_bytes,
        kv_cache_bytes=kv_cache_bytes,
        state_bytes=fixed_bytes,
        flops_per_token=2 * (norms_applied + projection + scores) + flops,
    )
