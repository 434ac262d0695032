"""How many kernels a compiled decode step would launch on an H100, in bfloat16. No GPU is needed."""

import pytest
import torch
from launch_counts import decode_launches
from tiny import stack

import blockloom as bl
from blockloom.blocks.gpu.matmul_ops import matmul, product
from blockloom.blocks.gpu.runtime import HAS_TRITON
from blockloom.compile.fusion import fuse_residuals
from blockloom.specs import BLOCK_SPECS

counts_launches = pytest.mark.skipif(
    not HAS_TRITON or torch.cuda.is_available(), reason="needs Triton, and no real GPU beside the fake one"
)


def check_budgets(spec, layers, rows, budgets, quantize=None):
    """Returns the launches of a whole step. The first `layers` hold every block."""
    launches = decode_launches(spec.replace({"num_layers": layers}), rows, quantize)
    assert {name: launches[name] for name, most in budgets.items() if not 0 < len(launches[name]) <= most} == {}
    pieces = ["embedding", *(placed.name for placed in spec.placements), "head"]
    return sum(len(launches[name]) for name in pieces) + 1  # and sampling


@counts_launches
def test_jamba():
    assert check_budgets(bl.load_spec("jamba-3b"), 8, 1, {"ssm": 8, "attn": 7, "dense": 3}) <= 350


@counts_launches
@pytest.mark.slow
def test_qwen3_next():
    assert check_budgets(bl.load_spec("qwen3-next-80b-a3b"), 4, 1, {"delta": 7, "attn": 10, "experts": 9}) <= 820


@counts_launches
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fields", "most"),
    [("mamba2", {"num_heads": 64}, 7), ("kda", {"num_heads": 16}, 10), ("mla", {"num_heads": 16}, 12)],
    ids=str,
)
def test_other_mixers(kind, fields, most):
    check_budgets(stack(BLOCK_SPECS[kind](**fields), hidden_size=2048), 1, 1, {"only": most})


@counts_launches
@pytest.mark.slow
def test_several_rows_in_int4():
    check_budgets(bl.load_spec("jamba-3b"), 8, 8, {"ssm": 10, "attn": 9, "dense": 4}, "int4")


@pytest.mark.parametrize(
    ("block", "is_fused"),
    [
        (lambda x, y: x + y, True),
        (lambda x, y: (x + y) * y, False),  # the product is needed by itself too
        (lambda x, y: x.sin() + y, False),
        (lambda x, y: x + 2 * y, False),
    ],
)
@pytest.mark.parametrize("outputs", [4, 1])
def test_a_residual_joins_the_product_only_if_nothing_else_changes(block, is_fused, outputs):
    residuals = []

    def backend(graph, inputs):
        fuse_residuals(graph)
        residuals.extend(node.args[-1] for node in graph.graph.nodes if node.target is matmul)
        return graph

    x, weight = torch.empty(3, 4, device="meta"), torch.empty(outputs, 4, device="meta")
    torch.compiler.reset()
    assert torch.compile(lambda x: block(x, product(x, weight, None)), backend=backend)(x).shape == x.shape
    assert [residual is not None for residual in residuals] == [is_fused and outputs == 4]
