"""What a family is, and the translation between its configs and specs."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any

from blockloom.common.errors import SpecError

from ..limits import bounded
from ..model import ModelSpec, assign_path, parse_spec
from ..problems import FieldPath, Problem, clip, problems_of, report
from .classifier import read_classifier, write_classifier
from .fitting import all_fields, explicit
from .tensors import TensorTable, replace_prefix

Data = dict[str, Any]

UNQUANTIZED = "Blockloom reads no other tool's quantised weights, so use the model's 16-bit release"

# Fields that change the arithmetic in ways that we don't implement, with the values that switch them off.
# A family that has a default for one implements it.
_REFUSED: Mapping[str, tuple[Any, ...]] = {
    "sliding_window": (),
    "attention_chunk_size": (),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "rope_interleaved": (False,),
}


def _refuse_quantized(config: Data) -> None:
    for key in ("quantization_config", "compression_config"):
        if (settings := config.get(key)) is not None:
            method = settings.get("quant_method") if isinstance(settings, dict) else None
            named = f" ({clip(method)})" if method else ""
            raise ValueError(f"{key}: the weights are quantised{named}; {UNQUANTIZED}")


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Setting:
    """One config field: transformers' default for it, and the spec fields, as dotted paths, that take its value."""

    key: str
    default: Any
    """transformers' default. The family's `defaults` can override it."""
    paths: str
    """The dotted paths in the spec, separated by spaces."""
    read: Callable[[Any], Any] = _same
    """From the config's value to the spec's. It raises ValueError for a value that we don't implement."""
    write: Callable[[Any], Any] = _same
    """From the spec's value to the config's."""


@dataclass(frozen=True)
class Family:
    """One `model_type`."""

    model_type: str
    title: str
    language_model: str
    """The class that `architectures` names."""
    classifier: str | None
    template: Data
    """The spec without the fields that the settings fill in. It has at most one block of each kind."""
    settings: Sequence[Setting]
    read_rest: Callable[[Data, Data], None]
    """Given the config with its defaults, completes the spec's data where no `Setting` can. May raise ValueError."""
    write_rest: Callable[[ModelSpec, Data], None]
    """Given the spec, completes the config in the same way."""
    tensors: TensorTable
    other_spellings: Sequence[TensorTable] = ()
    """Overrides of `tensors`, one for each other naming of the tensors that also loads."""
    unused_tensors: Sequence[str] = ()
    """Patterns of stored tensors that no result depends on, and that loading skips. They may hold `{num_layers}`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names of config fields, each with the name that we use."""
    defaults: Data = field(default_factory=dict)
    """transformers' defaults for the fields that have no `Setting`, or whose shared `Setting` has another."""
    fixed: Data = field(default_factory=dict)
    """Fields that we implement at one value only, which we also write."""
    multimodal_type: str | None = None
    """The `model_type` of the multimodal model that has this one as its text model."""
    name_prefix: str | None = None
    """A spec that fits is written as this family, and not as an earlier one, if its name starts with this."""
    can_tie_head: bool = True
    """False if transformers ignores `tie_word_embeddings`, so that a tied head must be stored as well."""

    def complete(self, config: Mapping[str, Any]) -> Data:
        """The config with its defaults, and with each alias replaced by the name that we use."""
        renamed = {key: config[alias] for alias, key in self.aliases.items() if config.get(alias) is not None}
        return self._all_defaults() | dict(config) | renamed

    def _all_defaults(self) -> Data:
        return {setting.key: setting.default for setting in self.settings} | self.defaults

    def tables(self, spec: ModelSpec) -> list[TensorTable]:
        """Each way to name the tensors of `spec`. The first is the published one, which we write."""
        head = {"head.out": "score"} if spec.head.num_labels else {}
        tables: list[TensorTable] = [{**self.tensors, **changes, **head} for changes in ({}, *self.other_spellings)]
        headless = replace_prefix(tables[0], "model.", "")  # as transformers saves a model that has no head
        if self.multimodal_type is None:
            return [*tables, headless]
        inner = [replace_prefix(table, "model.", "model.language_model.") for table in tables]
        return [*tables, headless, *inner, replace_prefix(tables[0], "", "language_model.")]

    def to_spec(self, config: Mapping[str, Any], origin: str) -> ModelSpec:
        config = bounded(config, origin)
        try:
            data = self._spec_data(self.complete(config))
        except ValueError as error:  # its message names the field
            named = tuple((word,) for word in re.findall(r"\w+", str(error)[:200]) if word in config)
            raise report([Problem((), str(error), None, named)], origin) from None
        try:
            return parse_spec(data, origin)
        except SpecError as error:
            raise report((self._as_written(problem, config) for problem in problems_of(error)), origin) from None

    def _as_written(self, problem: Problem, config: Data) -> Problem:
        """The problem, with the config's names for its fields in place of the spec's."""
        alias = {key: alias for alias, key in self.aliases.items() if config.get(alias) is not None}
        keys = {path: alias.get(each.key, each.key) for each in self.settings for path in each.paths.split()}

        def in_config(path: FieldPath) -> FieldPath:
            return (keys[dotted],) if (dotted := ".".join(map(str, path))) in keys else path

        involves = tuple(map(in_config, problem.involves))
        ours = {str(old[-1]): str(new[-1]) for old, new in zip(problem.involves, involves, strict=True)}
        glossary = ", ".join(f"{old} is {new}" for old, new in ours.items() if old != new and old in problem.message)
        fix = f"{problem.fix} (in this config, {glossary})" if glossary else problem.fix
        return problem._replace(path=in_config(problem.path), fix=fix, involves=involves)

    def _spec_data(self, config: Data) -> Data:
        _refuse_quantized(config)
        known = self._all_defaults()
        for key, harmless in _REFUSED.items():
            if key not in known and config.get(key) not in (None, *harmless):
                raise ValueError(f"{key} is {config[key]!r:.80}, which Blockloom does not implement")
        for key, value in self.fixed.items():
            if config.get(key) not in (None, value):
                raise ValueError(f"{key} is {config[key]!r:.80}, but Blockloom implements only {value!r}")
        data = copy.deepcopy(self.template)
        for setting in self.settings:
            try:
                value = setting.read(config[setting.key])
            except ValueError as error:
                raise ValueError(f"{setting.key}: {error}") from None
            for path in setting.paths.split():
                assign_path(data, path, value)
        if self._classifies(config.get("architectures")):
            data["head"] |= read_classifier(config)
            for block in data["blocks"].values():  # transformers' classifiers leave their routers alone
                block.pop("balance_loss_weight", None)
        self.read_rest(config, data)
        return data

    def _classifies(self, architectures: object) -> bool:
        known = [name for name in (self.language_model, self.classifier) if name]
        if not architectures:
            first: object = self.language_model
        elif isinstance(architectures, list):
            first = architectures[0]
        else:
            first = architectures
        name = str(first).lower().removeprefix("fsdp")  # early checkpoints wrote LLaMA, and FSDP adds its own name
        if name not in map(str.lower, known):
            kind = ", a model without an output head" if str(first) == known[0].replace("ForCausalLM", "Model") else ""
            raise ValueError(
                f"architectures is {architectures!r:.80}{kind}, but Blockloom reads only {' and '.join(known)}"
            )
        return name != self.language_model.lower()

    def to_config(self, spec: ModelSpec) -> Data:
        """The nearest config. It computes what the spec does only if the spec's `round_trip` does."""
        first = {branch.block.kind: branch.block for branch in reversed(spec.branches)}
        roles = {name: first.get(block["kind"]) for name, block in self.template["blocks"].items()}
        data = all_fields(spec, exclude={"blocks", "schedule"})
        data["blocks"] = {name: explicit(block, spec) for name, block in roles.items() if block}
        config: Data = {"model_type": self.model_type, "architectures": [self.language_model], **self.fixed}
        for setting in self.settings:
            config[setting.key] = self.defaults.get(setting.key, setting.default)
            for path in reversed(setting.paths.split()):  # the first path that the spec has wins
                with suppress(KeyError, TypeError):
                    config[setting.key] = setting.write(reduce(getitem, path.split("."), data))
        if spec.head.num_labels and self.classifier:
            config |= {"architectures": [self.classifier]} | write_classifier(spec.head)
        self.write_rest(spec, config)
        return config

    def round_trip(self, spec: ModelSpec) -> ModelSpec:
        """`spec` written as a config and read back: the member of this family that is nearest to it."""
        return self.to_spec(self.to_config(spec), self.title)
