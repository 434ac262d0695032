"""What int8 costs in perplexity: `python benchmarks/perplexity.py CHECKPOINT TEXT_FILE`."""

import sys
from pathlib import Path

import blockloom as bl

WINDOW = 1024


def main(source: str, path: str) -> None:
    text, baseline = Path(path).read_text(encoding="utf-8-sig"), None
    for dtype, quantize in (("float32", None), ("bfloat16", None), ("bfloat16", "int8")):
        scores = bl.Engine(bl.load(source, dtype, quantize=quantize), 1, WINDOW).score(text)
        perplexity, count = scores.perplexity, int(scores.counts.sum())
        baseline = baseline or perplexity
        print(f"{quantize or dtype:9} {perplexity:8.4f} {perplexity / baseline - 1:+.2%} on {count:,} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
