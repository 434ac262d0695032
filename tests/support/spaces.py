"""A tiny search space, and a worker process that searches it."""

import json
import subprocess
import sys

BASE = {
    "vocab_size": 16,
    "hidden_size": 16,
    "num_layers": 2,
    "blocks": {
        "ssm": {"kind": "mamba", "state_size": 4},
        "attn": {"kind": "attention", "num_heads": 2},
        "dense": {"kind": "mlp", "intermediate_size": 32},
    },
    "schedule": {"mixer": [{"use": "ssm"}, {"use": "attn", "period": 2, "offset": 1}], "ffn": [{"use": "dense"}]},
}
VARY = {
    "num_layers": {"min": 1, "max": 6},
    "blocks.ssm.state_size": [2, 4, 8],
    "schedule.mixer.1.period": [1, 2, 3],
    "schedule.mixer.1.offset": [0, 1, 2],
}

# Says when it is ready and when each trial starts, and ends a trial for each line that it is sent.
_WORKER = """
import json, sys, blockloom as bl
search, (space, output, options) = bl.search, json.loads(sys.argv[1])
def depth(trained):
    print(trained.spec.name, flush=True)
    sys.stdin.readline()
    return trained.spec.num_layers
print("ready", flush=True)
sys.stdin.readline()
search(space, output, maximize={"depth": depth}, **options)
"""
DEPTH = {"depth": lambda trained: trained.spec.num_layers}


def space(**changes):
    return {"base": BASE, "vary": VARY, "objectives": ["parameters", "cache_bytes"]} | changes


def start_worker(stack, output, **options):
    command = [sys.executable, "-c", _WORKER, json.dumps([space(), str(output), options])]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process
