"""The settings and tensor names of the recurrent blocks, which several families hold under different prefixes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from ..kinds import GatedDeltaSpec
from ..model import ModelSpec
from .family import Data, Setting
from .fields import whole
from .layers import first
from .tensors import Part, TensorTable


def convolved_tensors(kind: str, module: str, *same: str, convolution: str = "conv1d") -> TensorTable:
    """A block with a convolution between two projections. `same` lists the other tensors that keep our names."""
    return {
        f"{kind}.conv_weight": Part(f"{module}.{convolution}.weight", layout="tap channel -> channel 1 tap"),
        f"{kind}.conv_bias": f"{module}.{convolution}.bias",
        **{f"{kind}.{name}": f"{module}.{name}" for name in ("in_proj", "out_proj", *same)},
    }


def qkv_convolutions(
    module: str, keys: Callable[[Any], int] = lambda block: 1, values: Callable[[Any], int] = lambda block: 1
) -> tuple[Part, ...]:
    """Our one convolution as three. `keys` gives the share of the queries and of the keys, and `values` the rest."""
    return tuple(
        Part(f"{module}.{name}_conv1d.weight", share, layout="channel tap -> channel 1 tap", transposed=True)
        for name, share in {"q": keys, "k": keys, "v": values}.items()
    )


def mamba_tensors(module: str) -> TensorTable:
    return {
        **convolved_tensors("mamba", module, "x_proj", "dt_proj", "D"),
        "mamba.dt_bias": f"{module}.dt_proj.bias",
        "mamba.A_log": Part(f"{module}.A_log", layout="state channel -> channel state"),
    }


def mamba2_tensors(module: str) -> TensorTable:
    return convolved_tensors("mamba2", module, "dt_bias", "A_log", "D", "norm")


def delta_rows(*names: str) -> Callable[[GatedDeltaSpec], list[range]]:
    """The rows of Gated DeltaNet's `in_proj` that hold the named projections, each in the order of its heads.

    The names are q, k, v, gate, beta and step.
    """

    def rows(block: GatedDeltaSpec) -> list[range]:
        values, heads = block.channels // block.key_heads, block.num_heads // block.key_heads
        vectors = {"q": block.head_dim, "k": block.head_dim, "v": values, "gate": values}
        found: dict[str, list[range]] = defaultdict(list)
        start = 0
        for section in vectors, {"beta": heads, "step": heads}:
            for _ in range(block.key_heads):
                for name, size in section.items():
                    found[name].append(range(start, start + size))
                    start += size
        return [each for name in names for each in found[name]]

    return rows


DELTA_SETTINGS = (
    Setting("linear_num_value_heads", 32, "blocks.delta.num_heads"),
    Setting("linear_num_key_heads", 16, "blocks.delta.num_key_heads"),
    Setting("linear_key_head_dim", 128, "blocks.delta.head_dim"),
    Setting("linear_value_head_dim", 128, "blocks.delta.value_dim"),
    Setting("linear_conv_kernel_dim", 4, "blocks.delta.conv_size"),
)

# As state-spaces' models name them, and as Jamba and its descendants do.
PLAIN_SSM_SETTINGS = (
    Setting("conv_kernel", 4, "blocks.ssm.conv_size"),
    Setting("use_conv_bias", True, "blocks.ssm.conv_bias"),
    Setting("use_bias", False, "blocks.ssm.bias"),
)
PREFIXED_SSM_SETTINGS = (
    Setting("mamba_d_state", 16, "blocks.ssm.state_size"),
    Setting("mamba_d_conv", 4, "blocks.ssm.conv_size"),
    Setting("mamba_expand", 2, "blocks.ssm.expand"),
    Setting("mamba_conv_bias", True, "blocks.ssm.conv_bias"),
    Setting("mamba_proj_bias", False, "blocks.ssm.bias"),
)
PREFIXED_MAMBA2_SETTINGS = (
    *PREFIXED_SSM_SETTINGS,
    Setting("mamba_n_heads", 128, "blocks.ssm.num_heads"),
    Setting("mamba_n_groups", 1, "blocks.ssm.num_groups"),
)
PREFIXED_MAMBA2_DEFAULTS = {"mamba_d_state": 256, "mamba_d_head": "auto"}

_PREFIXED_SIZES = ("mamba_expand", "mamba_n_heads", "mamba_d_head")


def read_step_limit(config: Data, data: Data) -> None:
    limit = config.get("time_step_limit") or (0.0, math.inf)
    if not isinstance(limit, list | tuple) or len(limit) != 2:
        raise ValueError(f"time_step_limit must be a pair of numbers, not {limit!r:.60}")
    unlimited = limit[1] == math.inf or (isinstance(limit[1], Mapping) and limit[1] == {"__float__": "Infinity"})
    data["blocks"]["ssm"] |= {"min_step": limit[0], "max_step": None if unlimited else limit[1]}


def write_step_limit(spec: ModelSpec, config: Data) -> None:
    """Only when there is a limit, since plain JSON has no infinity."""
    if (ssm := first(spec, "mamba2")) and (ssm.min_step or ssm.max_step):
        config["time_step_limit"] = [ssm.min_step, ssm.max_step or math.inf]


def read_mamba2(config: Data, data: Data, sizes: tuple[str, str, str] = _PREFIXED_SIZES) -> None:
    """Check that heads * head size = expand * hidden size. `sizes` has the keys of expand, heads and head size."""
    expand, heads, head_dim = sizes
    channels = whole(config, expand) * whole(config, "hidden_size")
    if config[head_dim] != "auto" and whole(config, heads) * whole(config, head_dim) != channels:
        raise ValueError(f"{heads} * {head_dim} must equal {expand} * hidden_size, which is {channels}")
    read_step_limit(config, data)


def write_mamba2(spec: ModelSpec, config: Data, sizes: tuple[str, str, str] = _PREFIXED_SIZES) -> None:
    ssm, width = first(spec, "mamba2"), spec.hidden_size
    heads, channels = (ssm.num_heads, ssm.channels(width)) if ssm else (1, width)
    step = heads // math.gcd(heads, width)  # expand must be a multiple of this for the heads to divide the channels
    expand = step * max(1, round(channels / width / step))
    config |= dict(zip(sizes, (expand, heads, expand * width // heads), strict=True))
    write_step_limit(spec, config)
