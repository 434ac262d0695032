"""Products of rows x [K] with weights [EXPERTS, N, K]. The weights are upcast in registers, and summed in float32.

A pair is one token and one of the FAN experts that it visits. Pair p multiplies row `p // FAN` of x by its expert, and
fills row p of the output. For a pair with no valid expert, the sums are zeros.

With a `group_scale`, the weights are int4: each 16 bytes hold a group of 32, its first half in their low bits.
"""

import triton
import triton.language as tl

from .epilogue import store, weight_rows
from .functions import read

_BAND = tl.constexpr(8)  # tiles of pairs that run side by side, so that the L2 cache serves them the same weights


@triton.jit
def _expert(choice: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The choice, or EXPERTS for none."""
    return tl.where((choice >= 0) & (choice < EXPERTS), choice, EXPERTS).to(tl.int32)


@triton.jit
def _to_float32(w: tl.tensor) -> tl.tensor:
    """The integer conversion instruction is slow, so the integer is added to the bits of 1.5 * 2**23 instead."""
    if w.dtype.is_int():
        w = (w.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    return w.to(tl.float32)


@triton.jit
def _unpack(packed: tl.tensor) -> tuple[tl.tensor, ...]:
    """The int4 weights in the low bits, and those in the high bits."""
    packed = packed.to(tl.int32)
    return _to_float32((packed & 15) - 8), _to_float32((packed >> 4) - 8)


@triton.jit(do_not_specialize=["pairs"])
def gemv(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, group_scale: tl.tensor | None, pairs: tl.tensor,
    choices: tl.tensor | None,
    row_scale: tl.tensor | None, bias: tl.tensor | None, residual: tl.tensor | None, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, FAN: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """For a few pairs: a program reads OUTPUTS rows of one pair's weights, once.

    x is loaded in the weights' shape. It then gets their layout, and needs no trip through shared memory.
    """
    pair, first = (tl.program_id(0) % pairs).to(tl.int64), tl.program_id(0) // pairs * OUTPUTS
    expert = tl.zeros((), tl.int32) if choices is None else _expert(tl.load(choices + pair), EXPERTS)
    index = first + tl.arange(0, OUTPUTS)
    wanted, expert = index < tl.where(expert < EXPERTS, N, 0), tl.minimum(expert, EXPERTS - 1)
    row = (expert.to(tl.int64) * N + weight_rows(index, N, GATED))[:, None]
    x += pair // FAN * x_stride
    if group_scale is None:
        sums = tl.zeros((OUTPUTS, DEPTH), tl.float32)
        for start in range(0, K, DEPTH):
            k = start + tl.arange(0, DEPTH)[None, :]
            w = tl.load(weight + row * K + k, wanted[:, None] & (k < K), 0)
            sums += _to_float32(w) * read(x + tl.broadcast_to(k, w.shape), k < K)
    else:
        sums, byte = tl.zeros((OUTPUTS, DEPTH // 32), tl.float32), tl.arange(0, 16)[None, None, :]
        for start in range(0, K // 32, DEPTH // 32):
            group = start + tl.arange(0, DEPTH // 32)[None, :]
            place, inside = row * (K // 32) + group, wanted[:, None] & (group < K // 32)
            low, high = _unpack(tl.load(weight + place[:, :, None] * 16 + byte, inside[:, :, None], 0))
            inputs, exists = (
                x + tl.broadcast_to(group[:, :, None] * 32 + byte, low.shape),
                (group < K // 32)[:, :, None],
            )
            products = low * read(inputs, exists) + high * read(inputs + 16, exists)
            sums += tl.sum(products, 2) * read(group_scale + place, inside)
    total, column = tl.where(wanted, tl.sum(sums, 1), 0.0)[None, :], tl.full((1, 1), pair, tl.int64)
    store(total, first, expert, column, column < pairs, row_scale, bias, residual, out, N, ACTIVATION, GATED)


@triton.jit(do_not_specialize=["pairs"])
def group(
    choices: tl.tensor, members: tl.tensor, counts: tl.tensor, pairs: tl.tensor,
    EXPERTS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Sort the pairs: program e lists those of expert e in `members[e]`, and the last one those that have none."""
    expert = tl.program_id(0)
    members += expert.to(tl.int64) * pairs
    count = tl.zeros((), tl.int32)
    for start in range(0, pairs, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        own = (_expert(tl.load(choices + pair, pair < pairs, 0), EXPERTS) == expert) & (pair < pairs)
        tl.store(members + count + tl.cumsum(own.to(tl.int32), 0) - 1, pair, own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["pairs", "row_tiles"])
def multiply(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, group_scale: tl.tensor | None, pairs: tl.tensor,
    members: tl.tensor | None, counts: tl.tensor | None, row_tiles: tl.tensor, parts: tl.tensor | None,
    row_scale: tl.tensor | None, bias: tl.tensor | None, residual: tl.tensor | None, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, FAN: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, TRANSPOSED: tl.constexpr,
    GROUPS: tl.constexpr, PAIRS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """For many pairs: a program multiplies PAIRS of one expert's pairs by OUTPUTS rows of its weights.

    With `parts` [splits, pairs, N], it takes only its split of K, and leaves the rest of the work to `add_splits`.
    TRANSPOSED weights are stored as [EXPERTS, K, N].
    """
    band_size = _BAND * tl.cdiv(N, OUTPUTS)
    band, within = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    height = tl.minimum(row_tiles - band, _BAND)
    tile, first = band + within % height, within // height * OUTPUTS

    if members is None:
        expert, pair = tl.zeros((), tl.int32), tile * PAIRS + tl.arange(0, PAIRS)
        real, span = pair < pairs, tl.cdiv(tl.cdiv(K, DEPTH), tl.num_programs(1))
        first_step = tl.program_id(1) * span
        last_step = tl.minimum(first_step + span, tl.cdiv(K, DEPTH))
    else:
        each = tl.arange(0, GROUPS)
        sizes = tl.load(counts + each, each <= EXPERTS, 0)
        tiles = tl.cdiv(sizes, PAIRS)
        passed = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(passed.to(tl.int32), 0)  # beyond EXPERTS for a spare tile, which then has no real pair
        place = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * PAIRS + tl.arange(0, PAIRS)
        real = place < tl.sum(tl.where(each == expert, sizes, 0), 0)
        pair = tl.load(members + expert.to(tl.int64) * pairs + place, real, 0)
        first_step, last_step = 0, tl.where(expert < EXPERTS, tl.cdiv(K, DEPTH), 0)
        expert = tl.minimum(expert, EXPERTS - 1)

    # The weights are the left operand: the matrix units take only that one from registers, where they are upcast.
    index = first + tl.arange(0, OUTPUTS)[:, None]
    row, matrix = weight_rows(index, N, GATED), expert.to(tl.int64) * N
    x += (pair // FAN).to(tl.int64)[None, :] * x_stride
    sums = tl.zeros((OUTPUTS, PAIRS), tl.float32)
    for step in range(first_step, last_step):
        if group_scale is None:
            k = step * DEPTH + tl.arange(0, DEPTH)
            cells = k.to(tl.int64)[None, :] * N + row if TRANSPOSED else row * K + k[None, :]
            w = tl.load(weight + matrix * K + cells, (index < N) & (k < K)[None, :], 0)
            inputs = tl.load(x + k[:, None], real[None, :] & (k < K)[:, None], 0)
            sums = tl.dot(w.to(inputs.dtype), inputs, sums, input_precision="ieee")
        else:
            sums = _add_int4(sums, x, real, weight, group_scale, matrix + row, index < N, step, K, DEPTH)

    pair, real = pair[:, None], real[:, None]
    if parts is None:
        store(tl.trans(sums), first, expert, pair, real, row_scale, bias, residual, out, N, ACTIVATION, GATED)
    else:
        n = first + tl.arange(0, OUTPUTS)[None, :]
        tl.store(parts + (tl.program_id(1) * pairs + pair).to(tl.int64) * N + n, tl.trans(sums), real & (n < N))


@triton.jit
def _add_int4(
    sums: tl.tensor, x: tl.tensor, real: tl.tensor, weight: tl.tensor, group_scale: tl.tensor,
    row: tl.tensor, wanted: tl.tensor, step: tl.tensor, K: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One step of `multiply`. The low and the high bits get a product each, so that no weight changes its place."""
    byte, group = step * (DEPTH // 2) + tl.arange(0, DEPTH // 2), step * (DEPTH // 32) + tl.arange(0, DEPTH // 32)
    low, high = _unpack(tl.load(weight + row * (K // 2) + byte[None, :], wanted & (byte < K // 2)[None, :], 0))
    scales = read(group_scale + row * (K // 32) + group[None, :], wanted & (group < K // 32)[None, :])
    scales = tl.reshape(tl.broadcast_to(scales[:, :, None], (sums.shape[0], DEPTH // 32, 16)), low.shape)
    x, inside = x + (byte // 16 * 32 + byte % 16)[:, None], real[None, :] & (byte < K // 2)[:, None]
    sums = tl.dot((low * scales).to(x.dtype.element_ty), tl.load(x, inside, 0), sums, input_precision="ieee")
    return tl.dot((high * scales).to(x.dtype.element_ty), tl.load(x + 16, inside, 0), sums, input_precision="ieee")


@triton.jit(do_not_specialize=["pairs"])
def weight_gradient(
    d_y: tl.tensor, x: tl.tensor, x_stride: tl.tensor, members: tl.tensor, counts: tl.tensor, out: tl.tensor,
    pairs: tl.tensor, N: tl.constexpr, K: tl.constexpr, FAN: tl.constexpr,
    PAIRS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums OUTPUTS x DEPTH cells of one expert's gradient over that expert's pairs."""
    expert = tl.program_id(1).to(tl.int64)
    n = tl.program_id(0) // tl.cdiv(K, DEPTH) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    k = tl.program_id(0) % tl.cdiv(K, DEPTH) * DEPTH + tl.arange(0, DEPTH)[None, :]
    count, sums = tl.load(counts + expert), tl.zeros((OUTPUTS, DEPTH), tl.float32)
    for start in range(0, count, PAIRS):
        place = start + tl.arange(0, PAIRS)
        real = place < count
        pair = tl.load(members + expert * pairs + place, real, 0).to(tl.int64)
        left = tl.load(d_y + pair[None, :] * N + n, real[None, :] & (n < N), 0)
        right = tl.load(x + (pair // FAN)[:, None] * x_stride + k, real[:, None] & (k < K), 0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + (expert * N + n) * K + k, sums, (n < N) & (k < K))
