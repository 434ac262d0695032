"""AI21's Jamba: Mamba with some attention layers, and dense MLPs with some expert layers."""

from ..model import ModelSpec
from .common import (
    BALANCE_LOSS,
    DECODER_SETTINGS,
    JAMBA_TENSORS,
    LAYER,
    TOP_K,
    activation,
    mlp_tensors,
    stacked_experts,
)
from .family import Data, Family, Setting
from .recurrent import PREFIXED_SSM_SETTINGS, mamba_tensors

_MAMBA, _FFN = f"{LAYER}.mamba", f"{LAYER}.feed_forward"


def _read_rest(config: Data, data: Data) -> None:
    if config["num_experts"] == 1:
        del data["blocks"]["experts"], data["schedule"]["ffn"][1]


def _write_rest(spec: ModelSpec, config: Data) -> None:
    attention, experts = ([p.layer for p in spec.placements if p.block.kind == kind] for kind in ("attention", "moe"))
    config["attn_layer_period"], config["attn_layer_offset"] = _rhythm(attention, spec.num_layers)
    config["expert_layer_period"], config["expert_layer_offset"] = _rhythm(experts, spec.num_layers)
    config["max_position_embeddings"] = 262144
    if not attention:
        config |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    if not experts:
        config |= {"num_experts": 1, "num_experts_per_tok": 1}
    if config["head_dim"] in (None, spec.hidden_size / config["num_attention_heads"]):
        del config["head_dim"]  # no field of JambaConfig, though its attention looks for it


def _rhythm(layers: list[int], num_layers: int) -> tuple[int, int]:
    """The period and offset that take these layers, if any do."""
    if len(layers) < 2:
        return (num_layers, layers[0]) if layers else (num_layers + 1, num_layers)
    period = layers[1] - layers[0]
    return period, layers[0] % period


JAMBA = Family(
    model_type="jamba",
    title="Jamba",
    language_model="JambaForCausalLM",
    classifier="JambaForSequenceClassification",
    template={
        "name": "jamba",
        "blocks": {
            "ssm": {"kind": "mamba", "inner_norms": True},
            "attn": {"kind": "attention"},
            "dense": {"kind": "mlp"},
            "experts": {"kind": "moe"},
        },
        "schedule": {"mixer": [{"use": "ssm"}, {"use": "attn"}], "ffn": [{"use": "dense"}, {"use": "experts"}]},
    },
    settings=(
        *DECODER_SETTINGS,
        *PREFIXED_SSM_SETTINGS,
        activation("dense experts ssm"),
        Setting("intermediate_size", 14336, "blocks.dense.intermediate_size blocks.experts.intermediate_size"),
        Setting("num_experts", 16, "blocks.experts.num_experts"),
        TOP_K,
        BALANCE_LOSS,
        Setting("attn_layer_period", 8, "schedule.mixer.1.period"),
        Setting("attn_layer_offset", 4, "schedule.mixer.1.offset"),
        Setting("expert_layer_period", 2, "schedule.ffn.1.period"),
        Setting("expert_layer_offset", 1, "schedule.ffn.1.offset"),
        Setting("mamba_dt_rank", "auto", "blocks.ssm.dt_rank"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    aliases={"num_local_experts": "num_experts"},
    defaults={"vocab_size": 65536, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    tensors={
        **JAMBA_TENSORS,
        **mamba_tensors(_MAMBA),
        **{f"mamba.{name}_norm": f"{_MAMBA}.{name}_layernorm" for name in ("dt", "b", "c")},
        "moe.router": f"{_FFN}.router",
        **mlp_tensors("moe", _FFN + ".experts.{expert}"),
    },
    other_spellings=[stacked_experts(f"{_FFN}.experts")],
)
