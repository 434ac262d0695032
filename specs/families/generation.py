"""transformers' generation config, to and from our settings."""

import warnings
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from ..generation import GenerationSettings
from ..model import describe

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

# Settings that change the tokens and that we don't implement, with the value that switches each off.
_UNIMPLEMENTED = {
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_beam_groups": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "token_healing": False,
    "bad_words_ids": [],
    "force_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "dola_layers": None,
    "watermarking_config": None,
}
_UNIMPLEMENTED_SAMPLING = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


def settings_from_config(config: Mapping[str, Any], origin: str) -> GenerationSettings:
    """The settings in a generation config, or in an older model config. Those that we would ignore get a warning."""
    given = {key: value for key, value in config.items() if value is not None}
    samples = bool(given.get("do_sample"))
    switches = _UNIMPLEMENTED | (_UNIMPLEMENTED_SAMPLING if samples else {})
    if ignored := [f"{key}={given[key]!r:.40}" for key, off in switches.items() if given.get(key, off) != off]:
        warnings.warn(f"{origin}: generation ignores {', '.join(ignored)}: not implemented", stacklevel=2)
    data = {key: given[key] for key in TOKEN_IDS if given.get(key, -1) != -1}  # early Llama configs mean none by -1
    if samples:
        data |= {key: given.get(key, default) for key, default in (("temperature", 1.0), ("top_k", 50), ("top_p", 1.0))}
    return parse_settings(data, origin)


def parse_settings(data: Any, origin: str) -> GenerationSettings:
    try:
        return GenerationSettings.model_validate(data)
    except ValidationError as error:
        raise describe(error, origin) from None


def config_from_settings(settings: GenerationSettings) -> dict[str, Any]:
    """A generation config. Unset token ids are written too, or a family's defaults would take their place."""
    ends = list(settings.eos_token_id)
    config = settings.model_dump(include=set(TOKEN_IDS)) | {"eos_token_id": ends[0] if len(ends) == 1 else ends or None}
    if settings.temperature:  # transformers objects to sampling settings without sampling
        config |= {"do_sample": True} | settings.model_dump(include={"temperature", "top_k", "top_p"})
    return config
