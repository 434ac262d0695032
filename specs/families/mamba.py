"""Mamba and Mamba-2: one recurrent block in every layer, and nothing else."""

from functools import partial

from ..model import ModelSpec
from .common import DEPTH, NORM_EPSILON, TOKEN_SETTINGS, WIDTH, activation
from .family import Data, Family, Setting
from .fields import whole
from .recurrent import PLAIN_SSM_SETTINGS, mamba2_tensors, mamba_tensors, read_mamba2, write_mamba2
from .tensors import TensorTable

_MIXER = "backbone.layers.{layer}.mixer"
_SIZES = ("expand", "num_heads", "head_dim")

_SETTINGS = (
    WIDTH,
    DEPTH,
    *TOKEN_SETTINGS,
    NORM_EPSILON,
    *PLAIN_SSM_SETTINGS,
    activation("ssm"),
    Setting("state_size", 16, "blocks.ssm.state_size"),
    Setting("expand", 2, "blocks.ssm.expand"),
)
_TENSORS: TensorTable = {
    "embedding": "backbone.embeddings",
    "mixer.norm": "backbone.layers.{layer}.norm",
    "head.norm": "backbone.norm_f",
    "head.out": "lm_head",
}
_FIRST_SPELLING: TensorTable = {"embedding": "backbone.embedding"}


def _read_mamba(config: Data, data: Data) -> None:
    if config.get("intermediate_size") is not None:  # it wins over `expand` in transformers
        data["blocks"]["ssm"]["expand"], rest = divmod(whole(config, "intermediate_size"), whole(config, "hidden_size"))
        if rest:
            raise ValueError("intermediate_size is no multiple of hidden_size, which Blockloom does not implement")


def _write_mamba(spec: ModelSpec, config: Data) -> None:
    config["intermediate_size"] = config["expand"] * spec.hidden_size


MAMBA = Family(
    model_type="mamba",
    title="Mamba",
    language_model="MambaForCausalLM",
    classifier=None,
    template={"name": "mamba", "blocks": {"ssm": {"kind": "mamba"}}, "schedule": {"mixer": [{"use": "ssm"}]}},
    settings=(*_SETTINGS, Setting("time_step_rank", "auto", "blocks.ssm.dt_rank")),
    read_rest=_read_mamba,
    write_rest=_write_mamba,
    defaults={"vocab_size": 50280, "hidden_size": 768, "tie_word_embeddings": True, "initializer_range": 0.1}
    | {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0},
    tensors={**_TENSORS, **mamba_tensors(_MIXER)},
    other_spellings=[_FIRST_SPELLING],
)

MAMBA2 = Family(
    model_type="mamba2",
    title="Mamba-2",
    language_model="Mamba2ForCausalLM",
    classifier=None,
    template={"name": "mamba2", "blocks": {"ssm": {"kind": "mamba2"}}, "schedule": {"mixer": [{"use": "ssm"}]}},
    settings=(
        *_SETTINGS,
        Setting("num_heads", 128, "blocks.ssm.num_heads"),
        Setting("n_groups", 8, "blocks.ssm.num_groups"),
    ),
    read_rest=partial(read_mamba2, sizes=_SIZES),
    write_rest=partial(write_mamba2, sizes=_SIZES),
    defaults={"vocab_size": 32768, "num_hidden_layers": 64, "state_size": 128, "head_dim": 64, "initializer_range": 0.1}
    | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
    tensors={**_TENSORS, **mamba2_tensors(_MIXER)},
    other_spellings=[_FIRST_SPELLING],
)
