"""The specs of the dense and routed feed-forward blocks."""

from collections.abc import Mapping
from typing import Literal

from ..base import Activation, DtypeName, Flag, Rate, Size, Weight, linear_size
from ..block import BlockSpec, StateSpec, register_spec


class FeedForwardSpec(BlockSpec):
    """The settings of one MLP, whether it stands alone or is an expert."""

    slot = "ffn"

    intermediate_size: Size
    """The width between the two projections."""
    activation: Activation = "silu"
    """The non-linearity."""
    gated: Flag = True
    """Multiply the activation by a second projection, as in SwiGLU."""
    bias: Flag = False
    """Biases on the projections."""
    dropout: Rate = 0.0
    """Dropout after the activation, in training."""

    def mlp_parameters(self, width: int) -> int:
        up = linear_size(width, self.intermediate_size * (1 + self.gated), self.bias)
        return up + linear_size(self.intermediate_size, width, self.bias)

    def parameters(self, width: int) -> int:
        return self.mlp_parameters(width)


@register_spec
class MLPSpec(FeedForwardSpec):
    """A gated or plain MLP."""

    kind: Literal["mlp"] = "mlp"


@register_spec
class ExtSpec(FeedForwardSpec):
    """An extra dense layer, of the sort appended to a trained model: a plain MLP with biases."""

    kind: Literal["ext"] = "ext"
    gated: Flag = False
    """Multiply the activation by a second projection, as in SwiGLU."""
    bias: Flag = True
    """Biases on the projections."""
    positions: Flag = True
    """In a model with `learned_positions`, add a second table of them before the first ext layer."""

    @property
    def adds_positions(self) -> bool:
        return self.positions


class RoutedSpec(FeedForwardSpec):
    """Experts behind a softmax router."""

    num_experts: Size
    """Experts in the block."""
    router_bias: Flag = False
    """A bias on the router."""
    router_jitter: Rate = 0.0
    """In training, the router's input is scaled by uniform noise within 1 ± this."""
    router_dtype: DtypeName = "float32"
    """The precision that the router's input and logits are rounded to. Its softmax is never below float32."""
    balance_loss_weight: Weight = 0.0
    """The weight of the load-balancing loss in `loss`."""
    z_loss_weight: Weight = 0.0
    """The weight of the router z-loss in `loss`."""

    @property
    def experts_per_token(self) -> int:
        raise NotImplementedError

    def parameters(self, width: int) -> int:
        return self.num_experts * self.mlp_parameters(width) + linear_size(width, self.num_experts, self.router_bias)

    def active_parameters(self, width: int) -> int:
        return self.parameters(width) - (self.num_experts - self.experts_per_token) * self.mlp_parameters(width)


@register_spec
class MoESpec(RoutedSpec):
    """A top-k mixture of experts."""

    kind: Literal["moe"] = "moe"
    top_k: Size = 2
    """The experts that each token visits."""
    renormalize: Flag = False
    """Scale the chosen experts' weights to sum to one. Mixtral does, Jamba doesn't."""

    @property
    def experts_per_token(self) -> int:
        return self.top_k

    def check(self, width: int) -> None:
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k ({self.top_k}) is more than num_experts ({self.num_experts})")


@register_spec
class SwitchSpec(RoutedSpec):
    """Top-1 experts of limited capacity, with a soft bypass: `p * expert(x) + tanh(W x)`."""

    kind: Literal["switch"] = "switch"
    activation: Activation = "relu"
    """The non-linearity."""
    gated: Flag = False
    """Multiply the activation by a second projection, as in SwiGLU."""
    expert_capacity: Size | None = None
    """The tokens of one row that an expert serves, earliest first; no limit if unset. Generated tokens are exempt."""
    overflow: Literal["identity", "zero"] = "identity"
    """What stands in for the expert when it is full: its input (GPTSAN), or zero (the Switch paper)."""
    soft_bypass: Flag = True
    """Add `tanh(W x)`."""

    @property
    def experts_per_token(self) -> int:
        return 1

    def parameters(self, width: int) -> int:
        return super().parameters(width) + self.soft_bypass * linear_size(width, width)

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        return {"load": StateSpec((self.num_experts,), "int64")} if self.expert_capacity else {}
