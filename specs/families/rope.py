"""Rotary positions in a config, in both of transformers' spellings."""

import math

from ..kinds import RopeSpec
from .family import Data
from .fields import positive

_CONTEXT = 8192  # a spec sets no limit on rotary positions, but other tools want one
_LENGTH, _FRACTION = "original_max_position_embeddings", "partial_rotary_factor"
# Our name for each field that a type of scaling needs.
_SCALING_FIELDS = {
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        _LENGTH: "original_length",
    },
    "yarn": {"factor": "factor", _LENGTH: "original_length"},
}
_YARN_OPTIONS = ("beta_fast", "beta_slow", "attention_factor")


def _settings_key(config: Data) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def rope_settings(config: Data) -> Data:
    """The section of the config that holds the rotary settings."""
    given = config.get(key := _settings_key(config)) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"{key} must be one flat mapping, not {given!r:.80}")
    return given


def yarn_magnitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def read_rope(config: Data, partial: bool = False) -> Data:
    """The spec's `rope`, with transformers' order of precedence. Only a `partial` family can rotate part of a head."""
    key, given = _settings_key(config), rope_settings(config)
    rope: Data = {"theta": given.get("rope_theta", config.get("rope_theta", 10000.0))}
    if (fraction := given.get(_FRACTION, config.get(_FRACTION))) not in (None, 1):
        if not partial:
            raise ValueError(f"{_FRACTION} is not 1, but {config['model_type']} rotates whole heads")
        rope["fraction"] = fraction
    kind = str(given.get("rope_type", given.get("type", "default")))
    if kind == "default":
        return rope
    if kind not in _SCALING_FIELDS:
        raise ValueError(f"{key}: rope_type {kind!r} is not implemented; use default, {', '.join(_SCALING_FIELDS)}")
    given = given | {_LENGTH: config.get(_LENGTH, given.get(_LENGTH, config["max_position_embeddings"]))}
    if missing := [theirs for theirs in _SCALING_FIELDS[kind] if theirs not in given]:
        raise ValueError(f"{key}: rope_type {kind!r} needs {', '.join(missing)}")
    scaling = {"type": kind} | {ours: given[theirs] for theirs, ours in _SCALING_FIELDS[kind].items()}
    return rope | {"scaling": scaling | (_read_yarn(config, given) if kind == "yarn" else {})}


def _read_yarn(config: Data, given: Data) -> Data:
    if given["factor"] is None:
        factor = positive(config, "max_position_embeddings") / positive(given, _LENGTH)
    else:
        factor = positive(given, "factor")
    fields = {"factor": factor, "truncate": given.get("truncate", True)}
    if given.get("mscale") and given.get("mscale_all_dim"):
        above, below = (yarn_magnitude(factor, positive(given, key)) for key in ("mscale", "mscale_all_dim"))
        fields["attention_factor"] = above / below
    return fields | {key: given[key] for key in _YARN_OPTIONS if given.get(key) is not None}


def write_rope(rope: RopeSpec | None) -> Data:
    """The older spelling, which every version of transformers reads. The fraction is left to the family."""
    rope, fields, context = rope or RopeSpec(), None, _CONTEXT
    if scaling := rope.scaling:
        names = _SCALING_FIELDS[scaling.type]
        fields = {"rope_type": scaling.type} | {theirs: getattr(scaling, ours) for theirs, ours in names.items()}
        if scaling.type == "yarn":
            fields |= scaling.model_dump(include={*_YARN_OPTIONS, "truncate"}, exclude_defaults=True)
        context = max(context, round(scaling.original_length * scaling.factor))
    return {"rope_theta": rope.theta, "rope_scaling": fields, "max_position_embeddings": context}
