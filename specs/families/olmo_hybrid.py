"""OLMo-Hybrid: Gated DeltaNet layers with norms before their blocks, and attention layers with norms after theirs."""

from dataclasses import replace
from functools import partial

from blockloom.common.errors import SpecError

from ..block import BlockSpec
from ..kinds import GatedDeltaSpec
from ..model import ModelSpec
from .attention import ATTENTION_BIAS, FULL, write_attention
from .common import DECODER_SETTINGS, DENSE_SIZE, LAYER, LLAMA_TENSORS, QK_NORM_TENSORS, activation
from .family import Data, Family, Setting
from .fields import layer_range, whole
from .layers import first, kinds, layer_types, place
from .recurrent import DELTA_SETTINGS, convolved_tensors, delta_rows, qkv_convolutions
from .rope import read_rope
from .tensors import Part, TensorTable, either

_DELTA = f"{LAYER}.linear_attn"
_PROJECTIONS = {"q": "q", "k": "k", "v": "v", "gate": "g", "beta": "b", "step": "a"}  # ours, and theirs
_DELTA_SIZES = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")


def _delta_sizes(config: Data) -> Data:
    """Each size that the config leaves unset follows from those before it."""

    def size(key: str, unset: int) -> int:
        return unset if config[key] is None else whole(config, key)

    heads = whole(config, "num_attention_heads")
    key_heads = size("linear_num_key_heads", heads)
    key_size = size("linear_key_head_dim", int(0.75 * whole(config, "hidden_size") / key_heads))
    return {
        "num_key_heads": key_heads,
        "num_heads": size("linear_num_value_heads", heads),
        "head_dim": key_size,
        "value_dim": size("linear_value_head_dim", 2 * key_size),
    }


def _read_rest(config: Data, data: Data) -> None:
    blocks, rope = data["blocks"], read_rope(config)
    blocks["attn"]["rope"] = None if rope["theta"] is None else rope
    blocks["delta"] |= _delta_sizes(config)
    blocks["dense_post"] = blocks["dense"] | {"norm_placement": "post_branch"}
    mixers = layer_types(config, {"linear_attention": "delta", FULL: "attn"})
    if mixers is None:
        mixers = ["attn" if index % 4 == 3 else "delta" for index in layer_range(config)]
        if "attn" not in mixers:
            mixers[-1] = "attn"
    place(data, mixer=mixers, ffn=["dense_post" if name == "attn" else "dense" for name in mixers])


def _write_rest(spec: ModelSpec, config: Data) -> None:
    attention = first(spec, "attention")
    if not attention or not first(spec, "gated_delta"):
        raise SpecError("schedule.mixer needs both a gated_delta and an attention layer")
    write_attention(spec, config)
    if attention.rope is None:
        del config["rope_theta"], config["rope_scaling"]
        config["rope_parameters"] = {"rope_type": "default", "rope_theta": None}
    config["layer_types"] = [FULL if kind == "attention" else "linear_attention" for kind in kinds(spec, "mixer")]


def _norms(before_mixer: str, before_ffn: str, after_mixer: str) -> TensorTable:
    def stands_before(block: BlockSpec, spec: ModelSpec) -> bool:
        return spec.norm.placement_for(block) == "pre"

    return {
        "mixer.norm": either(stands_before, f"{LAYER}.{before_mixer}", f"{LAYER}.{after_mixer}"),
        "ffn.norm": either(stands_before, f"{LAYER}.{before_ffn}", f"{LAYER}.post_feedforward_layernorm"),
    }


def _third(index: int, block: GatedDeltaSpec) -> list[range]:
    size = -(-block.conv_channels // 3)
    return [range(block.conv_channels)[index * size : (index + 1) * size]]


_CONVOLUTION = convolved_tensors("gated_delta", _DELTA, "dt_bias", "A_log")
_OTHER_NORMS = _norms("attention_layer_norm", "feedforward_layer_norm", "post_attention_layernorm")
# transformers saves with another name for the norm after attention, and cuts the convolution into equal thirds.
_AS_SAVED: TensorTable = {
    **_norms("attention_layer_norm", "feedforward_layer_norm", "feedforward_layer_norm"),
    "gated_delta.conv_weight": tuple(
        replace(part, rows=partial(_third, index)) for index, part in enumerate(qkv_convolutions(_DELTA))
    ),
}
_ONE_CONVOLUTION: TensorTable = {"gated_delta.conv_weight": _CONVOLUTION["gated_delta.conv_weight"]}

OLMO_HYBRID = Family(
    model_type="olmo_hybrid",
    title="OLMo-Hybrid",
    language_model="OlmoHybridForCausalLM",
    classifier=None,
    template={
        "name": "olmo-hybrid",
        "blocks": {
            "delta": {"kind": "gated_delta", "output_norm_eps": 1e-5},
            "attn": {
                "kind": "attention",
                "qk_norm": True,
                "qk_norm_across_heads": True,
                "norm_placement": "post_branch",
            },
            "dense": {"kind": "mlp"},
        },
        "schedule": {},
    },
    settings=(
        *DECODER_SETTINGS,
        ATTENTION_BIAS,
        DENSE_SIZE,
        activation("dense delta"),
        *DELTA_SETTINGS,
        Setting("linear_allow_neg_eigval", True, "blocks.delta.negative_eigenvalues"),
    ),
    read_rest=_read_rest,
    write_rest=_write_rest,
    defaults=dict.fromkeys(_DELTA_SIZES)
    | {"vocab_size": 100352, "hidden_size": 3840, "intermediate_size": 11008, "max_position_embeddings": 65536}
    | {"num_attention_heads": 30, "num_key_value_heads": None, "pad_token_id": 100277, "eos_token_id": 100257},
    tensors={
        **LLAMA_TENSORS,
        **QK_NORM_TENSORS,
        **_norms("input_layernorm", "post_attention_layernorm", "post_attention_layernorm"),
        **_CONVOLUTION,
        "gated_delta.conv_weight": qkv_convolutions(
            _DELTA, lambda block: block.key_heads * block.head_dim, lambda block: block.channels
        ),
        "gated_delta.in_proj": tuple(
            Part(f"{_DELTA}.{theirs}_proj", rows=delta_rows(ours)) for ours, theirs in _PROJECTIONS.items()
        ),
        "gated_delta.norm": f"{_DELTA}.o_norm",
        "gated_delta.out_proj": f"{_DELTA}.o_proj",
    },
    other_spellings=[_ONE_CONVOLUTION, _OTHER_NORMS, _AS_SAVED],
    unused_tensors=["mtp.*"],  # a second head, for drafting tokens
)
