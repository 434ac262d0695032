"""The torch ops that launch the products with weights, and their gradients. `ops.py` has the rules."""

import torch
from torch import Tensor

from . import runtime, tiles
from .runtime import op, strided
from .tiles import ceil_div, cover


def _product(
    x: Tensor,
    weight: Tensor,
    choices: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    residual: Tensor | None,
) -> Tensor:
    return x.new_empty(*(x.shape[:-1] if choices is None else choices.shape), weight.shape[-2] // (2 if gated else 1))


@op(
    "(Tensor x, Tensor weight, Tensor? choices, Tensor? scale, Tensor? bias, str? activation, bool gated,"
    " Tensor? residual) -> Tensor",
    _product,
)
def matmul(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    choices: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    gated: bool,
    residual: Tensor | None,
) -> None:
    """`project`. Each token-expert pair gives one row of the output."""
    n, k, (x, stride) = weight.shape[-2], x.shape[-1], strided(x)
    pairs, experts = out.numel() // out.shape[-1], 1 if choices is None else len(weight)
    choices, scale, bias, residual = (t if t is None else t.contiguous() for t in (choices, scale, bias, residual))
    row_scale, group_scale = (None, scale) if weight.dtype == torch.uint8 else (scale, None)
    is_transposed = choices is not None and not weight.is_contiguous() and weight.mT.is_contiguous() and scale is None
    operands = x, stride, weight if is_transposed else weight.contiguous(), group_scale, pairs
    epilogue, options = (row_scale, bias, residual, out), {"N": n, "ACTIVATION": activation, "GATED": gated}
    sizes = options | {"K": k, "EXPERTS": experts, "FAN": pairs // len(x)}
    if tiles.prefers_gemv(pairs, experts, n) and not is_transposed:
        tile = tiles.gemv(pairs * n, k, gated)
        grid = (pairs * ceil_div(n, tile["OUTPUTS"]),)
        runtime.launch("matmul:gemv", grid, *operands, choices, *epilogue, **sizes, **tile)
        return

    tile = tiles.multiply(pairs, experts, n, max(x.itemsize, weight.itemsize))
    row_tiles, columns = ceil_div(pairs, tile["PAIRS"]), ceil_div(n, tile["OUTPUTS"])
    if choices is None:
        members, counts, splits = None, None, tiles.product_splits(row_tiles * columns, k, tile)
    else:
        (members, counts), splits = _group(choices, experts), 1
        row_tiles = min(pairs, row_tiles + experts)  # at worst, every group ends in a tile that it barely uses
    parts = x.new_empty(splits, pairs, n, dtype=torch.float32) if splits > 1 else None
    sizes |= {"TRANSPOSED": is_transposed, "GROUPS": cover(experts + 1)}
    plan = members, counts, row_tiles, parts
    runtime.launch("matmul:multiply", (row_tiles * columns, splits), *operands, *plan, *epilogue, **sizes, **tile)
    if parts is not None:
        options["OUTPUTS"] = outputs = cover(n, 2, 512)
        runtime.launch("epilogue:add_splits", (pairs, ceil_div(n, outputs)), parts, pairs, splits, *epilogue, **options)


def product(x: Tensor, weight: Tensor, choices: Tensor | None) -> Tensor:
    """`linear`, or with `choices`, `expert_linear`."""
    return matmul(x, weight, choices, None, None, None, False, None)


@op(
    "(Tensor d_y, Tensor x, Tensor choices, int experts) -> Tensor",
    lambda d_y, x, choices, experts: x.new_empty(experts, d_y.shape[-1], x.shape[-1]),
)
def expert_gradient(out: Tensor, d_y: Tensor, x: Tensor, choices: Tensor, experts: int) -> None:
    """The gradient of `expert_linear` for its weights."""
    (_, n, k), (x, stride), pairs = out.shape, strided(x), choices.numel()
    tile = tiles.weight_gradient(n, k, x.itemsize)
    grid = ceil_div(n, tile["OUTPUTS"]) * ceil_div(k, tile["DEPTH"]), experts
    operands = d_y.contiguous(), x, stride, *_group(choices.contiguous(), experts), out, pairs
    runtime.launch("matmul:weight_gradient", grid, *operands, N=n, K=k, FAN=pairs // len(x), **tile)


def _group(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The pairs of each expert, and then those that have none; and their counts."""
    pairs = choices.numel()
    members, counts = (choices.new_empty(experts + 1, *shape, dtype=torch.int32) for shape in ([pairs], []))
    runtime.launch("matmul:group", (experts + 1,), choices, members, counts, pairs, EXPERTS=experts, PAIRS=1024)
    return members, counts
