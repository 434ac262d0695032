"""What the families with rotary attention share: its settings, and its windows."""

from ..model import ModelSpec
from .family import Data, Setting
from .layers import first, layer_types
from .rope import read_rope, write_rope

FULL, SLIDING = "full_attention", "sliding_attention"

HEAD_SETTINGS = (
    Setting("num_attention_heads", 32, "blocks.attn.num_heads"),
    Setting("num_key_value_heads", 8, "blocks.attn.num_kv_heads"),
    Setting("head_dim", None, "blocks.attn.head_dim"),
)
ATTENTION_DROPOUT = Setting("attention_dropout", 0.0, "blocks.attn.dropout", read=lambda rate: rate or 0.0)
ATTENTION_BIAS = Setting("attention_bias", False, "blocks.attn.bias")


def read_attention(config: Data, data: Data, window: object = None) -> None:
    """For a family whose layers all attend alike."""
    layer_types(config, {FULL if window is None else SLIDING: "attn"})
    data["blocks"]["attn"] |= {"rope": read_rope(config), "window": window}


def write_attention(spec: ModelSpec, config: Data) -> None:
    attention = first(spec, "attention")
    if attention is None:  # transformers builds its rotary table even so
        config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    config |= write_rope(attention and attention.rope)
