"""The GPU kernels' tests, run in Triton's interpreter.

Triton reads the switch once, as it is imported, so they get a process of their own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from blockloom.blocks.gpu.runtime import HAS_TRITON


@pytest.mark.slow
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_kernels_match_their_references():
    tests = Path(__file__).parents[1] / "gpu"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not TestFullSizes", str(tests)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout
