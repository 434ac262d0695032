"""Linear attention with a decay: the recurrence of Mamba-2, of Gated DeltaNet (DELTA), and of KDA.

The letters are those of `ops/linear_attention.py`. A head has one decay, or with DECAYS equal to N, one for each key
channel. No decay is ever divided by another, so none overflows or loses digits.

`step` takes a token at a time, in float32. The two kernels for chunks multiply matrices in TF32, which has the digits
of float16 and the range that a state needs, so they serve only 16-bit models.
"""

import triton
import triton.language as tl

from .functions import read


@triton.jit(do_not_specialize=["tokens"])
def step(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    log_decay: tl.tensor, rate: tl.tensor, counts: tl.tensor, state: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, N: tl.constexpr, P: tl.constexpr, DECAYS: tl.constexpr, DELTA: tl.constexpr,
    L2_EPS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program reads and writes COLUMNS columns of one head's state, once."""
    row, head = (tl.program_id(0) // H).to(tl.int64), tl.program_id(0) % H
    n, p = tl.arange(0, DEPTH)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    count = tl.load(counts + row)
    state += ((row * H + head) * N + n) * P + p
    cells = (n < tl.where(count > 0, N, 0)) & (p < P)  # an idle row's state is neither read nor written
    h = read(state, cells)

    for column in range(tokens):
        token, is_real = row * tokens + column, column < count
        deep, wide = n < tl.where(is_real, N, 0), p < tl.where(is_real, P, 0)
        query = read(q + token * q_stride + head // (H // G) * N + n, deep)
        key = read(k + token * k_stride + head // (H // G) * N + n, deep)
        written = read(v + token * v_stride + head * P + p, wide)
        if L2_EPS is not None:
            query *= tl.rsqrt((tl.sum(query * query) + L2_EPS) * N)
            key *= tl.rsqrt(tl.sum(key * key) + L2_EPS)
        if DECAYS > 1:
            h *= tl.exp(read(log_decay + (token * H + head) * N + n, deep))
        else:
            h *= tl.exp(read(log_decay + token * H + head, is_real))
        if DELTA:
            written -= tl.sum(key * h, 0, keep_dims=True)
        h += key * (read(rate + token * H + head, is_real) * written)
        tl.store(out + (token * H + head) * P + p, tl.sum(query * h, 0, keep_dims=True), p < P)

    tl.debug_barrier()  # several warps may read one cell, and all must have done so before one writes it
    tl.store(state, h, cells)


@triton.jit
def _unit_inverse(m: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """The inverse of the matrix that has ones on its diagonal and `m` below it. Each round joins pairs of blocks."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == s, 1.0, tl.where((t == s + 1) & (t % 2 == 1), -m, 0.0))
    size = 2
    while size < CHUNK:
        joins = tl.where((t > s) & ((t ^ s) >= size) & ((t ^ s) < 2 * size), m, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joins), inverse)
        size *= 2
    return inverse


@triton.jit(do_not_specialize=["tokens"])
def within_chunks(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, log_decay: tl.tensor, rate: tl.tensor,
    counts: tl.tensor, tokens: tl.tensor,
    from_start: tl.tensor, to_end: tl.tensor, scores: tl.tensor, corrections: tl.tensor | None,
    H: tl.constexpr, G: tl.constexpr, N: tl.constexpr, DECAYS: tl.constexpr,
    DEPTH: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """What doesn't depend on the state, for all chunks at once. A program takes one head of one chunk.

    `from_start` and `to_end` [programs, CHUNK, DECAYS] get the decays between each token and its chunk's ends.
    `scores` [programs, CHUNK, CHUNK] says how much of token s's write token t reads. With the delta rule, each write
    depends on the chunk's earlier ones, and `corrections`, of the same shape, solves for all of them at once.
    """
    program, chunks = tl.program_id(0), tl.cdiv(tokens, CHUNK)
    row, start, head = (program // H // chunks).to(tl.int64), program // H % chunks * CHUNK, program % H
    t, s, n = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :], tl.arange(0, DEPTH)[None, :]
    first, left = row * tokens + start, tl.minimum(tl.load(counts + row), tokens) - start
    k += head // (H // G) * N + n
    queries = read(q + (first + t) * q_stride + head // (H // G) * N + n, (t < left) & (n < N))
    keys = read(k + (first + t) * k_stride, (t < left) & (n < N))
    log_decay += (first * H + head) * DECAYS
    from_start += program.to(tl.int64) * (CHUNK * DECAYS)
    to_end += program.to(tl.int64) * (CHUNK * DECAYS)

    if DECAYS == 1:
        logs = tl.broadcast_to(read(log_decay + t * H, t < left), (CHUNK, CHUNK))
        after_s = tl.where(t > s, logs, 0.0)
        tl.store(from_start + s, tl.exp(tl.sum(tl.where(t <= s, logs, 0.0), 0, keep_dims=True)))
        tl.store(to_end + s, tl.exp(tl.sum(after_s, 0, keep_dims=True)))
        decay = tl.where(t >= s, tl.exp(tl.cumsum(after_s, 0)), 0.0)  # from token s to token t
        reads = decay * tl.dot(queries, tl.trans(keys))
        if corrections is not None:
            recalls = decay * tl.dot(keys, tl.trans(keys))
    else:  # the decay stands inside the sum over channels, so the columns are made one at a time, from the last
        reads, recalls = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        decay = tl.zeros((CHUNK, DEPTH), tl.float32)  # from token `source` to token t
        to_last = tl.full((1, DEPTH), 1.0, tl.float32)  # the last row of that
        for done in range(CHUNK):
            source = CHUNK - 1 - done
            present = n < tl.where(source < left, N, 0)
            decay = tl.where(t == source, 1.0, decay)
            decayed_key = decay * read(k + (first + source) * k_stride, present)
            reads = tl.where(s == source, tl.sum(queries * decayed_key, 1, keep_dims=True), reads)
            if corrections is not None:
                recalls = tl.where(s == source, tl.sum(keys * decayed_key, 1, keep_dims=True), recalls)
            tl.store(to_end + source * N + n, to_last, n < N)
            own = tl.exp(read(log_decay + source * (H * N) + n, present))
            decay, to_last = decay * own, to_last * own
        tl.store(from_start + t * N + n, decay, n < N)

    place = program.to(tl.int64) * (CHUNK * CHUNK) + t * CHUNK + s
    tl.store(scores + place, reads)
    if corrections is not None:
        recalls *= read(rate + (first + t) * H + head, t < left)
        tl.store(corrections + place, _unit_inverse(recalls, CHUNK))


@triton.jit
def _recall(
    h: tl.tensor, vectors: tl.tensor, from_start: tl.tensor, places: tl.tensor, n: tl.tensor, DECAYS: tl.constexpr
) -> tl.tensor:
    """What each token's query or key reads from the state at the chunk's start, once that has decayed."""
    if DECAYS == 1:
        recalled = tl.dot(h, tl.trans(vectors)) * tl.load(from_start + places)[None, :]
    else:
        recalled = tl.dot(h, tl.trans(vectors * read(from_start + places[:, None] * DECAYS + n, n < DECAYS)))
    return recalled


@triton.jit(do_not_specialize=["tokens"])
def across_chunks(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    rate: tl.tensor, counts: tl.tensor, state: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    from_start: tl.tensor, to_end: tl.tensor, scores: tl.tensor, corrections: tl.tensor | None,
    H: tl.constexpr, G: tl.constexpr, N: tl.constexpr, P: tl.constexpr, DECAYS: tl.constexpr,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """A program carries COLUMNS columns of one head's state through the chunks, in registers, and gives the outputs.

    The state and the values are transposed. They are then the left operands, which the matrix units take from
    registers, while queries and keys come straight from shared memory.
    """
    row, head = (tl.program_id(0) // H).to(tl.int64), tl.program_id(0) % H
    t, n = tl.arange(0, CHUNK), tl.arange(0, DEPTH)[None, :]
    p = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    count, chunks = tl.minimum(tl.load(counts + row), tokens), tl.cdiv(tokens, CHUNK)
    state += ((row * H + head) * N + n) * P + p
    cells = (n < tl.where(count > 0, N, 0)) & (p < P)
    h = read(state, cells)  # [COLUMNS, DEPTH]
    channel = head // (H // G) * N + n

    for chunk in range(chunks):
        column = chunk * CHUNK + t
        token, real = row * tokens + column, column < count
        own = ((row * chunks + chunk) * H + head) * CHUNK  # where `within_chunks` put this chunk's first token
        square = (own + t[:, None]) * CHUNK + t[None, :]
        queries = read(q + token[:, None] * q_stride + channel, real[:, None] & (n < N))  # [CHUNK, DEPTH]
        keys = read(k + token[:, None] * k_stride + channel, real[:, None] & (n < N))
        written = read(v + token[None, :] * v_stride + head * P + p, real[None, :] & (p < P))  # [COLUMNS, CHUNK]

        if corrections is not None:
            written -= _recall(h, keys, from_start, own + t, n, DECAYS)
        written *= read(rate + token * H + head, real)[None, :]
        if corrections is not None:
            written = tl.dot(written, tl.trans(tl.load(corrections + square)))
        y = tl.dot(written, tl.trans(tl.load(scores + square)), _recall(h, queries, from_start, own + t, n, DECAYS))
        tl.store(out + (token[None, :] * H + head) * P + p, y, (column < tokens)[None, :] & (p < P))

        if DECAYS == 1:
            h *= tl.load(from_start + own + CHUNK - 1)
            written *= tl.load(to_end + own + t)[None, :]
        else:
            h *= read(from_start + (own + CHUNK - 1) * N + n, n < N)
            keys *= read(to_end + (own + t[:, None]) * N + n, n < N)
        h = tl.dot(written, keys, h)

    tl.debug_barrier()
    tl.store(state, h, cells)
