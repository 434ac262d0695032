"""What callers get from one engine: `python benchmarks/concurrency.py SOURCE`.

Eight callers with prompts of unequal lengths, as threads and as interleaved streams, beside one static batch of eight;
and the time to the first token of a second turn, beside the same with no reuse. Every timed call has new prompts.
"""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

import blockloom as bl
from blockloom.models import obtain

LENGTHS = [8, 56, 16, 48, 24, 40, 28, 36]  # the static batch's rows have their mean, 32
NEW_TOKENS, FIRST_TURN, SECOND_TURN, REPEATS = 128, 1500, 20, 5
GREEDY = {"temperature": 0, "ignore_eos": True}


def main(source: str) -> None:
    model = obtain(source, None, None, None, None, "bfloat16")
    engine, generator = bl.Engine(model, len(LENGTHS), 2048, "inductor"), torch.Generator().manual_seed(0)
    pool = ThreadPoolExecutor(len(LENGTHS))

    def new_prompt(length: int) -> list[int]:
        return torch.randint(model.spec.vocab_size, (length,), generator=generator).tolist()

    def generate(prompt: list[int]) -> list[int]:
        return engine.generate([prompt], NEW_TOKENS, **GREEDY)[0, len(prompt) :].tolist()

    def stream(prompt: list[int]) -> list[int]:
        return [int(token) for token in engine.stream([prompt], NEW_TOKENS, **GREEDY)]

    def interleave(prompts: list[list[int]]) -> object:
        return list(zip(*(engine.stream([prompt], NEW_TOKENS, **GREEDY) for prompt in prompts), strict=True))

    def rate(run: Callable[[list[list[int]]], object], lengths: list[int]) -> float:
        prompts, start = list(map(new_prompt, lengths)), time.perf_counter()
        run(prompts)
        return len(prompts) * NEW_TOKENS / (time.perf_counter() - start)

    def first_token(prompt: list[int]) -> tuple[float, int]:
        tokens, start = engine.stream([prompt], 2, **GREEDY), time.perf_counter()
        token = int(next(tokens))
        seconds = time.perf_counter() - start
        list(tokens)
        return seconds, token

    ways = {
        "one static batch": lambda: rate(lambda p: engine.generate(p, NEW_TOKENS, **GREEDY), [32] * len(LENGTHS)),
        "threads that generate": lambda: rate(lambda p: list(pool.map(generate, p)), LENGTHS),
        "threads that stream": lambda: rate(lambda p: list(pool.map(stream, p)), LENGTHS),
        "interleaved streams": lambda: rate(interleave, LENGTHS),
    }
    rounds = [{name: way() for name, way in ways.items()} for _ in range(2 + REPEATS)][2:]  # two to compile and capture
    for name in ways:
        share = statistics.median(run[name] / run["one static batch"] for run in rounds)
        print(f"{name:24}{statistics.median(run[name] for run in rounds):9,.0f} tokens/s {share:5.0%}")

    reused, cold = [], []
    for _ in range(2 + REPEATS):
        second = engine.generate([new_prompt(FIRST_TURN)], 16, **GREEDY)[0].tolist() + new_prompt(SECOND_TURN)
        reused.append(first_token(second))
        engine.clear_prefixes()
        cold.append(first_token(second))
    same = sum(a[1] == b[1] for a, b in zip(reused, cold, strict=True))
    soon, late = (statistics.median(seconds for seconds, _ in runs[2:]) for runs in (reused, cold))
    print(f"second turn: {soon * 1e3:,.1f} ms, and {late * 1e3:,.0f} ms without reuse: {late / soon:.1f}x sooner")
    print(f"the same first token in {same} of {len(cold)} runs")


if __name__ == "__main__":
    main(sys.argv[1])
