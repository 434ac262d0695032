"""Each kernel's tile sizes, warps and pipeline stages.

They follow from sizes alone and are never tuned by timing, so a warm-up and a graph capture launch the same kernels.
They aim to fill an H100 while staying within the 99 KiB of shared memory that consumer cards give a program.
"""

Tile = dict[str, int]

PROCESSORS = 132  # on an H100
TRAINING_CHUNK = 16  # tokens; training keeps the state before each such run, and computes the others again
FEW_TOKENS = 16  # up to here, linear attention takes one token at a time


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cover(size: int, least: int = 1, most: int = 2**30) -> int:
    """The smallest power of two that holds `size`, within bounds."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


def prefers_gemv(pairs: int, experts: int, n: int) -> bool:
    """Whether each token-expert pair should read its own weights: few share a matrix, or it is a small one."""
    return pairs <= max(2, experts // 2) or (n <= 32 and pairs <= 128)


def gemv(sums: int, k: int, gated: bool) -> Tile:
    """`sums` counts the rows of weights that all pairs read. A gate and its value must share a program."""
    outputs = 8 if sums >= 32 * PROCESSORS else 4 if sums >= 8 * PROCESSORS else 2 if gated else 1
    depth = cover(k, 64, 4096 // outputs)
    return {"OUTPUTS": 4096 // depth, "DEPTH": depth, "num_warps": 4}


def multiply(pairs: int, experts: int, n: int, itemsize: int) -> Tile:
    """`itemsize` is that of the wider operand."""
    if itemsize == 4:  # exact float32 has no matrix unit
        return {"PAIRS": 32, "OUTPUTS": cover(n, 16, 64), "DEPTH": 32, "num_warps": 4, "num_stages": 3}
    share = pairs if experts == 1 else ceil_div(2 * pairs, experts)  # a second tile would read the expert again
    rows = cover(share, 16, 128)
    if rows == 128:
        return {"PAIRS": rows, "OUTPUTS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
    outputs = 64 if experts == 1 or n * min(pairs, experts) >= 64 * PROCESSORS else 32
    return {"PAIRS": rows, "OUTPUTS": outputs, "DEPTH": 128, "num_warps": 4, "num_stages": 3 if rows == 64 else 4}


def product_splits(programs: int, k: int, tile: Tile) -> int:
    """Into how many parts to cut K, so that a product of few tiles still occupies the card. No part is empty."""
    steps, room = ceil_div(k, tile["DEPTH"]), PROCESSORS * (1 if tile["PAIRS"] == 128 else 2)
    wanted = max(1, min(room // programs, k // 256))
    return ceil_div(steps, ceil_div(steps, wanted))


def weight_gradient(n: int, k: int, itemsize: int) -> Tile:
    most, warps = (128, 8) if itemsize == 2 else (64, 4)
    return {"PAIRS": 32, "OUTPUTS": cover(n, 16, most), "DEPTH": cover(k, 16, most), "num_warps": warps}


def scan(rows: int, tokens: int, states: int, channels: int) -> Tile:
    """A prompt's program is one warp: more would each repeat the time steps, and pass sums through shared memory.

    With too few channels for a warp on each of a processor's four schedulers, each warp takes half as many.
    """
    chunk, cells, warps = (1, 1024, 4) if tokens == 1 else (8, 256, 1)
    if tokens > 1 and rows * channels * cover(states) < 4 * PROCESSORS * cells:
        cells //= 2
    width = cover(channels, 1, max(1, cells // cover(states)))
    return {"CHUNK": chunk, "STATES": cover(states), "CHANNELS": width, "num_warps": warps}


def attention(queries: int, size: int, itemsize: int) -> Tile:
    """`queries` counts those of one row that share a key head."""
    width = cover(size, 16)
    row_bytes = max(width, 128) * itemsize
    most, keys = (2**15 // row_bytes, 2**14 // row_bytes) if itemsize == 2 else (16, 16)
    rows = cover(queries, 16, most)
    warps, stages = 8 if rows * max(width, 128) > 2**13 else 4, 1 if row_bytes > 1024 else 2
    return {"QUERIES": rows, "KEYS": keys, "WIDTH": width, "num_warps": warps, "num_stages": stages}


def attention_splits(programs: int, entries: int, size: int) -> int:
    """Into how many parts to cut the keys, so that a few queries still occupy the card.

    One program merges all of a query's parts, in registers.
    """
    return max(1, min(2 * PROCESSORS // programs, entries // 128, 128, 2**15 // cover(size)))


def training_scan(states: int, channels: int) -> Tile:
    """The backward pass holds about six tiles of [CHUNK, STATES, CHANNELS], so each thread gets 16 cells of each."""
    width = cover(channels, 1, 256 // cover(states))
    return {"CHUNK": TRAINING_CHUNK, "STATES": cover(states), "CHANNELS": width, "num_warps": 8}


def convolution(tokens: int, taps: int, channels: int) -> Tile:
    """A tile holds all the tokens, or at least as many as the window, so that no later tile reads the window."""
    height = 1 if tokens == 1 else cover(taps - 1, 16)
    return {"TAPS": cover(taps - 1), "TOKENS": height, "CHANNELS": cover(channels, 1, 128), "num_warps": 4}


def recurrent_step(depth: int, width: int) -> Tile:
    """Narrow slices of the state, so that the 32 heads of one row fill the card."""
    return {"DEPTH": cover(depth), "COLUMNS": cover(width, 1, max(16, 4096 // cover(depth))), "num_warps": 4}


def within_chunks(depth: int) -> Tile:
    return {"DEPTH": cover(depth, 16), "CHUNK": 32 if depth <= 128 else 16, "num_warps": 4}


def across_chunks(depth: int, width: int, decays: int) -> Tile:
    """Narrow slices again. With a decay for each channel, shared memory has no room to load the next chunk early."""
    return within_chunks(depth) | {"COLUMNS": cover(width, 16, 32), "num_stages": 2 if decays == 1 else 1}


def sampling(size: int) -> Tile:
    """One program takes a whole row, so it is a large one."""
    block = cover(size, 32, 8192)
    return {"BLOCK": block, "num_warps": cover(block // 512)}
