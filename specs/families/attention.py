"""What the families with rotary attention share: its settings, and its windows."""

from collections.abc import Callable

from blockloom.common.errors import SpecError

from ..model import ModelSpec
from .family import Data, Setting
from .fields import flag, layer_range, whole
from .layers import first, layer_types, place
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
    if first(spec, "attention") is None:  # transformers builds its rotary table even so
        config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    ropes = (getattr(branch.block, "rope", None) for branch in spec.branches)
    config |= write_rope(next(filter(None, ropes), None))


def require_heads_divide_width(spec: ModelSpec, config: Data) -> None:
    """For the families whose configs insist on it."""
    if spec.hidden_size % (heads := config["num_attention_heads"]):
        raise SpecError(f"num_heads ({heads}) must divide hidden_size, even with a head_dim")


def windowed_layers(config: Data, window: object, by_default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer has the window: as `layer_types` says, or else as `by_default` says of the layer's index."""
    types = layer_types(config, {FULL: FULL} if window is None else {FULL: FULL, SLIDING: SLIDING})
    if types is None:
        return [window is not None and by_default(index) for index in layer_range(config)]
    return [each == SLIDING for each in types]


def read_windows(
    config: Data, data: Data, window: object, by_default: Callable[[int], bool], local_rope: Data | None = None
) -> None:
    """For a family whose layers attend alike but for a window: the block `local` has it, and `attn` does not."""
    blocks = data["blocks"]
    blocks["attn"]["rope"] = read_rope(config)
    blocks["local"] = blocks["attn"] | {"window": window, "rope": local_rope or blocks["attn"]["rope"]}
    place(data, mixer=["local" if each else "attn" for each in windowed_layers(config, window, by_default)])


def write_windows(spec: ModelSpec, config: Data) -> None:
    write_attention(spec, config)
    windows = [getattr(layer.mixer, "window", None) for layer in spec.layers]
    config["sliding_window"] = next(filter(None, windows), None)
    config["layer_types"] = [SLIDING if window else FULL for window in windows]


def switched_window(config: Data) -> int | None:
    """The window of a family that has `use_sliding_window`."""
    used = flag(config, "use_sliding_window") and config["sliding_window"] is not None
    return whole(config, "sliding_window") if used else None


def write_switched_windows(spec: ModelSpec, config: Data) -> None:
    write_windows(spec, config)
    config["use_sliding_window"] = config["sliding_window"] is not None
