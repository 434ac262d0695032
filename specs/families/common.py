"""The settings and tensor names that many families share."""

from .attention import ATTENTION_DROPOUT, HEAD_SETTINGS
from .family import Setting
from .tensors import TensorTable, gate_and_up, qkv

LAYER = "model.layers.{layer}"

# transformers' names for each of our activations. We write the first.
_ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "relu": ("relu",),
    "relu2": ("relu2",),
    "gelu": ("gelu", "gelu_python"),
    "gelu_tanh": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"),
    "quick_gelu": ("quick_gelu",),
    "tanh": ("tanh",),
}


def _read_activation(name: object) -> str:
    for ours, theirs in _ACTIVATIONS.items():
        if name in theirs:
            return ours
    known = ", ".join(name for theirs in _ACTIVATIONS.values() for name in theirs)
    raise ValueError(f"{name!r} is not implemented; the activations are: {known}")


def activation(blocks: str, key: str = "hidden_act", default: str = "silu") -> Setting:
    """The activation of the named blocks, which are separated by spaces."""
    paths = " ".join(f"blocks.{name}.activation" for name in blocks.split())
    return Setting(key, default, paths, _read_activation, lambda ours: _ACTIVATIONS[ours][0])


def required(key: str, default: int, paths: str) -> Setting:
    """A size that a spec may leave unset, but the family cannot."""
    return Setting(key, default, paths, write=lambda size: size or default)


WIDTH, DEPTH = Setting("hidden_size", 4096, "hidden_size"), Setting("num_hidden_layers", 32, "num_layers")
TOKEN_SETTINGS = (
    Setting("vocab_size", 32000, "vocab_size"),
    Setting("tie_word_embeddings", False, "head.tied"),
    Setting("initializer_range", 0.02, "init_std"),
)
NORM_EPSILON = Setting("layer_norm_epsilon", 1e-5, "norm.eps")
DECODER_SETTINGS = (
    WIDTH,
    DEPTH,
    *TOKEN_SETTINGS,
    *HEAD_SETTINGS,
    ATTENTION_DROPOUT,
    Setting("rms_norm_eps", 1e-6, "norm.eps"),
)
DENSE_SIZE = Setting("intermediate_size", 14336, "blocks.dense.intermediate_size")
MLP_BIAS = Setting("mlp_bias", False, "blocks.dense.bias")
TOP_K = Setting("num_experts_per_tok", 2, "blocks.experts.top_k")
BALANCE_LOSS = Setting("router_aux_loss_coef", 0.001, "blocks.experts.balance_loss_weight")


def attention_tensors(module: str, out: str = "o_proj") -> TensorTable:
    projections = qkv(f"{module}.q_proj", f"{module}.k_proj", f"{module}.v_proj")
    return {"attention.qkv": projections, "attention.out": f"{module}.{out}"}


def mlp_tensors(
    ours: str, module: str, gate: str | None = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> TensorTable:
    """An MLP, or with `{expert}` in `module`, a stack of them. Without a `gate`, their `up` is all of ours."""
    rows = gate_and_up(f"{module}.{gate}", f"{module}.{up}") if gate else f"{module}.{up}"
    return {f"{ours}.up": rows, f"{ours}.down": f"{module}.{down}"}


def stacked_experts(module: str, up: str = "gate_up_proj") -> TensorTable:
    """The experts as transformers holds them in memory, which is how a plain `state_dict` stores them."""
    return {"moe.up.weight": f"{module}.{up}", "moe.down.weight": f"{module}.down_proj"}


LLAMA_TENSORS: TensorTable = {
    "embedding": "model.embed_tokens",
    "mixer.norm": f"{LAYER}.input_layernorm",
    **attention_tensors(f"{LAYER}.self_attn"),
    "ffn.norm": f"{LAYER}.post_attention_layernorm",
    **mlp_tensors("mlp", f"{LAYER}.mlp"),
    "head.norm": "model.norm",
    "head.out": "lm_head",
}
QK_NORM_TENSORS: TensorTable = {
    "attention.q_norm": f"{LAYER}.self_attn.q_norm",
    "attention.k_norm": f"{LAYER}.self_attn.k_norm",
}
JAMBA_TENSORS: TensorTable = {
    **LLAMA_TENSORS,
    "ffn.norm": f"{LAYER}.pre_ff_layernorm",
    **mlp_tensors("mlp", f"{LAYER}.feed_forward"),
    "head.norm": "model.final_layernorm",
}
ROTARY_TABLES = ("*.rotary_emb.inv_freq",)
