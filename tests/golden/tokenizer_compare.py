"""Fuzz and time GPTSAN's tokenizer against transformers 4.40.2, which runs in a Python of its own.

python tests/golden/tokenizer_compare.py VOCABULARY_FOLDER PYTHON_WITH_4_40_2
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

from make_tokenizer import random_ids, random_text

MEGABYTE = 1_000_000


def make_job(folder: Path, cases: int) -> dict[str, Any]:
    rng = random.Random(1)
    lines = (folder / "vocab.txt").read_text(encoding="utf-8").rstrip("\n").split("\n")
    words = [word for line in lines for word in line.split(",") if word]
    common = [line.split(",")[0] for line in lines if not line.isascii()]
    emoji = list(json.loads((folder / "emoji.json").read_bytes())["emoji"])
    texts = [random_text(rng, words, emoji) for _ in range(cases)]
    prose = "The tokenizer reads 1,280 tokens at a time, and it's quick.\n"
    large = {
        "Japanese words": "".join(rng.choices(common, k=MEGABYTE // 3)),
        "English": prose * (MEGABYTE // len(prose) + 1),
        "many scripts": "".join(random_text(rng, words, emoji) for _ in range(MEGABYTE // 20)),
        "emoji": "".join(rng.choices(emoji, k=MEGABYTE // 3)),
    }
    return {
        "texts": texts,
        "ids": [random_ids(rng, len(lines)) for _ in range(cases)],
        "large": {name: text.encode()[:MEGABYTE].decode(errors="ignore") for name, text in large.items()},
    }


def work(plain: Any, cleaning: Any, job: dict[str, Any]) -> dict[str, Any]:
    results = []
    for text in job["texts"]:
        ids = plain.encode(text)
        results.append([text, plain.tokenize(text), ids, cleaning.encode(text), plain.decode(ids)])
    results += [[ids, plain.decode(ids), plain.decode(ids, skip_special_tokens=True)] for ids in job["ids"]]
    seconds = {}
    for name, text in job["large"].items():
        for label, tokenizer in ((name, plain), (f"{name}, do_clean_text", cleaning)):
            times = []
            for _ in range(2):
                start = time.process_time()
                ids = tokenizer(text)["input_ids"]
                times.append(time.process_time() - start)
            seconds[label] = min(times)
            results.append([label, zlib.crc32(repr(ids).encode())])
    return {"results": results, "seconds": seconds}


def reference(folder: str) -> None:
    from transformers import GPTSanJapaneseTokenizer

    tokenizers = [GPTSanJapaneseTokenizer.from_pretrained(folder, do_clean_text=clean) for clean in (False, True)]
    json.dump(work(*tokenizers, json.load(sys.stdin)), sys.stdout)


def main() -> int:
    from blockloom.graphs.tokenizers import load_tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("python")
    parser.add_argument("--cases", type=int, default=20_000)
    args = parser.parse_args()

    job = make_job(args.folder, args.cases)
    plain, cleaning = (load_tokenizer(args.folder, do_clean_text=clean) for clean in (False, True))
    ours = work(plain, cleaning, job)
    with tempfile.TemporaryDirectory() as saved:  # 4.40.2 reads our saved copy, which checks that too
        plain.save_pretrained(saved)
        command = [args.python, __file__, "--reference", saved]
        theirs = json.loads(subprocess.check_output(command, input=json.dumps(job), text=True))

    differing = [(a, b) for a, b in zip(ours["results"], theirs["results"], strict=True) if a != b]
    for a, b in differing[:5]:
        print(f"ours   {a}\n4.40.2 {b}")
    print(f"{len(differing)} of {len(ours['results'])} cases differ")
    for label, new in ours["seconds"].items():
        old = theirs["seconds"][label]
        print(f"| {label} | {old:.2f} s | {new:.3f} s | {old / new:.1f}x |")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(reference(sys.argv[2]) if sys.argv[1:2] == ["--reference"] else main())
