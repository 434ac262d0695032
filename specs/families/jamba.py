"""AI21's Jamba: Mamba with some attention layers, and dense MLPs with some expert layers."""

from ..model import ModelSpec
from .common import DECODER_SETTINGS, DECODER_TENSORS, LAYER, activation
from .family import Data, Family, Setting
from .tensors import Part, gate_and_up

_MAMBA, _FFN = f"{LAYER}.mamba", f"{LAYER}.feed_forward"
_EXPERT = _FFN + ".experts.{expert}"


def _read_rest(config: Data, data: Data) -> None:
    if data["head"].get("num_labels"):  # transformers' classifier leaves its routers alone
        data["blocks"]["experts"]["balance_loss_weight"] = 0.0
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
        activation("blocks.dense.activation blocks.experts.activation blocks.ssm.activation"),
        Setting("vocab_size", 65536, "vocab_size"),
        Setting("num_key_value_heads", 8, "blocks.attn.num_kv_heads"),
        Setting("intermediate_size", 14336, "blocks.dense.intermediate_size blocks.experts.intermediate_size"),
        Setting("num_experts", 16, "blocks.experts.num_experts"),
        Setting("num_experts_per_tok", 2, "blocks.experts.top_k"),
        Setting("router_aux_loss_coef", 0.001, "blocks.experts.balance_loss_weight"),
        Setting("attn_layer_period", 8, "schedule.mixer.1.period"),
        Setting("attn_layer_offset", 4, "schedule.mixer.1.offset"),
        Setting("expert_layer_period", 2, "schedule.ffn.1.period"),
        Setting("expert_layer_offset", 1, "schedule.ffn.1.offset"),
        Setting("mamba_d_state", 16, "blocks.ssm.state_size"),
        Setting("mamba_d_conv", 4, "blocks.ssm.conv_size"),
        Setting("mamba_expand", 2, "blocks.ssm.expand"),
        Setting("mamba_dt_rank", "auto", "blocks.ssm.dt_rank"),
        Setting("mamba_conv_bias", True, "blocks.ssm.conv_bias"),
        Setting("mamba_proj_bias", False, "blocks.ssm.bias"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    aliases={"num_local_experts": "num_experts"},
    defaults={"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    tensors={
        **DECODER_TENSORS,
        "head.norm": "model.final_layernorm",
        "ffn.norm": f"{LAYER}.pre_ff_layernorm",
        "mamba.in_proj": f"{_MAMBA}.in_proj",
        "mamba.conv_weight": Part(f"{_MAMBA}.conv1d.weight", layout="tap channel -> channel 1 tap"),
        "mamba.conv_bias": f"{_MAMBA}.conv1d.bias",
        "mamba.x_proj": f"{_MAMBA}.x_proj",
        "mamba.dt_norm": f"{_MAMBA}.dt_layernorm",
        "mamba.b_norm": f"{_MAMBA}.b_layernorm",
        "mamba.c_norm": f"{_MAMBA}.c_layernorm",
        "mamba.dt_proj": f"{_MAMBA}.dt_proj",
        "mamba.dt_bias": f"{_MAMBA}.dt_proj.bias",
        "mamba.A_log": Part(f"{_MAMBA}.A_log", layout="state channel -> channel state"),
        "mamba.D": f"{_MAMBA}.D",
        "mamba.out_proj": f"{_MAMBA}.out_proj",
        "mlp.up": gate_and_up(f"{_FFN}.gate_proj", f"{_FFN}.up_proj"),
        "mlp.down": f"{_FFN}.down_proj",
        "moe.router": f"{_FFN}.router",
        "moe.up": gate_and_up(f"{_EXPERT}.gate_proj", f"{_EXPERT}.up_proj"),
        "moe.down": f"{_EXPERT}.down_proj",
    },
    other_spellings=[
        {"moe.up.weight": f"{_FFN}.experts.gate_up_proj", "moe.down.weight": f"{_FFN}.experts.down_proj"},
    ],
)
