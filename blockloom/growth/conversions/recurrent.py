"""From attention to Gated DeltaNet, KDA and Mamba-2.

Copied projections alone do more harm than a block that outputs zero. So the start is calibrated: each head begins as
a decaying average of its teacher's values, over the distance at which the teacher attends, and the output projection
is fitted to the teacher's output.

Shapes: W hidden size. A projection is held as rows [..., W + 1], whose last column is the bias.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor

from blockloom.blocks import KDA, Attention, GatedDelta, Mamba2
from blockloom.specs import BlockSpec, ModelSpec
from blockloom.specs.kinds import AttentionSpec
from blockloom.specs.kinds.mamba2 import ProjectionScales

from ..fitting import fit_linear, inputs_of, least_squares, with_ones
from ..registry import Conversion, register_conversion
from .heads import assign_rows, mean_attention_weights, split_heads

# Queries and keys get a mean that keeps their products positive after the SiLU, as softmax weights are.
_QK_MEAN, _QK_STD = 1.5, 1.5
_VALUE_STD = 0.25  # small, so that the SiLU after the convolution is nearly linear
_GATE_MEAN = 2.0  # where the gate's SiLU is nearly linear
_BETA_LOGIT = -3.0  # a token overwrites 5% of what the memory holds for its key
_CONV_NOISE = 0.02  # the share of the convolution's fresh weights that stays, so that repeated channels can diverge


@register_conversion("attention", "gated_delta")
@register_conversion("attention", "kda")
@register_conversion("attention", "mamba2")
def to_recurrent(old: AttentionSpec, new: BlockSpec, model: ModelSpec) -> Conversion:
    fills: dict[str, Callable[..., None]] = {"gated_delta": _to_gated_delta, "kda": _to_kda, "mamba2": _to_mamba2}
    return Conversion(
        fills[new.kind], "from attention", [f"{new.kind} approximates the attention it replaces"], calibrated=True
    )


@dataclass
class _Start:
    """The projections and decays of a recurrent block, in its own sizes."""

    queries: Tensor  # [key channels, W + 1]
    keys: Tensor
    values: Tensor  # [value channels, W + 1]
    gates: Tensor
    decay_rates: Tensor  # [heads]; each token multiplies the memory by exp(-rate)


def _to_gated_delta(source: Attention, target: GatedDelta, inputs: Tensor) -> None:
    spec = target.spec
    attended = inputs_of(source.out, source, inputs)
    start = _calibrate(source, inputs, attended, spec.num_heads, spec.key_heads * spec.head_dim, spec.channels)
    time_steps = start.keys.new_zeros(spec.num_heads, start.keys.shape[1])
    betas = time_steps.clone()
    betas[:, -1] = _BETA_LOGIT

    def by_key_head(*parts: Tensor) -> Tensor:
        return torch.cat([rearrange(rows, "(g n) w -> g n w", g=spec.key_heads) for rows in parts], 1).flatten(0, 1)

    vectors = by_key_head(start.queries, start.keys, start.values, start.gates)
    assign_rows(target.in_proj, torch.cat([vectors, by_key_head(betas, time_steps)]), inputs)
    _set_decay(target, start.decay_rates, steps=start.decay_rates)
    _finish(source, target, inputs, attended)


def _to_kda(source: Attention, target: KDA, inputs: Tensor) -> None:
    """The decays and the gate start as constants: the first of their low-rank projections is fresh, the second zero."""
    spec = target.spec
    attended = inputs_of(source.out, source, inputs)
    start = _calibrate(source, inputs, attended, spec.num_heads, spec.channels, spec.channels)
    betas = start.keys.new_zeros(spec.num_heads, start.keys.shape[1])
    betas[:, -1] = _BETA_LOGIT
    fresh = F.pad(target.in_proj.values()[-2 * spec.rank :], (0, 1))
    assign_rows(target.in_proj, torch.cat([start.queries, start.keys, start.values, betas, fresh]), inputs)
    target.dt_proj.weight.zero_()
    target.gate_proj.weight.zero_()
    _set_decay(target, start.decay_rates, steps=start.decay_rates)
    _finish(source, target, inputs, attended)


def _to_mamba2(source: Attention, target: Mamba2, inputs: Tensor) -> None:
    """Mamba-2's C, B and input play the parts of the query, the key and the value."""
    spec = target.spec
    attended = inputs_of(source.out, source, inputs)
    key_channels, value_channels = spec.num_groups * spec.state_size, spec.channels(inputs.shape[-1])
    start = _calibrate(source, inputs, attended, spec.num_heads, key_channels, value_channels)
    time_steps = start.keys.new_zeros(spec.num_heads, start.keys.shape[1])
    scales = spec.projection_scales or ProjectionScales()
    parts = [start.gates / scales.gate, start.values / scales.u, start.keys / scales.b, start.queries / scales.c]
    assign_rows(target.in_proj, torch.cat([*parts, time_steps]), inputs)
    # The step also scales what a token writes. With this one, each head's weights over the past sum to about one.
    steps = (start.decay_rates / spec.state_size).clamp(spec.min_step, spec.max_step)
    _set_decay(target, start.decay_rates, steps)
    target.D.zero_()
    _finish(source, target, inputs, attended)


def _calibrate(
    source: Attention, inputs: Tensor, attended: Tensor, num_heads: int, key_channels: int, value_channels: int
) -> _Start:
    """`attended` is what the source's output projection receives for `inputs`."""
    heads = split_heads(source)
    tokens = with_ones(inputs[:, 1:]).flatten(0, 1)  # a row's first token is an outlier in most trained models
    queries, keys = (
        _resized(_standardized(rows, tokens), key_channels) * _QK_STD for rows in (heads.queries, heads.keys)
    )
    queries[:, -1] += _QK_MEAN
    keys[:, -1] += _QK_MEAN
    # An average of these values has the mean of the teacher's output, to which the first token adds much.
    mean = rearrange(attended.mean((0, 1)), "(h d) -> h d", h=source.heads)
    values = _resized(_standardized(heads.values, tokens, mean), value_channels) * _VALUE_STD

    # The head of the source that each value channel comes from.
    teachers = _source_channels(attended.shape[-1], value_channels, inputs.device) // source.head_size
    distances = reduce(_attention_distances(source, inputs)[teachers], "(h p) -> h", "mean", h=num_heads)
    decay_rates = torch.log1p(1 / distances)  # the decay whose weights have that mean distance
    return _Start(queries, keys, values, _gates(source, inputs, attended)[teachers], decay_rates)


def _attention_distances(source: Attention, inputs: Tensor) -> Tensor:
    """How many tokens back each head looks, [H].

    It is a geometric mean, because the thin tail of far tokens would decide an arithmetic one. The first token is
    left out: heads attend to it in order to read nothing.
    """
    weights = mean_attention_weights(source, inputs)[:, 1:, 1:]
    position = torch.arange(weights.shape[-1], device=weights.device)
    log_distance = (position.unsqueeze(1) - position).clamp(min=0).log1p()
    mean = (weights * log_distance).sum((1, 2)) / weights.sum((1, 2)).clamp(min=1e-20)
    return mean.expm1().clamp(min=0.1)


def _gates(source: Attention, inputs: Tensor, attended: Tensor) -> Tensor:
    """For each head, a row that predicts the size of its output, which the recurrent block's norm would erase."""
    by_head = rearrange(attended - attended.mean((0, 1)), "b t (h d) -> b t h d", h=source.heads)
    size = by_head.norm(dim=-1)
    weight = least_squares(inputs, size / size.mean((0, 1)).clamp(min=1e-20) - 1)
    return _GATE_MEAN * with_ones(weight)


def _standardized(rows: Tensor, tokens: Tensor, mean: Tensor | float = 0) -> Tensor:
    """Shift rows [H, d, W + 1] to give `tokens` this mean, and scale each head to variance 1: [H * d, W + 1]."""
    rows = rows.clone()
    rows[..., -1] -= rows @ tokens.mean(0)
    std = (rows @ tokens.T).square().mean((1, 2), keepdim=True).sqrt()
    rows[..., -1] += mean
    return (rows / std.clamp(min=1e-6)).flatten(0, 1)


def _source_channels(available: int, wanted: int, device: torch.device) -> Tensor:
    """The source's channel for each of the target's: in order and evenly spaced, so some are skipped or repeated."""
    return torch.arange(wanted, device=device) * available // wanted


def _resized(rows: Tensor, wanted: int) -> Tensor:
    """A repeated row is negated, since `silu(x) - silu(-x)` gives back x."""
    channels = _source_channels(len(rows), wanted, rows.device)
    resized = rows[channels]
    resized[1:][channels[1:] == channels[:-1]] *= -1
    return resized


def _set_decay(target: GatedDelta | KDA | Mamba2, rates: Tensor, steps: Tensor) -> None:
    """The blocks decay at the rate `exp(A_log) * softplus(dt_bias)`, whose second factor is the time step."""
    biases = steps + torch.log(-torch.expm1(-steps))  # the inverse of the softplus
    target.dt_bias.view(len(steps), -1).copy_(biases.unsqueeze(1))  # KDA has one for each channel of a head
    target.A_log.copy_((rates / steps).log())


def _finish(source: Attention, target: GatedDelta | KDA | Mamba2, inputs: Tensor, attended: Tensor) -> None:
    """Make the convolution pass on the current token, copy the output projection, and then fit it."""
    target.conv_weight.mul_(_CONV_NOISE)
    target.conv_weight[-1] += 1

    features = inputs_of(target.out_proj, target, inputs)
    channels = _source_channels(attended.shape[-1], features.shape[-1], inputs.device)
    # Each column is scaled by the regression of the teacher's channel on its copy, and shared among repeats.
    slope = (attended[..., channels] * features).mean((0, 1)) / features.square().mean((0, 1)).clamp(min=1e-20)
    repeats = channels.bincount()[channels]
    target.out_proj.weight.copy_(source.out.weight[:, channels] * slope / repeats)
    fit_linear(target.out_proj, features, source.out(attended))
