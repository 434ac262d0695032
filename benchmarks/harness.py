"""lm-evaluation-harness through the engine, against its own `hf` model: `python benchmarks/harness.py [CHECKPOINT]`.

Run it from the repository root. Both read float32 weights and the tasks in `examples/harness`, with no hub for the
data. It fails unless every answer agrees. Times are those of answering the requests, after a first pass; the peer's is
that of its best batch size.
"""

import argparse
import math
import os
import time
from typing import Any

os.environ["HF_DATASETS_OFFLINE"] = "1"  # read on import

import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from blockloom.adapters.harness import BlockloomLM

TASKS = {
    "everyday_choice": "loglikelihood",
    "everyday_perplexity": "loglikelihood_rolling",
    "everyday_generation": "generate_until",
}
TOLERANCE = 1e-4  # relative, for log-likelihoods and the metrics made of them


def agree(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(agree(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(agree, a, b))
    return math.isclose(a, b, rel_tol=TOLERANCE) if isinstance(a, float) else a == b


def seconds(model: Any, kind: str, requests: list[Instance], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        getattr(model, kind)(requests, disable_tqdm=True)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=2, help="timed passes; 0 only compares the answers")
    parser.add_argument("--fewshot", type=int, default=0, help="examples before each question")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    manager = TaskManager(include_path="examples/harness", include_defaults=False)
    ours = BlockloomLM(options.checkpoint, dtype="float32", device=device)
    peer = HFLM(options.checkpoint, dtype="float32", device=device)
    peers = {size: HFLM(peer.model, tokenizer=peer.tokenizer, batch_size=size) for size in (1, 8, 32)}
    # Its float32 softmax is off by 3e-5, which is more than the tolerance of a log-likelihood near zero.
    exact = HFLM(peer.model, tokenizer=peer.tokenizer, batch_size=8, softmax_dtype="float64")

    for task, kind in TASKS.items():
        shots = 0 if kind == "loglikelihood_rolling" else options.fewshot
        runs, firsts = [], []
        for model in (ours, exact):
            start = time.perf_counter()
            runs.append(simple_evaluate(model, tasks=[task], task_manager=manager, num_fewshot=shots))
            firsts.append(time.perf_counter() - start)
        answers, metrics = ([s["resps"] for s in run["samples"][task]] for run in runs), (r["results"] for r in runs)
        if not agree(*answers) or not agree(*metrics):
            raise SystemExit(f"{task}: the answers differ")
        shown = {name: round(x, 4) for name, x in runs[0]["results"][task].items() if isinstance(x, float)}
        print(f"{task}: every answer agrees; {shown}")
        if options.repeats:
            requests = [Instance(kind, {}, args, 0) for s in runs[0]["samples"][task] for args in s["arguments"]]
            own = seconds(ours, kind, requests, options.repeats)
            best, size = min((seconds(model, kind, requests, options.repeats), n) for n, model in peers.items())
            print(f"  {len(requests)} requests: {own:.2f} s; hf at batch size {size}, {best:.2f} s; {best / own:.2f}x")
            print(f"  first pass, with compilation and the harness's own work: {firsts[0]:.1f} s; hf {firsts[1]:.1f} s")


if __name__ == "__main__":
    main()
