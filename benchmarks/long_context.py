"""Time and memory of long prompts, on a hybrid and its all-attention counterpart: `python benchmarks/long_context.py`.

Each case runs once, in a process of its own.
"""

import subprocess
import sys
import time

import torch

import blockloom as bl
from blockloom.bench.memory import memory_watch

VARIANTS = {"hybrid": {}, "all attention": {"schedule.mixer": [{"use": "attn"}]}}
NEW_TOKENS = 32


def measure(variant: str, length: int) -> None:
    spec = bl.load_spec("jamba-7m").replace(VARIANTS[variant])
    engine = bl.Engine(bl.build(spec, dtype="bfloat16"), 1, length + NEW_TOKENS, "inductor", prefix_cache_bytes=0)
    ids = torch.randint(spec.vocab_size, (1, length))
    engine.generate(ids[:, :2048], 4)
    with memory_watch(engine.model.device) as resident:
        start = time.perf_counter()
        times = [time.perf_counter() - start for _ in engine.stream(ids, NEW_TOKENS)]
    cache, step = engine.cache_bytes, (times[-1] - times[0]) / (NEW_TOKENS - 1)
    memory = f"cache {cache / 2**20:6.1f} MiB, the rest {(max(resident) - cache) / 2**20:4.0f} MiB"
    print(f"{variant:14}{length:8,}: prefill {times[0]:7.2f} s, decode {step * 1e3:6.2f} ms a token, {memory}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1], int(sys.argv[2]))
    else:
        for length in (4096, 32768, 262144):
            for variant in VARIANTS:
                subprocess.run([sys.executable, __file__, variant, str(length)], check=True)
