"""A compiled engine says so when its attention cannot stop at the filled part of the cache."""

import pytest
from tiny import stack

import blockloom as bl
from blockloom.blocks.cpu import target
from blockloom.specs.kinds import AttentionSpec, MLASpec

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor has no kernels at all")


@pytest.mark.parametrize(
    ("block", "dtype", "backend", "warns"),
    [
        (AttentionSpec(num_heads=1, head_dim=512, sink_logits=True, score_cap=30), "bfloat16", "auto", False),
        (AttentionSpec(num_heads=1, head_dim=513), "bfloat16", "auto", True),
        (AttentionSpec(num_heads=1, head_dim=513), "bfloat16", "eager", False),
        (AttentionSpec(num_heads=1), "float64", "auto", True),
        (MLASpec(num_heads=1, kv_rank=960), "float32", "auto", False),
        (MLASpec(num_heads=1, kv_rank=961), "float32", "auto", True),
    ],
)
def test_attention_without_a_kernel_is_reported(recwarn, block, dtype, backend, warns):
    bl.Engine(bl.build(stack(block), dtype=dtype), max_batch_size=1, backend=backend)
    assert any("heads of only" in str(warning.message) for warning in recwarn) == warns
