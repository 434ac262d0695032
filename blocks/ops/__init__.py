"""The hot ops. Each module holds one op's plain reference, its faster versions, and the choice among them."""

from .attention import apply_weights, attention, attention_weights, store_entries
from .conv import causal_conv
from .dispatch import activation_dtype, reference_ops, widen
from .linear_attention import linear_attention
from .matmul import expert_linear, linear
from .scan import selective_scan
from .top_k import top_k

__all__ = [
    "activation_dtype",
    "apply_weights",
    "attention",
    "attention_weights",
    "causal_conv",
    "expert_linear",
    "linear",
    "linear_attention",
    "reference_ops",
    "selective_scan",
    "store_entries",
    "top_k",
    "widen",
]
