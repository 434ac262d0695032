"""Products of rows x [K] with weights [EXPERTS, N, K]. The weights are widened in registers, and summed in float32.

Job j multiplies row `j // FAN` of x by its expert, and fills row j of the output. One with no valid expert gets zeros.
"""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)  # tiles of jobs that run side by side, so that the L2 cache serves them the same weights


@triton.jit
def _expert(choice: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The choice, or EXPERTS for none."""
    return tl.where((choice >= 0) & (choice < EXPERTS), choice, EXPERTS).to(tl.int32)


@triton.jit
def _widen(w: tl.tensor) -> tl.tensor:
    """To float32. The instruction that converts an int8 is slower than memory, so it is added into 1.5 * 2**23."""
    if w.dtype == tl.int8:
        w = (w.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    return w.to(tl.float32)


@triton.jit(do_not_specialize=["jobs"])
def stream(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, out: tl.tensor, jobs: tl.tensor, choices: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, FAN: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """For a few jobs: a program reads OUTPUTS rows of one job's weights, once."""
    job = (tl.program_id(0) % jobs).to(tl.int64)
    n = tl.program_id(0) // jobs * OUTPUTS + tl.arange(0, OUTPUTS)
    row, wanted = n.to(tl.int64), n < N
    if choices is not None:
        expert = _expert(tl.load(choices + job), EXPERTS)
        row, wanted = row + expert.to(tl.int64) * N, wanted & (expert < EXPERTS)
    x += job // FAN * x_stride
    sums = tl.zeros((OUTPUTS, DEPTH), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        w = tl.load(weight + row[:, None] * K + k, wanted[:, None] & (k < K), 0)
        # Loaded in the weights' shape, x gets their layout, and so needs no trip through shared memory.
        inputs = tl.load(x + tl.broadcast_to(k, (OUTPUTS, DEPTH)), k < K, 0)
        sums += _widen(w) * inputs.to(tl.float32)
    tl.store(out + job * N + n, tl.where(wanted, tl.sum(sums, 1), 0.0), n < N)


@triton.jit(do_not_specialize=["jobs"])
def group(
    choices: tl.tensor, members: tl.tensor, counts: tl.tensor, jobs: tl.tensor,
    EXPERTS: tl.constexpr, JOBS: tl.constexpr,
) -> None:  # fmt: skip
    """Sort the jobs: program e lists those of expert e in `members[e]`, and the last one those that have none."""
    expert = tl.program_id(0)
    members += expert.to(tl.int64) * jobs
    count = tl.zeros((), tl.int32)
    for start in range(0, jobs, JOBS):
        job = start + tl.arange(0, JOBS)
        own = (_expert(tl.load(choices + job, job < jobs, 0), EXPERTS) == expert) & (job < jobs)
        tl.store(members + count + tl.cumsum(own.to(tl.int32), 0) - 1, job, own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["jobs", "row_tiles"])
def multiply(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, out: tl.tensor, jobs: tl.tensor,
    members: tl.tensor, counts: tl.tensor, row_tiles: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, FAN: tl.constexpr,
    GROUPS: tl.constexpr, JOBS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """For many jobs: a program multiplies JOBS of one expert's jobs by OUTPUTS rows of its weights."""
    band_size = _BAND * tl.cdiv(N, OUTPUTS)
    first, within = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    height = tl.minimum(row_tiles - first, _BAND)
    tile, n = first + within % height, within // height * OUTPUTS + tl.arange(0, OUTPUTS)

    if members is None:
        job = tile * JOBS + tl.arange(0, JOBS)
        real, depth = job < jobs, K
    else:
        index = tl.arange(0, GROUPS)
        sizes = tl.load(counts + index, index <= EXPERTS, 0)
        tiles = tl.cdiv(sizes, JOBS)
        passed = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(passed.to(tl.int32), 0)  # beyond EXPERTS for a spare tile, which then has no real job
        place = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * JOBS + tl.arange(0, JOBS)
        real = place < tl.sum(tl.where(index == expert, sizes, 0), 0)
        job = tl.load(members + expert.to(tl.int64) * jobs + place, real, 0)
        depth = tl.where(expert < EXPERTS, K, 0)
        weight += tl.minimum(expert, EXPERTS - 1).to(tl.int64) * N * K

    # The weights are the left operand: the matrix units take only that one from registers, where int8 is widened.
    k = tl.arange(0, DEPTH)
    left = weight + n.to(tl.int64)[:, None] * K + k[None, :]
    right = x + (job // FAN).to(tl.int64)[None, :] * x_stride + k[:, None]
    sums = tl.zeros((OUTPUTS, JOBS), tl.float32)
    for start in range(0, depth, DEPTH):
        w = tl.load(left + start, (n < N)[:, None] & (k < K - start)[None, :], 0)
        inputs = tl.load(right + start, real[None, :] & (k < K - start)[:, None], 0)
        sums = tl.dot(w.to(inputs.dtype), inputs, sums, input_precision="ieee")
    tl.store(out + job.to(tl.int64)[None, :] * N + n[:, None], sums, real[None, :] & (n < N)[:, None])
