"""What llama.cpp's architectures call each tensor, and the settings that they read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from blockloom.blocks.rope import rope_frequencies
from blockloom.specs.families.gguf import GGUF_FAMILIES
from blockloom.specs.families.layers import first
from blockloom.specs.families.tensors import Part, TensorTable, gate_and_up, qkv
from blockloom.specs.kinds import RopeSpec

from ...model import Model
from .. import context
from ..mappings import WeightMapping, table_mappings
from ..stored import TensorToWrite
from . import qwen3_5

if TYPE_CHECKING:
    from gguf import GGUFWriter

_Q, _K, _V = qkv("blk.{layer}.attn_q", "blk.{layer}.attn_k", "blk.{layer}.attn_v")
_TENSORS: TensorTable = {
    "embedding": "token_embd",
    "head.norm": "output_norm",
    "head.out": "output",
    "mixer.norm": "blk.{layer}.attn_norm",
    "ffn.norm": "blk.{layer}.ffn_norm",
    "attention.qkv": (_Q, _K, _V),
    "attention.out": "blk.{layer}.attn_output",
    "mamba.in_proj": "blk.{layer}.ssm_in",
    "mamba.conv_weight": Part("blk.{layer}.ssm_conv1d.weight", layout="tap channel -> channel tap"),
    "mamba.conv_bias": "blk.{layer}.ssm_conv1d.bias",
    "mamba.x_proj": "blk.{layer}.ssm_x",
    "mamba.dt_norm": "blk.{layer}.ssm_dt_norm",
    "mamba.b_norm": "blk.{layer}.ssm_b_norm",
    "mamba.c_norm": "blk.{layer}.ssm_c_norm",
    "mamba.dt_proj": "blk.{layer}.ssm_dt",
    "mamba.dt_bias": "blk.{layer}.ssm_dt.bias",
    "mamba.A_log": Part("blk.{layer}.ssm_a", layout="state channel -> channel state"),
    "mamba.D": "blk.{layer}.ssm_d",
    "mamba.out_proj": "blk.{layer}.ssm_out",
    "mlp.up": gate_and_up("blk.{layer}.ffn_gate", "blk.{layer}.ffn_up"),
    "mlp.down": "blk.{layer}.ffn_down",
    "moe.router": "blk.{layer}.ffn_gate_inp",
    "moe.up": gate_and_up("blk.{layer}.ffn_gate_exps", "blk.{layer}.ffn_up_exps"),
    "moe.down": "blk.{layer}.ffn_down_exps",
}
# We rotate element i of a head with element i + d/2; llama.cpp rotates neighbours.
_PAIRED = "(head half pair) ... -> (head pair half) ..."
_ROTARY: TensorTable = {
    "attention.qkv": (
        replace(_Q, layout=_PAIRED, axes=lambda block: {"head": block.num_heads, "half": 2}),
        replace(_K, layout=_PAIRED, axes=lambda block: {"head": block.kv_heads, "half": 2}),
        _V,
    )
}
_QWEN3_5 = ("qwen35", "qwen35moe")
_OWN_TENSORS = {"llama": _ROTARY} | dict.fromkeys(_QWEN3_5, qwen3_5.TENSORS)


def add_settings(writer: "GGUFWriter", model: Model) -> None:
    spec = model.spec
    config = GGUF_FAMILIES[writer.arch].to_config(spec) | context.declared(model)
    writer.add_name(spec.name)
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(spec.num_layers)
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(config.get("intermediate_size") or config["moe_intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(spec.norm.eps)
    if first(spec, "moe"):
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if writer.arch in _QWEN3_5:
        qwen3_5.add_settings(writer, spec)
    if writer.arch != "jamba":
        rope = first(spec, "attention").rope
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
        writer.add_rope_dimension_count(rope.rotated(config["head_dim"]))
        writer.add_rope_freq_base(rope.theta)
        return
    writer.add_head_count_kv([getattr(layer.mixer, "kv_heads", 0) for layer in spec.layers])  # 0 marks Mamba
    writer.add_ssm_conv_kernel(config["mamba_d_conv"])
    writer.add_ssm_inner_size(2 * spec.hidden_size)
    writer.add_ssm_state_size(config["mamba_d_state"])
    writer.add_ssm_time_step_rank(config["mamba_dt_rank"])


def tensors(model: Model, arch: str) -> Iterator[tuple[TensorToWrite, WeightMapping | None]]:
    """Every tensor that llama.cpp wants, not yet encoded, with its place in the model if it has one."""
    spec = model.spec
    for mapping in table_mappings(model, {**_TENSORS, **_OWN_TENSORS.get(arch, {})}):
        tensor = mapping.to_write(torch.float32)
        if mapping.attribute == "A_log":
            tensor = replace(tensor, pieces=(-piece.float().exp() for piece in tensor.pieces))
        elif getattr(mapping.module, "zero_centered", False):  # llama.cpp's norms multiply by the weight itself
            tensor = replace(tensor, pieces=(1 + piece.float() for piece in tensor.pieces))
        yield tensor, mapping
    for placed in spec.placements:
        if placed.block.kind == "mamba" and not getattr(placed.block, "conv_bias", True):  # llama.cpp needs one
            yield _whole(f"blk.{placed.layer}.ssm_conv1d.bias", torch.zeros(2 * spec.hidden_size)), None
    if arch == "llama" and (attention := first(spec, "attention")).rope.scaling:  # each frequency's divisor
        size, plain = attention.head_size(spec.hidden_size), RopeSpec(theta=attention.rope.theta)
        divisors = rope_frequencies(plain, size) / rope_frequencies(attention.rope, size)
        yield _whole("rope_freqs.weight", divisors), None


def _whole(name: str, values: torch.Tensor) -> TensorToWrite:
    return TensorToWrite(name, tuple(values.shape), torch.float32, [values])
