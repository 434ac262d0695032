"""Adding a block's input in its last product, on a CPU."""

import pytest
import torch

from blockloom.blocks import ops
from blockloom.blocks.cpu import matmul_op, target
from blockloom.compile.fusion import fuse_residuals

pytestmark = pytest.mark.skipif(not target.SUPPORTED, reason="this processor runs the portable ops")


@pytest.mark.parametrize(
    ("block", "is_fused"),
    [
        (lambda x, weight: x + ops.project(x, weight), True),
        (lambda x, weight: x + ops.project(x, weight, epilogue=ops.Epilogue("relu")), True),
        (lambda x, weight: x + ops.project(x, weight, epilogue=ops.Epilogue(residual=x.sin())), False),
        (lambda x, weight: (x + (y := ops.project(x, weight))) * y, False),
        (lambda x, weight: x + ops.project(x, weight[:1]), False),
        (lambda x, weight: x + ops.project(x, weight).mul_(2), False),
        (lambda x, weight: x + ops.linear(x, weight), False),
    ],
)
@pytest.mark.parametrize("is_contiguous", [True, False])
def test_a_residual_joins_the_product_only_if_the_result_stays(block, is_fused, is_contiguous):
    inputs_added = []

    def backend(graph, inputs):
        fuse_residuals(graph)
        (last,) = (node.args[-1] for node in graph.graph.nodes if node.target is matmul_op.matmul)
        inputs_added.append(getattr(last, "op", None) == "placeholder")
        return graph

    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 8) if is_contiguous else torch.randn(3, 2, 8).transpose(0, 1), torch.randn(8, 8)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(block, backend=backend, fullgraph=True)(x, weight), block(x, weight))
    assert inputs_added == [is_fused and is_contiguous]
