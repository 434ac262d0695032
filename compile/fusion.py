"""Fewer launches for a compiled step. On a GPU, each one costs about as much as reading a few megabytes."""

import operator
from typing import cast

from torch import Tensor, fx

from blockloom.blocks.cpu import matmul_op as cpu
from blockloom.blocks.gpu import matmul_ops as gpu
from blockloom.blocks.torch_internals import traced_value

# On a GPU, small kernels that don't depend on each other, such as the norms of queries and of keys, share a launch.
GPU_DECODE_OPTIONS = {"combo_kernels": True}
_CPU_ARGUMENTS = 9  # of a product with an epilogue


def fuse_residuals(graph: fx.GraphModule) -> None:
    """Where a block ends in one of our products, and its input is then added, let the product's epilogue add it."""
    for add in graph.graph.find_nodes(op="call_function", target=operator.add):
        residual, branch = add.args
        if not (isinstance(residual, fx.Node) and isinstance(branch, fx.Node)) or residual.op != "placeholder":
            continue
        product = _product_behind(branch, residual) if _are_alike(residual, branch) else None
        if product is not None and len(product.users) == len(branch.users) == 1 and product.args[-1] is None:
            product.update_arg(len(product.args) - 1, residual)
            add.replace_all_uses_with(branch)
            graph.graph.erase_node(add)
    graph.recompile()


def _product_behind(branch: fx.Node, residual: fx.Node) -> fx.Node | None:
    """The call that gave `branch`, if its last argument could take this residual."""
    if branch.target is gpu.matmul:
        return branch
    product = branch.args[0] if (branch.op, branch.target) == ("call_method", "view") else None  # a CPU's gives rows
    if not isinstance(product, fx.Node) or product.target is not cpu.matmul or len(product.args) < _CPU_ARGUMENTS:
        return None
    return product if cast(Tensor, traced_value(residual)).is_contiguous() else None


def _are_alike(first: fx.Node, second: fx.Node) -> bool:
    a, b = traced_value(first), traced_value(second)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
