"""Seconds from `blockloom generate` to its end, cold and in a later process: `python benchmarks/startup.py`."""

import os
import subprocess
import sys
import tempfile
import time

IDS = ",".join(map(str, range(1, 17)))


def run(checkpoint: str, cache: str, tokens: int) -> str:
    # Inductor keeps its precompiled headers under the temporary folder, so that is fresh too.
    environment = os.environ | {"BLOCKLOOM_CACHE_DIR": cache, "TMPDIR": cache}
    command = [sys.executable, "-m", "blockloom", "generate", checkpoint, "--ids", IDS, "-n", str(tokens)]
    start = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return f"{time.perf_counter() - start:5.1f} s ({usage.ru_maxrss / 1024:,.0f} MiB)"


def main() -> None:
    for preset, layers in (("jamba-7m", 8), ("jamba-320m", 16), ("jamba-320m", 64)):
        with tempfile.TemporaryDirectory() as checkpoint:
            convert = ["convert", preset, checkpoint, "--dtype", "bfloat16", "--set", f"num_layers={layers}"]
            subprocess.run([sys.executable, "-m", "blockloom", *convert], check=True, capture_output=True)
            for tokens in (1, 8):
                with tempfile.TemporaryDirectory() as cache:
                    cold, later = (run(checkpoint, cache, tokens) for _ in range(2))
                print(f"{preset}, {layers} layers, {tokens} new: cold {cold}, later {later}", flush=True)


if __name__ == "__main__":
    main()
