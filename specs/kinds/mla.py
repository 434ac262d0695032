"""The spec of multi-head latent attention."""

from collections.abc import Iterator, Mapping
from typing import Literal

from ..base import Flag, Index, Positive, Rate, Size, linear_size
from ..block import BlockSpec, StateSpec, register_spec
from ..problems import Problem, conflict
from .attention import OptionalRope


@register_spec
class MLASpec(BlockSpec):
    """Multi-head latent attention: every head's keys and values come from one cached vector for each token."""

    slot = "mixer"

    kind: Literal["mla"] = "mla"
    num_heads: Size
    """Heads, each with its own query, key and value."""
    kv_rank: Size = 512
    """The size of the latent vector that keys and values are projected from."""
    q_rank: Size | None = None
    """The size of a latent vector for the queries. Unset, they are projected from the input directly."""
    head_dim: Size = 128
    """The part of each query and key that is never rotated."""
    rope_dim: Index = 64
    """The rest of each query and key, which `rope` rotates. All heads share this part of the key, and it is cached."""
    value_dim: Size | None = None
    """The size of a value; `head_dim` if unset."""
    rope: OptionalRope = None
    """Rotary positions: `true`, or their settings. Unset, the block knows no positions."""
    bias: Flag = False
    """Biases on the projections to the latent vectors, and on the output projection."""
    scale: Positive | None = None
    """What multiplies the scores; one over the root of `head_dim + rope_dim` if unset."""
    latent_norm_eps: Positive | None = None
    """Added to the variance in the RMS norms of the latent vectors; `norm.eps` if unset."""
    dropout: Rate = 0.0
    """Dropout on the attention weights, in training."""

    @property
    def key_size(self) -> int:
        return self.head_dim + self.rope_dim

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def entry_size(self) -> int:
        """What the cache holds for each token."""
        return self.kv_rank + self.rope_dim

    @property
    def reads_prefix(self) -> bool:
        return True

    @property
    def maskable_heads(self) -> int:
        return self.num_heads

    def conflicts(self, width: int) -> Iterator[Problem]:
        if self.rope and ((rotated := self.rope.rotated(self.rope_dim)) % 2 or not rotated):
            what = "rope_dim" if self.rope.fraction == 1 else "rope_dim times rope.fraction"
            message = f"rotary positions need an even {what}, of at least 2, not {rotated}"
            yield conflict("rope_dim rope", message, "change rope_dim")

    def parameters(self, width: int) -> int:
        queries = linear_size(self.q_rank or width, self.num_heads * self.key_size)
        if self.q_rank:
            queries += linear_size(width, self.q_rank, self.bias) + self.q_rank  # with its norm
        latent = linear_size(width, self.entry_size, self.bias) + self.kv_rank
        keys_and_values = linear_size(self.kv_rank, self.num_heads * (self.head_dim + self.value_size))
        return queries + latent + keys_and_values + linear_size(self.num_heads * self.value_size, width, self.bias)

    def flops(self, width: int, context: int) -> int:
        # In decoding, each head scores the whole of every entry, and sums their latent vectors.
        return super().flops(width, context) + 2 * self.num_heads * context * (self.entry_size + self.kv_rank)

    def state(self, width: int, max_length: int) -> Mapping[str, StateSpec]:
        return {"latents": StateSpec((1, max_length, self.entry_size), "weights", token_axis=1)}

    def spout_size(self, width: int) -> int:
        return self.entry_size
