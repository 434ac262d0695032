"""Reading a trained attention block head by head, and reordering its heads.

Shapes: H query heads of size d, W hidden size. A projection is held as rows [..., W + 1], whose last column is
the bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from einops import rearrange, repeat
from torch import Tensor, nn

from blockloom.blocks import Attention, Linear, Record
from blockloom.blocks.memory import empty_weight
from blockloom.common.errors import InputError

from ..fitting import least_squares, run_block

_MAX_WEIGHTS_LENGTH = 1024  # attention weights take memory by the square of the length


@dataclass
class Heads:
    """The projections of each query head, [H, d, W + 1]. Heads that share a key and a value each have a copy here."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor | None


def split_heads(block: Attention) -> Heads:
    weight = block.qkv.values()
    bias = weight.new_zeros(len(weight)) if block.qkv.bias is None else block.qkv.bias
    rows = rearrange(torch.column_stack([weight, bias]), "(h d) w -> h d w", d=block.head_size)
    queries, keys, values = rows.split([len(rows) - 2 * block.kv_heads, block.kv_heads, block.kv_heads])
    gates = None
    if block.spec.output_gate:
        queries, gates = rearrange(queries, "(h part) d w -> part h d w", part=2)
    keys, values = (repeat(shared, "g d w -> (g r) d w", r=block.heads // block.kv_heads) for shared in (keys, values))
    return Heads(queries, keys, values, gates)


@torch.no_grad()
def reorder_kv_heads(block: Attention, order: Sequence[int]) -> None:
    """Make the old key and value head `order[i]` the new head i. Each takes its query heads along.

    The block computes what it did before, unless it has `global_kv_heads`, which are always the first heads, or takes a
    spout, whose projection is not the block's. It gets new tensors, since another model may share the old ones.
    """
    if block.spec.kv_from is not None or block.lends_kv_as is not None:
        raise InputError("the heads of a block that shares its keys and values with other layers cannot be reordered")
    if sorted(order) != list(range(block.kv_heads)):
        heads = f"each of the key and value heads 0 to {block.kv_heads - 1}"
        raise InputError(f"order must name {heads} once, but it is {list(order)}")
    qkv, out, kv_rows = block.qkv, block.out, block.kv_heads * block.head_size

    def reordered(index: Tensor) -> Tensor:
        return index.view(block.kv_heads, -1)[list(order)].flatten()

    rows = torch.arange(len(qkv.weight), device=qkv.weight.device)
    queries_keys_values = rows.split([len(rows) - 2 * kv_rows, kv_rows, kv_rows])  # gates lie among the queries
    rows = torch.cat([reordered(part) for part in queries_keys_values])
    qkv.weight = _selected(qkv.weight, 0, rows)
    if qkv.bias is not None:
        qkv.bias = _selected(qkv.bias, 0, rows)
    if qkv.scale is not None:
        qkv.scale = qkv.scale[rows]

    if out.format is not None and not out.format.layout.fits(out.shape[1] // block.kv_heads):
        dtype = out.quantized_from
        out.dequantize()  # a group of its weights spans two heads
        out.to(dtype)
    out.weight = _selected(out.weight, 1, reordered(torch.arange(out.weight.shape[1], device=rows.device)))
    if out.scale is not None and out.scale.ndim == 2:  # by group, and not one for each row
        out.scale = out.scale[:, reordered(torch.arange(out.scale.shape[1], device=rows.device))]

    by_head = ["sink_logits"] if block.spec.sink_logits else []
    if block.spec.qk_norm_across_heads:
        by_head += ["q_norm.weight", "k_norm.weight"]
    for name in by_head:
        (path, _, attribute), old = name.rpartition("."), block.get_parameter(name)
        index = reordered(torch.arange(len(old), device=old.device))
        setattr(block.get_submodule(path), attribute, _selected(old, 0, index))


def _selected(parameter: Tensor, axis: int, index: Tensor) -> nn.Parameter:
    """A new parameter, in the kind of memory that a model's weights are given."""
    values = empty_weight(parameter.shape, parameter.dtype, parameter.device)
    return nn.Parameter(values.copy_(parameter.index_select(axis, index)), parameter.requires_grad)


def assign_rows(linear: Linear, rows: Tensor, inputs: Tensor) -> None:
    """Set a linear layer from `rows` [outputs, W + 1].

    A layer without a bias reads it from the direction along which `inputs` are most nearly constant.
    """
    weight, bias = rows[:, :-1], rows[:, -1]
    if linear.bias is not None:
        linear.bias.copy_(bias)
    elif bias.any():
        weight = weight + bias.unsqueeze(1) * least_squares(inputs, torch.ones_like(inputs[..., :1]))
    linear.weight.copy_(weight)


def mean_attention_weights(block: Attention, inputs: Tensor) -> Tensor:
    """The attention weights, averaged over the rows of `inputs`: [H, query position, key position]."""
    total = inputs.new_zeros(())
    for row in inputs[:, :_MAX_WEIGHTS_LENGTH].split(1):
        weights: list[Tensor] = []
        run_block(block, row, Record(attentions=weights))
        total = total + weights[0][0]
    return total / len(inputs)
