"""Fewer launches for a compiled step on a GPU, where each one costs about as much as reading a few megabytes."""

import operator

from torch import Tensor, fx

from blockloom.blocks.gpu.matmul_ops import matmul
from blockloom.blocks.torch_internals import traced_value

# Small kernels that don't depend on each other, such as the norms of queries and of keys, share a launch.
DECODE_OPTIONS = {"combo_kernels": True}


def fuse_residuals(graph: fx.GraphModule) -> None:
    """Where a block ends in one of our products, and its input is then added, let the product's epilogue add it."""
    for add in graph.graph.find_nodes(op="call_function", target=operator.add):
        residual, product = add.args
        if not (isinstance(residual, fx.Node) and isinstance(product, fx.Node)):
            continue
        is_free = product.target is matmul and len(product.users) == 1 and product.args[-1] is None
        if is_free and residual.op == "placeholder" and _are_alike(residual, product):
            product.update_arg(len(product.args) - 1, residual)
            add.replace_all_uses_with(product)
            graph.graph.erase_node(add)
    graph.recompile()


def _are_alike(first: fx.Node, second: fx.Node) -> bool:
    a, b = traced_value(first), traced_value(second)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
