"""SmolLM3: Llama in which some layers have no rotary positions."""

from ..model import ModelSpec
from .attention import ATTENTION_BIAS, switched_window, windowed_layers, write_switched_windows
from .common import DECODER_SETTINGS, DENSE_SIZE, LLAMA_TENSORS, MLP_BIAS, activation
from .family import Data, Family
from .fields import layer_range, whole
from .layers import place
from .rope import read_rope

# Our block for a layer, by whether it has rotary positions and whether it has the window.
_NAMES = {(True, False): "attn", (False, False): "nope", (True, True): "local", (False, True): "local_nope"}


def _rotary_layers(config: Data) -> list[bool]:
    """Despite its name, `no_rope_layers` holds a 1 for each layer that has rotary positions."""
    layers, flags = layer_range(config), config.get("no_rope_layers")
    if flags is None:
        interval = whole(config, "no_rope_layer_interval")
        return [(index + 1) % interval != 0 for index in layers]
    if not isinstance(flags, list | tuple) or len(flags) < len(layers) or any(each not in (0, 1) for each in flags):
        raise ValueError(f"no_rope_layers must hold a 0 or a 1 for each of {len(layers)} layers, not {flags!r:.60}")
    return [bool(flags[index]) for index in layers]


def _read_rest(config: Data, data: Data) -> None:
    rope, window, plain = read_rope(config), switched_window(config), data["blocks"]["attn"]
    for (rotates, has_window), name in _NAMES.items():
        data["blocks"][name] = plain | {"rope": rope if rotates else None, "window": window if has_window else None}
    rotary = _rotary_layers(config)
    windowed = windowed_layers(config, window, lambda index: not rotary[index])
    place(data, mixer=[_NAMES[layer] for layer in zip(rotary, windowed, strict=True)])


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_switched_windows(spec, config)
    config["no_rope_layers"] = [int(getattr(layer.mixer, "rope", None) is not None) for layer in spec.layers]


SMOLLM3 = Family(
    model_type="smollm3",
    title="SmolLM3",
    language_model="SmolLM3ForCausalLM",
    classifier="SmolLM3ForSequenceClassification",
    template={
        "name": "smollm3",
        "blocks": {"attn": {"kind": "attention"}, "dense": {"kind": "mlp"}},
        "schedule": {"ffn": [{"use": "dense"}]},
    },
    settings=(*DECODER_SETTINGS, activation("dense"), ATTENTION_BIAS, DENSE_SIZE, MLP_BIAS),
    read_rest=_read_rest,
    write_rest=_write_rest,
    defaults={"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "tie_word_embeddings": True}
    | {"rope_theta": 2e6, "no_rope_layer_interval": 4, "max_position_embeddings": 32768}
    | {"use_sliding_window": False, "sliding_window": None}
    | {"pad_token_id": 128004, "bos_token_id": 128000, "eos_token_id": 128001},
    tensors=LLAMA_TENSORS,
)
