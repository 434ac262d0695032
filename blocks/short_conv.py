"""The gated short convolution: `out(c * conv(b * u))`, where b, c and u are projections of the input."""

from torch import Tensor

from blockloom.specs.kinds import ShortConvSpec

from .contract import Context, State, register_block
from .convolved import Convolved
from .linear import Linear


@register_block(ShortConvSpec)
class ShortConv(Convolved):
    def __init__(self, spec: ShortConvSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        self.in_proj = Linear(width, 3 * width, spec.bias)
        self.add_convolution(width, spec.bias)
        self.out_proj = Linear(width, width, spec.bias)

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        b, c, u = self.in_proj(x).chunk(3, dim=-1)
        return self.out_proj(c * self.convolve(b * u, state, context))
