"""Seconds for a whole process that answers one chat prompt, against transformers: `python benchmarks/startup.py`.

Each case runs with empty caches, and then again. The checkpoint is in the system's file cache throughout, and Python
may keep its bytecode, as it does for an installed package.
"""

import argparse
import fcntl
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from blockloom.blocks.cpu.background import LOCK
from blockloom.common.hub import fetch

ENGINE = """
import sys
import blockloom as bl
folder, prompt, tokens, quantize = sys.argv[1:]
engine = bl.Engine(bl.load(folder, quantize=quantize or None))
print(engine.generate(prompt, int(tokens), chat=True, temperature=0, ignore_eos=True))
"""
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, prompt, tokens = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
chat = [{"role": "user", "content": prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
ids = model.generate(**inputs, min_new_tokens=int(tokens), max_new_tokens=int(tokens), do_sample=False)
print(tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :]))
"""


def run(arguments: list[str], cache: str) -> tuple[float, str]:
    """A Python process's time, and what it printed."""
    # Inductor keeps its precompiled headers under the temporary folder, so that is fresh too.
    environment = os.environ | {"BLOCKLOOM_CACHE_DIR": cache, "TMPDIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start, done.stdout.strip()


def wait_for_kernels(cache: str) -> float:
    """Seconds until the process that compiles kernels in the background has ended."""
    start = time.perf_counter()
    with open(Path(cache, "kernels", LOCK), "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", default="32")
    parser.add_argument("--quantize", default="", help="ours only; transformers runs the checkpoint as it is")
    parser.add_argument("--repeats", type=int, default=3, help="of each run with warm caches; the median counts")
    parser.add_argument("--interfaces", nargs="+", choices=["command", "engine"], default=["command", "engine"])
    parser.add_argument("--no-graphs", action="store_true", help="leave out the case that needs a minute to compile")
    options = parser.parse_args()
    job = [str(fetch(options.checkpoint, ["*.json", "*.txt", "*.jinja", "*.safetensors"])), options.prompt]
    command = ["-m", "blockloom", "generate", *job, "--chat", "-n", options.tokens, "--temperature=0", "--ignore-eos"]
    command += ["--quantize", options.quantize] if options.quantize else []
    interfaces = {"command": command, "engine": ["-c", ENGINE, *job, options.tokens, options.quantize]}

    def median(arguments: list[str], cache: str) -> tuple[float, str]:
        times, replies = zip(*(run(arguments, cache) for _ in range(options.repeats)), strict=True)
        return statistics.median(times), replies[-1]

    with tempfile.TemporaryDirectory() as cache:
        peer, reply = median(["-c", TRANSFORMERS, *job, options.tokens], cache)
    print(f"transformers: {peer:.1f} s\n  {reply!r}", flush=True)

    def report(case: str, seconds: float, reply: str) -> None:
        print(f"{case}: {seconds:.1f} s, {seconds / peer:.2f} of transformers' time\n  {reply!r}", flush=True)

    for name in options.interfaces:
        with tempfile.TemporaryDirectory() as cache:
            report(f"{name}, empty caches", *run(interfaces[name], cache))
            print(f"  its kernels then compile in the background for {wait_for_kernels(cache):.0f} s", flush=True)
            report(f"{name}, later", *median(interfaces[name], cache))
            if not options.no_graphs:
                run([*command, "--backend", "inductor"], cache)
                report(f"{name}, once graphs have been compiled", *median(interfaces[name], cache))
            wait_for_kernels(cache)


if __name__ == "__main__":
    main()
