"""A block kind from outside the package: causal linear attention (Katharopoulos et al., 2020).

Importing this file, or installing the folder that holds it, makes `kind: linear_attention` valid in every spec.
"""

from collections.abc import Mapping
from typing import Literal

import torch.nn.functional as F
from einops import einsum, rearrange
from torch import Tensor

from blockloom.blocks import Block, Context, Linear, State, register_block
from blockloom.specs import BlockSpec, StateSpec
from blockloom.specs.base import Size


class LinearAttentionSpec(BlockSpec):
    """Attention with `elu(x) + 1` in place of the softmax, so that the past fits in one matrix for each head."""

    slot = "mixer"

    kind: Literal["linear_attention"] = "linear_attention"
    num_heads: Size
    """Heads, which share the hidden size evenly."""

    def check(self, width: int) -> None:
        if width % self.num_heads:
            raise ValueError(f"num_heads ({self.num_heads}) must divide hidden_size ({width})")

    def parameters(self, width: int) -> int:
        return 4 * width * width

    def flops(self, width: int, context: int) -> int:
        return super().flops(width, context) + 4 * width * width // self.num_heads

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        size = width // self.num_heads
        return {"memory": StateSpec((self.num_heads, size, size + 1), "float32")}


@register_block(LinearAttentionSpec)
class LinearAttention(Block):
    def __init__(self, spec: LinearAttentionSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        self.qkv, self.out = Linear(width, 3 * width), Linear(width, width)

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        memory = state["memory"].clone()  # a copy, because the gradient needs it as it is now
        q, k, v = rearrange(self.qkv(x).to(memory.dtype), "b t (n h d) -> n b h t d", n=3, h=self.spec.num_heads)
        q, k = F.elu(q) + 1, (F.elu(k) + 1) * context.mask[:, None, :, None]  # a pad's key is zero, so it adds nothing
        v = F.pad(v, (0, 1), value=1)  # the extra column sums the weights
        y = q @ memory + (q @ k.mT).tril() @ v
        state["memory"].add_(einsum(k, v, "b h t d, b h t e -> b h d e").detach())
        y = y[..., :-1] / (y[..., -1:] + 1e-6)
        return self.out(rearrange(y, "b h t d -> b t (h d)").to(x.dtype))
