import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from blockloom.blocks.cpu import deferral
from blockloom.compile import stored_graphs

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores

# Or each process that compiles would first spend seconds on trying the C++ compiler with every instruction set.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"

# A shell starts a background job with SIGINT ignored, and then no test could press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would search all that the tests have imported


@pytest.fixture(scope="session", autouse=True)
def same_path_in_every_run(tmp_path_factory):
    """What earlier runs have cached must not decide which path a test takes: no graphs, and every kernel."""
    folder = tmp_path_factory.mktemp("graphs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored_graphs, "cache_folder", lambda name: folder)
        patch.setattr(deferral, "is_cached", lambda kernel, types: True)
        yield
