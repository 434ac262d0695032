"""The hot ops. Each module holds one op's plain reference, its faster versions, and the choice among them."""

from .attention import attention, store_entries, store_tokens
from .attention_reference import Softmax, Visible, apply_weights, attention_weights
from .conv import causal_conv, causal_conv_of_pieces
from .cross_entropy import IGNORED, cross_entropy
from .dispatch import activation_dtype, reference_ops, upcast
from .gate import gated
from .latent_attention import expand_latents, latent_attention
from .linear_attention import gated_delta_rule, linear_attention
from .matmul import expert_linear, linear
from .norm import rms_norm
from .projection import ACTIVATIONS, NO_EPILOGUE, Epilogue, project
from .rotary import rotate
from .scan import selective_scan
from .top_k import top_k

__all__ = [
    "ACTIVATIONS",
    "IGNORED",
    "NO_EPILOGUE",
    "Epilogue",
    "Softmax",
    "Visible",
    "activation_dtype",
    "apply_weights",
    "attention",
    "attention_weights",
    "causal_conv",
    "causal_conv_of_pieces",
    "cross_entropy",
    "expand_latents",
    "expert_linear",
    "gated",
    "gated_delta_rule",
    "latent_attention",
    "linear",
    "linear_attention",
    "project",
    "reference_ops",
    "rms_norm",
    "rotate",
    "selective_scan",
    "store_entries",
    "store_tokens",
    "top_k",
    "upcast",
]
