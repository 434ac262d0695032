"""Time the CPU attention kernels alone, on a bfloat16 cache, against the machine's limits.

python benchmarks/attention.py
"""

import statistics

import torch

from blockloom.bench.limits import Probes
from blockloom.blocks import ops
from blockloom.compile.recording import Recording
from blockloom.engine.profiling import seconds
from blockloom.testing import assert_close

HEADS = [(9, 3, 64), (32, 8, 128), (12, 12, 64), (8, 1, 128)]  # query heads, key heads and their size
CASES = [(1, 1, 8192), (4, 1, 512), (32, 1, 512), (32, 1, 128), (1, 512, 512), (1, 512, 8192)]  # rows, tokens, context
CACHE_BYTES = 2**28  # of all the layers that a decode step reads in turn; well beyond the processor's own caches


def layer_seconds(heads: int, kv_heads: int, size: int, rows: int, tokens: int, context: int) -> tuple[float, int, int]:
    """One layer's time, the bytes of its cache, and its operations. The call's tokens are the last of the context."""
    q, cache = torch.randn(rows, tokens, heads, size), torch.randn(2, rows, kv_heads, context, size).bfloat16()
    kv_end, counts = torch.arange(context - tokens + 1, context + 1).repeat(rows, 1), torch.full((rows,), tokens)
    with ops.reference_ops():
        expected = ops.attention(q[:, -1:], cache[0], cache[1], kv_end[:, -1:], counts.clamp(max=1))
    layers = [tuple(cache.clone()) for _ in range(CACHE_BYTES // cache.nbytes if tokens == 1 else 1)]
    step = Recording(lambda: [ops.attention(q, keys, values, kv_end, counts) for keys, values in layers][-1])
    assert_close(step.result[:, -1:], expected, 1e-4)
    median = statistics.median(seconds(step) for _ in range(5))
    return median / len(layers), cache.nbytes, 4 * heads * size * int(kv_end.sum())


@torch.no_grad()
def main() -> None:
    probes = Probes(torch.float32, torch.device("cpu"), is_quantized=False)
    for heads in HEADS:
        for case in CASES:
            (time, read, operations), limits = layer_seconds(*heads, *case), probes.measure()
            bandwidth, rate = limits.bandwidth, limits.matmul_rate
            of_bandwidth, of_rate = read / time / bandwidth, operations / time / rate
            print(f"heads {heads!s:13} rows, tokens, context {case!s:15} {time * 1e3:8.3f} ms", end=", ")
            print(f"{of_bandwidth:4.0%} of {bandwidth / 1e9:.0f} GB/s, {of_rate:4.0%} of {rate / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
