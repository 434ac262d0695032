"""What int8 costs in perplexity: `python benchmarks/perplexity.py CHECKPOINT TEXT_FILE`."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import blockloom as bl

WINDOW = 1024


def main(source: str, text: str) -> None:
    ids = torch.tensor(bl.load_tokenizer(source)(Path(text).read_text(encoding="utf-8-sig"))["input_ids"])
    baseline = None
    for dtype, quantize in (("float32", None), ("bfloat16", None), ("bfloat16", "int8")):
        engine = bl.Engine(bl.load(source, dtype, quantize=quantize), 1, WINDOW)
        windows = [window for window in ids.split(WINDOW) if len(window) > 1]
        losses = [F.cross_entropy(engine.logits(w[None, :-1])[0], w[1:], reduction="none") for w in windows]
        perplexity = float(torch.cat(losses).mean().exp())
        baseline = baseline or perplexity
        print(f"{quantize or dtype:9} {perplexity:8.4f} {perplexity / baseline - 1:+.2%} on {len(ids):,} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
