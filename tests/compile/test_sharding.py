"""Split models in real processes, over gloo on loopback. The checks are in `support/ranks.py`."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
from family_configs import CONFIGS
from tiny import random_model, wired

import blockloom as bl

FOUR = ["logits_and_tokens_equal_one_process", "int8_equals_one_process", "int4_equals_one_process"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    bl.save(random_model(ranks.EVERY_KIND), folder / "native")
    bl.save(random_model(wired()), folder / "wired")
    bl.save(bl.load(folder / "native", quantize="int8-all"), folder / "int8")
    bl.save(bl.build(ranks.GROUPED, seed=5, dtype="float64"), folder / "grouped")
    bl.save(bl.load(folder / "grouped", quantize="int4-all"), folder / "int4")
    bl.save(bl.build(bl.load_spec("jamba-7m").replace({"num_layers": 5})), folder / "jamba-7m")
    for name, changes in ranks.FOREIGN.items():
        bl.save(random_model(bl.load_spec(CONFIGS[name] | changes), torch.float32), folder / name, "transformers")
    small = {"num_layers": 1, "schedule": {"ffn": [{"use": "latent"}]}, "spout": None, "prefix_lm": False}
    bl.save(random_model(ranks.EVERY_KIND.replace(small), torch.float32), folder / "small")
    tokenizer = bl.load_tokenizer(Path(__file__).parents[1] / "golden" / "tokenizer")
    bl.save(
        random_model(ranks.EVERY_KIND.replace({"vocab_size": len(tokenizer)})), folder / "text", tokenizer=tokenizer
    )
    return folder


@pytest.fixture(scope="module")
def two(folder):
    """The exit status and stderr of each rank. No launcher watches them, so a survivor must end by itself."""
    shared = os.environ | LOOPBACK | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, ranks.__file__, folder, *ranks.CHECKS]
    processes = []
    for rank in "01":
        with (folder / f"{rank}.log").open("w") as log:
            processes.append(subprocess.Popen(command, env=shared | {"RANK": rank}, stderr=log))
    try:
        return [(process.wait(500), (folder / f"{rank}.log").read_text()) for rank, process in enumerate(processes)]
    finally:
        for process in processes:
            process.kill()


def failures(folder, count, name):
    results = [json.loads((folder / f"{rank}-of-{count}.json").read_text()) for rank in range(count)]
    return "\n".join(filter(None, (result.get(name, "an earlier check failed") for result in results)))


def test_two_ranks_equal_one_process_and_end_together(folder, two):
    """One test, so that parallel runners start the ranks only once."""
    for name in ranks.CHECKS:
        assert not (failed := failures(folder, 2, name)), f"{name}\n{failed}"
    (status, errors), (killed, _) = two
    assert (status, killed) == (2, -signal.SIGKILL)
    assert "error: rank 0 lost another rank" in errors
    assert "Traceback" not in errors


@pytest.mark.slow
@pytest.mark.exhaustive
def test_four_ranks_under_torchrun_split_tensors_and_experts(folder):
    address = "--master-addr", "127.0.0.1", "--master-port", free_port()
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "4", *address, ranks.__file__]
    subprocess.run([*command, folder, *FOUR], env=os.environ | LOOPBACK, timeout=500, check=True)
    for name in FOUR:
        assert not (failed := failures(folder, 4, name)), f"{name}\n{failed}"
