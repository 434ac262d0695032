"""Llama and the many models that share its config: rotary attention and a gated MLP in every layer."""

from ..model import ModelSpec
from .attention import ATTENTION_BIAS, read_attention, require_heads_divide_width, write_attention
from .common import DECODER_SETTINGS, DENSE_SIZE, LLAMA_TENSORS, MLP_BIAS, ROTARY_TABLES, activation
from .family import Data, Family


def _write_rest(spec: ModelSpec, config: Data) -> None:
    write_attention(spec, config)
    require_heads_divide_width(spec, config)


LLAMA = Family(
    model_type="llama",
    title="Llama",
    language_model="LlamaForCausalLM",
    classifier="LlamaForSequenceClassification",
    template={
        "name": "llama",
        "blocks": {"attn": {"kind": "attention"}, "dense": {"kind": "mlp"}},
        "schedule": {"mixer": [{"use": "attn"}], "ffn": [{"use": "dense"}]},
    },
    settings=(*DECODER_SETTINGS, activation("dense"), ATTENTION_BIAS, DENSE_SIZE, MLP_BIAS),
    read_rest=read_attention,
    write_rest=_write_rest,
    defaults={"num_key_value_heads": None, "intermediate_size": 11008, "max_position_embeddings": 2048}
    | {"bos_token_id": 1, "eos_token_id": 2},
    tensors=LLAMA_TENSORS,
    unused_tensors=ROTARY_TABLES,
)
