"""The settings and tensor names that families descended from Llama share."""

from typing import Any

from .family import Setting
from .tensors import TensorTable, qkv

LAYER = "model.layers.{layer}"

# The first of their names for each of ours is the one that we write.
_ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "relu": ("relu",),
    "relu2": ("relu2",),
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"),
    "tanh": ("tanh",),
}


def _read_activation(name: Any) -> str:
    for ours, theirs in _ACTIVATIONS.items():
        if name in theirs:
            return ours
    known = ", ".join(name for theirs in _ACTIVATIONS.values() for name in theirs)
    raise ValueError(f"{name!r} is not implemented; the activations are: {known}")


def activation(paths: str) -> Setting:
    return Setting("hidden_act", "silu", paths, _read_activation, lambda ours: _ACTIVATIONS[ours][0])


DECODER_SETTINGS = (
    Setting("hidden_size", 4096, "hidden_size"),
    Setting("num_hidden_layers", 32, "num_layers"),
    Setting("num_attention_heads", 32, "blocks.attn.num_heads"),
    Setting("head_dim", None, "blocks.attn.head_dim"),
    Setting("attention_dropout", 0.0, "blocks.attn.dropout", read=lambda rate: rate or 0.0),
    Setting("rms_norm_eps", 1e-6, "norm.eps"),
    Setting("tie_word_embeddings", False, "head.tied"),
    Setting("initializer_range", 0.02, "init_std"),
)

DECODER_TENSORS: TensorTable = {
    "embedding": "model.embed_tokens",
    "mixer.norm": f"{LAYER}.input_layernorm",
    "attention.qkv": qkv(f"{LAYER}.self_attn.q_proj", f"{LAYER}.self_attn.k_proj", f"{LAYER}.self_attn.v_proj"),
    "attention.out": f"{LAYER}.self_attn.o_proj",
    "head.out": "lm_head",
}
