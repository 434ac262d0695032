"""The specs of the dense and routed feed-forward blocks."""

from collections.abc import Iterator, Mapping
from typing import Literal

from ..base import Activation, DtypeName, Flag, Length, Positive, Rate, Size, Weight, linear_size, omitted_at
from ..block import BlockSpec, StateSpec, register_spec
from ..problems import Problem, conflict, must_divide

ACTIVATION_FIELDS = ("activation", "activation_scale", "limit", "up_offset")


class FeedForwardSpec(BlockSpec):
    """The settings of one MLP, whether it stands alone or is an expert."""

    slot = "ffn"

    intermediate_size: Size
    """The width between the two projections."""
    activation: Activation = "silu"
    """The non-linearity between the projections."""
    gated: Flag = True
    """Multiply the activation by a second projection, as in SwiGLU."""
    bias: Flag = False
    """Biases on the projections."""
    dropout: Rate = 0.0
    """Dropout after the activation, in training."""
    activation_scale: Positive = omitted_at(1.0)
    """Multiplies the activation's input."""
    limit: Positive | None = omitted_at(None)
    """Caps the activation's input at this, and keeps a `gated` block's second projection within ± this."""
    up_offset: Weight = omitted_at(0.0)
    """Added to a `gated` block's second projection, after the `limit`."""

    @property
    def has_plain_activation(self) -> bool:
        """Whether the first projection goes to the activation, and to the gating, unchanged."""
        return self.activation_scale == 1 and self.limit is None and self.up_offset == 0

    def mlp_parameters(self, width: int) -> int:
        up = linear_size(width, 2 * self.intermediate_size if self.gated else self.intermediate_size, self.bias)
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
    """Experts behind a router."""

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

    @property
    def scores_by_sigmoid(self) -> bool:
        return False

    @property
    def has_float32_router(self) -> bool:
        """Whether the router's weights stay in float32 in a 16-bit model."""
        return False

    def float32_parameters(self, width: int) -> int:
        return linear_size(width, self.num_experts, self.router_bias) if self.has_float32_router else 0

    def expert_width(self, width: int) -> int:
        """The size of an expert's input and output."""
        return width

    def parameters(self, width: int) -> int:
        experts = self.num_experts * self.mlp_parameters(self.expert_width(width))
        return experts + linear_size(width, self.num_experts, self.router_bias)

    def active_parameters(self, width: int) -> int:
        idle = self.num_experts - self.experts_per_token
        return self.parameters(width) - idle * self.mlp_parameters(self.expert_width(width))


@register_spec
class MoESpec(RoutedSpec):
    """A top-k mixture of experts."""

    kind: Literal["moe"] = "moe"
    top_k: Size = 2
    """The experts that each token visits."""
    renormalize: Flag = False
    """Scale the chosen experts' weights to sum to one. Mixtral does, Jamba doesn't."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """From the router's logits to the experts' weights. A softmax after the choice is `softmax` with `renormalize`."""
    selection_bias: Flag = False
    """Add a stored, untrained bias to the scores when choosing experts, but not when weighing them."""
    expert_groups: Size = 1
    """Equal runs of experts, each ranked by the sum of its two best scores."""
    top_groups: Size | None = None
    """The best groups, among which a token chooses its experts; all if unset."""
    routed_scale: Positive = 1.0
    """Multiplies the chosen experts' weights, after any renormalising."""
    shared_size: Size | None = None
    """The intermediate size of one more expert, which every token visits. For several, give the sum of their sizes."""
    shared_gate: Flag = False
    """Multiply the shared expert by the sigmoid of a projection to one number."""
    latent_size: Size | None = None
    """The routed experts work at this width, between two projections that they share."""
    shared_bias: Flag = False
    """Biases on the shared expert and on the latent projections."""

    @property
    def scores_by_sigmoid(self) -> bool:
        return self.scoring == "sigmoid"

    @property
    def has_float32_router(self) -> bool:
        return self.selection_bias  # 16 bits would round away the score differences that this bias corrects

    @property
    def shared_expert(self) -> MLPSpec | None:
        if self.shared_size is None:
            return None
        alike = self.model_dump(include={*ACTIVATION_FIELDS, "gated", "dropout"})
        return MLPSpec(intermediate_size=self.shared_size, bias=self.shared_bias, **alike)

    def expert_width(self, width: int) -> int:
        return self.latent_size or width

    @property
    def experts_per_token(self) -> int:
        return self.top_k

    def conflicts(self, width: int) -> Iterator[Problem]:
        top_k, experts, groups = self.top_k, self.num_experts, self.top_groups or self.expert_groups
        if top_k > experts:
            fix = f"lower top_k to {experts} or less, or add experts"
            yield conflict("top_k num_experts", f"top_k ({top_k}) is more than num_experts ({experts})", fix)
        if experts % self.expert_groups:
            yield must_divide("expert_groups", self.expert_groups, "num_experts", experts)
        elif experts >= top_k > (eligible := groups * experts // self.expert_groups):
            message = f"top_k ({top_k}) is more than the {eligible} experts in top_groups ({groups})"
            yield conflict("top_k top_groups expert_groups num_experts", message, "lower top_k, or raise top_groups")
        if groups > self.expert_groups:
            message = f"top_groups ({groups}) is more than expert_groups ({self.expert_groups})"
            yield conflict("top_groups expert_groups", message, f"lower top_groups to {self.expert_groups} or less")
        if self.shared_gate and self.shared_size is None:
            yield conflict("shared_gate shared_size", "shared_gate belongs to a shared expert", "set shared_size too")

    def parameters(self, width: int) -> int:
        count = super().parameters(width)
        if shared := self.shared_expert:
            count += shared.parameters(width) + (width if self.shared_gate else 0)
        if latent := self.latent_size:
            count += linear_size(width, latent, self.shared_bias) + linear_size(latent, width, self.shared_bias)
        return count


@register_spec
class SwitchSpec(RoutedSpec):
    """Top-1 experts of limited capacity, with a soft bypass: `p * expert(x) + tanh(W x)`."""

    kind: Literal["switch"] = "switch"
    activation: Activation = "relu"
    """The non-linearity between the projections."""
    gated: Flag = False
    """Multiply the activation by a second projection, as in SwiGLU."""
    expert_capacity: Length | None = None
    """The tokens of one row that an expert serves, earliest first; no limit if unset. Generated tokens are exempt."""
    overflow: Literal["identity", "zero"] = "identity"
    """What stands in for the expert when it is full: its input (GPTSAN), or zero (the Switch paper)."""
    soft_bypass: Flag = True
    """Add `tanh(W x)`."""

    @property
    def experts_per_token(self) -> int:
        return 1

    @property
    def reads_in_prompt(self) -> bool:
        return self.expert_capacity is not None

    def parameters(self, width: int) -> int:
        return super().parameters(width) + (linear_size(width, width) if self.soft_bypass else 0)

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        return {"load": StateSpec((self.num_experts,), "int64")} if self.expert_capacity else {}
