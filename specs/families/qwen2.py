"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and an optional window in the later layers."""

from ..model import ModelSpec
from .attention import SLIDING, read_windows, switched_window, write_switched_windows
from .common import DECODER_SETTINGS, DENSE_SIZE, LLAMA_TENSORS, ROTARY_TABLES, activation
from .family import Data, Family
from .fields import whole

WINDOW_DEFAULTS = {"use_sliding_window": False, "sliding_window": 4096}


def read_late_windows(config: Data, data: Data) -> None:
    """Unless there are `layer_types`, the layers from `max_window_layers` on have the window."""
    window = switched_window(config)
    read_windows(config, data, window, lambda index: index >= whole(config, "max_window_layers", least=0))


def write_late_windows(spec: ModelSpec, config: Data) -> None:
    write_switched_windows(spec, config)
    config["max_window_layers"] = [*config["layer_types"], SLIDING].index(SLIDING)


QWEN2 = Family(
    model_type="qwen2",
    title="Qwen2",
    language_model="Qwen2ForCausalLM",
    classifier="Qwen2ForSequenceClassification",
    template={
        "name": "qwen2",
        "blocks": {"attn": {"kind": "attention", "bias": True, "out_bias": False}, "dense": {"kind": "mlp"}},
        "schedule": {"ffn": [{"use": "dense"}]},
    },
    settings=(*DECODER_SETTINGS, activation("dense"), DENSE_SIZE),
    read_rest=read_late_windows,
    write_rest=write_late_windows,
    defaults=WINDOW_DEFAULTS
    | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}
    | {"max_window_layers": 28, "max_position_embeddings": 32768},
    tensors=LLAMA_TENSORS,
    unused_tensors=ROTARY_TABLES,
)
