"""What a GPU needs besides torch is checked first, and named if it is missing."""

import pytest
import torch

import blockloom as bl
from blockloom.blocks.gpu import runtime
from blockloom.compile.export.aot import check_cuda_toolkit
from blockloom.compile.regions import check_backend

CUDA = torch.device("cuda")
NEEDS = {"HAS_TRITON": "Triton for CUDA", "_HAS_COMPILER": "C compiler", "_HAS_HEADERS": "Python.h"}


@pytest.fixture(autouse=True)
def _everything_is_there(monkeypatch):
    for flag in NEEDS:
        monkeypatch.setattr(runtime, flag, True)


@pytest.mark.parametrize(("flag", "message"), NEEDS.items())
def test_what_triton_lacks_is_named(monkeypatch, flag, message):
    monkeypatch.setattr(runtime, flag, False)
    with pytest.warns(UserWarning, match=message):
        assert not runtime.supports(CUDA)
    for check in (lambda: check_backend("inductor", CUDA), check_cuda_toolkit):
        with pytest.raises(bl.BackendError, match=message):
            check()
    check_backend("eager", CUDA)


def test_compiling_ahead_needs_the_toolkit(monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", None)
    with pytest.raises(bl.BackendError, match="CUDA_HOME"):
        check_cuda_toolkit()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_devices_number_never_means_the_cpu():
    with pytest.raises(bl.BlockloomError, match="device"):
        bl.train("jamba-7m", "mqar", device=0, steps=1)
