"""What llama.cpp's Qwen3.5 and its MoE need beyond Llama's tensor names and settings.

With several value heads to a key head, we keep those of one key head together. llama.cpp lists the first value head
of every key head, then the second of each, and so on. It calls that order tiled.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from blockloom.specs import ModelSpec
from blockloom.specs.families.gguf import attention_interval
from blockloom.specs.families.layers import first
from blockloom.specs.families.recurrent import delta_rows
from blockloom.specs.families.tensors import Part, TensorTable, gate_and_up
from blockloom.specs.kinds import GatedDeltaSpec

if TYPE_CHECKING:
    from gguf import GGUFWriter

# The rotary pairs that follow an image's time, height and width. In text, all three are the token's position.
_ROPE_SECTIONS = [11, 11, 10, 0]


def _tiled(by_key_head: list[range], block: GatedDeltaSpec) -> list[range]:
    """The rows of each value head in llama.cpp's order, given those of each key head's value heads."""
    heads = block.num_heads // block.key_heads
    size = len(by_key_head[0]) // heads
    return [rows[head * size : (head + 1) * size] for head in range(heads) for rows in by_key_head]


def _tiled_rows(name: str) -> Callable[[GatedDeltaSpec], list[range]]:
    return lambda block: _tiled(delta_rows(name)(block), block)


def _qkv_rows(block: GatedDeltaSpec) -> list[range]:
    return delta_rows("q", "k")(block) + _tiled_rows("v")(block)


def _conv_channels(block: GatedDeltaSpec) -> list[range]:
    first_value, size = block.conv_channels - block.channels, block.channels // block.key_heads
    values = [range(start, start + size) for start in range(first_value, block.conv_channels, size)]
    return [range(first_value), *_tiled(values, block)]


def _by_head(name: str) -> Part:
    return Part(name, layout="(key head) -> (head key)", axes=lambda block: {"key": block.key_heads})


TENSORS: TensorTable = {
    "ffn.norm": "blk.{layer}.post_attention_norm",
    "attention.q_norm": "blk.{layer}.attn_q_norm",
    "attention.k_norm": "blk.{layer}.attn_k_norm",
    "gated_delta.in_proj": (
        Part("blk.{layer}.attn_qkv", rows=_qkv_rows),
        Part("blk.{layer}.attn_gate", rows=_tiled_rows("gate")),
        Part("blk.{layer}.ssm_beta", rows=_tiled_rows("beta")),
        Part("blk.{layer}.ssm_alpha", rows=_tiled_rows("step")),
    ),
    "gated_delta.conv_weight": Part("blk.{layer}.ssm_conv1d.weight", rows=_conv_channels, transposed=True),
    "gated_delta.dt_bias": _by_head("blk.{layer}.ssm_dt.bias"),
    "gated_delta.A_log": _by_head("blk.{layer}.ssm_a"),
    "gated_delta.norm": "blk.{layer}.ssm_norm",
    "gated_delta.out_proj": Part(
        "blk.{layer}.ssm_out",
        layout="output (key head value) -> output (head key value)",
        axes=lambda block: {"key": block.key_heads, "value": block.value_size},
    ),
    "moe.shared.up": gate_and_up("blk.{layer}.ffn_gate_shexp", "blk.{layer}.ffn_up_shexp"),
    "moe.shared.down": "blk.{layer}.ffn_down_shexp",
    "moe.shared_gate": Part("blk.{layer}.ffn_gate_inp_shexp", layout="1 input -> input"),
}


def add_settings(writer: "GGUFWriter", spec: ModelSpec) -> None:
    delta = first(spec, "gated_delta")
    writer.add_rope_dimension_sections(_ROPE_SECTIONS)
    writer.add_full_attention_interval(attention_interval(spec))
    writer.add_ssm_conv_kernel(delta.conv_size)
    writer.add_ssm_inner_size(delta.channels)
    writer.add_ssm_state_size(delta.head_dim)
    writer.add_ssm_time_step_rank(delta.num_heads)
    writer.add_ssm_group_count(delta.key_heads)
    if experts := first(spec, "moe"):
        writer.add_expert_feed_forward_length(experts.intermediate_size)
        writer.add_expert_shared_feed_forward_length(experts.shared_size)
