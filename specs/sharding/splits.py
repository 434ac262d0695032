"""How each kind of block splits over ranks: one table for the plan, the modules, the cache and the reader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from ..kinds import (
    AttentionSpec,
    GatedDeltaSpec,
    KDASpec,
    Mamba2Spec,
    MambaSpec,
    MLASpec,
    MoESpec,
    ShortConvSpec,
    SwitchSpec,
)
from ..kinds.feed_forward import FeedForwardSpec


@dataclass(frozen=True)
class Run:
    """A segment of an axis: `count` units, such as heads, of `size` entries each. The ranks share them out in order."""

    name: str
    """What messages call the count."""
    count: int
    size: int = 1
    overlap: Literal["never", "if_fewer", "if_uneven"] = "never"
    """When ranks may hold the same units. `if_fewer`: with fewer units than ranks, neighbouring ranks replicate one.
    `if_uneven`: when the count does not divide, the last rank's units overlap those of the rank before it."""
    by: Literal["tensor_parallel", "expert_parallel"] = "tensor_parallel"

    def divides(self, ranks: int) -> bool:
        few = self.overlap == "if_fewer" and ranks % self.count == 0
        return few or self.count % ranks == 0 or self.overlap == "if_uneven"

    def each(self, ranks: int) -> int:
        """The number of units that each rank holds."""
        return -(-self.count // ranks)

    def held(self, rank: int, ranks: int) -> range:
        """The entries of this segment that `rank` holds."""
        each = self.each(ranks)
        first = min(rank * each, self.count - each) if self.overlap == "if_uneven" else rank * self.count // ranks
        return range(first * self.size, (first + each) * self.size)


Axis = int | Sequence[Run]
"""A length that every rank holds whole, or the runs that make up the axis."""


@dataclass(frozen=True)
class Map:
    """A linear layer. With split inputs it is row-parallel: its outputs are all-reduced, and one rank adds the bias."""

    inputs: Axis
    outputs: Axis
    bias: bool = False
    experts: Axis | None = None
    precise: bool = False

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The axes of the weight."""
        if self.experts is None:
            return self.outputs, self.inputs
        return self.experts, self.outputs, self.inputs


@dataclass(frozen=True)
class Split:
    """One block's split, by the names in its module. Every rank holds the whole of whatever is not listed."""

    maps: Mapping[str, Map] = field(default_factory=dict)
    tensors: Mapping[str, Sequence[Axis]] = field(default_factory=dict)
    state: Mapping[str, tuple[int, Sequence[Run]]] = field(default_factory=dict)
    """For each state tensor, the axis that is split (not counting the batch axis), and its runs."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The fields of the spec that differ in one rank's module."""
    spout: Sequence[Run] = ()
    norms: Mapping[str, int] = field(default_factory=dict)
    """RMS norms over split channels, each with its number of groups in the whole block."""
    experts_summed_before: str | None = None
    """The linear layer, or `Identity`, whose input is all-reduced, in place of each expert's output."""

    def runs(self) -> Iterator[Run]:
        shapes = [*(linear.axes for linear in self.maps.values()), *self.tensors.values()]
        return (run for shape in shapes for axis in shape if not isinstance(axis, int) for run in axis)


Rule = Callable[[Any, int, int], Split]
SPLITS: dict[str, Rule] = {}

_R = TypeVar("_R", bound=Rule)


def register_split(*kinds: str) -> Callable[[_R], _R]:
    """Make `rule(block, width, ranks)` the split of these kinds, where `ranks` is the degree of tensor parallelism."""

    def decorate(rule: _R) -> _R:
        SPLITS.update(dict.fromkeys(kinds, rule))
        return rule

    return decorate


@register_split("attention")
def _attention(block: AttentionSpec, width: int, ranks: int) -> Split:
    split = (_attention_by_head if block.global_kv_heads else _attention_alike)(block, width, ranks)
    if block.kv_from is None:
        return split
    # A block that reads another's keys and values keeps only what belongs to its queries.
    qkv = split.maps["qkv"]
    assert not isinstance(qkv.outputs, int)
    return Split(
        maps={**split.maps, "qkv": replace(qkv, outputs=qkv.outputs[: len(qkv.outputs) // 3])},
        tensors={name: axes for name, axes in split.tensors.items() if name != "k_norm.weight"},
        fields=split.fields,
        norms={name: groups for name, groups in split.norms.items() if name != "k_norm"},
    )


def _attention_alike(block: AttentionSpec, width: int, ranks: int) -> Split:
    size = block.head_size(width)
    heads, kv = Run("num_heads", block.num_heads, size), Run("num_kv_heads", block.kv_heads, size, "if_fewer")
    queries = replace(heads, size=2 * size) if block.output_gate else heads
    return Split(
        maps={"qkv": Map(width, [queries, kv, kv], block.bias), "out": Map([heads], width, block.has_out_bias)},
        tensors=_attention_tensors(block, [heads], [kv], size),
        state=dict.fromkeys(("keys", "values"), (0, [replace(kv, size=1)])),
        fields={"num_heads": heads.each(ranks), "num_kv_heads": kv.each(ranks), "head_dim": size},
        spout=[kv, kv],
        norms=_attention_norms(block),
    )


def _attention_by_head(block: AttentionSpec, width: int, ranks: int) -> Split:
    """Each rank takes an equal share of the global heads, and of the windowed ones, so that all ranks work alike."""
    size, group = block.head_size(width), block.num_heads // block.kv_heads
    global_kv = Run("global_kv_heads", block.global_kv_heads)
    local_kv = Run("num_kv_heads - global_kv_heads", block.kv_heads - block.global_kv_heads)

    def runs(entries: int) -> list[Run]:
        """An axis with this many entries for each key and value head."""
        return [replace(global_kv, size=entries), replace(local_kv, size=entries)]

    kv, heads = runs(size), runs(group * size)
    queries = runs(2 * group * size) if block.output_gate else heads
    own_kv_heads = global_kv.each(ranks) + local_kv.each(ranks)
    return Split(
        maps={"qkv": Map(width, queries + kv + kv, block.bias), "out": Map(heads, width, block.has_out_bias)},
        tensors=_attention_tensors(block, heads, kv, size),
        state={
            "keys": (0, [local_kv]),
            "values": (0, [local_kv]),
            "global_keys": (0, [global_kv]),
            "global_values": (0, [global_kv]),
        },
        fields={
            "num_heads": group * own_kv_heads,
            "num_kv_heads": own_kv_heads,
            "global_kv_heads": global_kv.each(ranks),
            "head_dim": size,
        },
        spout=kv + kv,
        norms=_attention_norms(block),
    )


def _attention_tensors(
    block: AttentionSpec, heads: Sequence[Run], kv: Sequence[Run], size: int
) -> dict[str, Sequence[Axis]]:
    """`heads` and `kv` are the channels of the query heads and of the key heads, each of which has `size`."""
    tensors: dict[str, Sequence[Axis]] = {}
    if block.qk_norm_across_heads:
        tensors |= {"q_norm.weight": (heads,), "k_norm.weight": (kv,)}
    if block.sink_logits:
        tensors["sink_logits"] = ([replace(run, size=run.size // size) for run in heads],)
    return tensors


def _attention_norms(block: AttentionSpec) -> dict[str, int]:
    return {"q_norm": 1, "k_norm": 1} if block.qk_norm_across_heads else {}


@register_split("mla")
def _mla(block: MLASpec, width: int, ranks: int) -> Split:
    """Every head reads all of the latent cache, so each rank computes and holds the whole of it."""
    heads = Run("num_heads", block.num_heads)
    maps = {
        "q_proj": Map(block.q_rank or width, [replace(heads, size=block.key_size)]),
        "kv_down": Map(width, block.entry_size, block.bias),
        "out": Map([replace(heads, size=block.value_size)], width, block.bias),
    }
    if block.q_rank:
        maps["q_down"] = Map(width, block.q_rank, block.bias)
    return Split(
        maps,
        tensors={"kv_up": ([replace(heads, size=block.head_dim + block.value_size)], block.kv_rank)},
        fields={"num_heads": heads.each(ranks)},
    )


def _convolution(taps: int, channels: Sequence[Run], bias: bool) -> dict[str, Sequence[Axis]]:
    tensors: dict[str, Sequence[Axis]] = {"conv_weight": (taps, channels)}
    if bias:
        tensors["conv_bias"] = (channels,)
    return tensors


@register_split("mamba")
def _mamba(block: MambaSpec, width: int, ranks: int) -> Split:
    inner, rank = [Run("expand * hidden_size", block.expand * width)], block.rank(width)
    return Split(
        maps={
            "in_proj": Map(width, inner * 2, block.bias),
            "x_proj": Map(inner, rank + 2 * block.state_size),  # all-reduced, so the inner norms see whole vectors
            "dt_proj": Map(rank, inner),
            "out_proj": Map(inner, width, block.bias),
        },
        tensors=_convolution(block.conv_size, inner, block.conv_bias)
        | {"dt_bias": (inner,), "A_log": (block.state_size, inner), "D": (inner,)},
        state={"conv": (1, inner), "ssm": (1, inner)},
    )


@register_split("mamba2")
def _mamba2(block: Mamba2Spec, width: int, ranks: int) -> Split:
    heads, groups = Run("num_heads", block.num_heads), Run("num_groups", block.num_groups, block.state_size, "if_fewer")
    inner = replace(heads, size=block.head_size(width))
    mixed, has_norm = [inner, groups, groups], block.output_norm != "none"
    return Split(
        maps={"in_proj": Map(width, [inner, *mixed, heads], block.bias), "out_proj": Map([inner], width, block.bias)},
        tensors=_convolution(block.conv_size, mixed, block.conv_bias)
        | dict.fromkeys(("dt_bias", "A_log", "D"), ([heads],))
        | ({"norm.weight": ([inner],)} if has_norm else {}),
        state={"conv": (1, mixed), "ssm": (0, [heads])},
        fields={"num_heads": heads.each(ranks), "num_groups": groups.each(ranks), "head_dim": inner.size},
        norms={"norm": block.num_groups if block.grouped_norm else 1} if has_norm else {},
    )


@register_split("gated_delta")
def _gated_delta(block: GatedDeltaSpec, width: int, ranks: int) -> Split:
    heads, keys = Run("num_heads", block.num_heads), Run("num_key_heads", block.key_heads, block.head_dim)
    values = replace(heads, size=block.value_size)
    vectors = replace(keys, size=(block.conv_channels + block.channels) // block.key_heads)
    return Split(
        maps={"in_proj": Map(width, [vectors, replace(heads, size=2)]), "out_proj": Map([values], width)},
        tensors=_convolution(block.conv_size, [keys, keys, values], False)
        | dict.fromkeys(("dt_bias", "A_log"), ([heads],)),
        state={"conv": (1, [keys, keys, values]), "memory": (0, [heads])},
        fields={"num_heads": heads.each(ranks), "num_key_heads": keys.each(ranks)},
    )


@register_split("kda")
def _kda(block: KDASpec, width: int, ranks: int) -> Split:
    heads = Run("num_heads", block.num_heads)
    channels, low_rank = [replace(heads, size=block.head_dim)], Run("gate_rank", 1, 2 * block.rank, "if_fewer")
    return Split(
        maps={
            "in_proj": Map(width, [*channels * 3, heads, low_rank]),
            "dt_proj": Map(block.rank, channels),
            "gate_proj": Map(block.rank, channels),
            "out_proj": Map(channels, width),
        },
        tensors=_convolution(block.conv_size, channels * 3, False) | {"dt_bias": (channels,), "A_log": ([heads],)},
        state={"conv": (1, channels * 3), "memory": (0, [heads])},
        fields={"num_heads": heads.each(ranks)},
    )


@register_split("short_conv")
def _short_conv(block: ShortConvSpec, width: int, ranks: int) -> Split:
    channels = [Run("hidden_size", width)]
    return Split(
        maps={"in_proj": Map(width, channels * 3, block.bias), "out_proj": Map(channels, width, block.bias)},
        tensors=_convolution(block.conv_size, channels, block.bias),
        state={"conv": (1, channels)},
    )


def _feed_forward(block: FeedForwardSpec, width: int, name: str, count: int | None = None) -> dict[str, Map]:
    inner = [Run(name, block.intermediate_size)]
    experts = None if count is None else [Run("num_experts", count, by="expert_parallel")]
    return {
        "up": Map(width, inner * 2 if block.gated else inner, block.bias, experts),
        "down": Map(inner, width, block.bias, experts),
    }


@register_split("mlp", "ext")
def _mlp(block: FeedForwardSpec, width: int, ranks: int) -> Split:
    return Split(_feed_forward(block, width, "intermediate_size"))


@register_split("moe")
def _moe(block: MoESpec, width: int, ranks: int) -> Split:
    maps = _feed_forward(block, block.expert_width(width), "intermediate_size", block.num_experts)
    if shared := block.shared_expert:
        maps |= {f"shared.{name}": linear for name, linear in _feed_forward(shared, width, "shared_size").items()}
    if latent := block.latent_size:
        maps["to_latent"] = Map(width, latent, block.shared_bias)
        maps["from_latent"] = Map(latent, width, block.shared_bias)
    return Split(maps, experts_summed_before="from_latent")  # one vector a token is less to all-reduce


@register_split("switch")
def _switch(block: SwitchSpec, width: int, ranks: int) -> Split:
    bypass = {"bypass": Map(width, width)} if block.soft_bypass else {}
    return Split(_feed_forward(block, width, "intermediate_size", block.num_experts) | bypass)
