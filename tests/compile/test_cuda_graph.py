"""Capturing CUDA graphs, against a stand-in for `torch.cuda`."""

import gc
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from fake_cuda import FakeCuda

from blockloom.compile.cuda_graph import CudaGraph
from blockloom.compile.replay import CapturedStep


@pytest.fixture
def cuda():
    with FakeCuda().installed() as cuda:
        yield cuda


@pytest.fixture
def capture():
    return partial(CudaGraph, device=torch.device("cuda"), others=weakref.WeakSet())


def doubling(capture, also=lambda state: None):
    state, two = torch.ones(1, 1), torch.full((1, 1), 2.0)
    return CapturedStep(lambda: (also(state.copy_(state @ two)), state + 0)[1], [state], capture)


def run(step, times):
    return [step().item() for _ in range(times)]


def assert_as_before(cuda):
    assert cuda.current is cuda.default
    assert cuda.filling is None
    assert not cuda.generator.is_capturing
    assert gc.isenabled()


def test_each_call_advances_the_state_once(cuda, capture):
    assert run(doubling(capture), 5) == [2, 4, 8, 16, 32]
    assert (cuda.captures, cuda.replays) == (1, 4)
    assert_as_before(cuda)


def test_a_graph_outlives_those_that_share_its_pool_and_stream(cuda, capture):
    first, second, third = (doubling(capture) for _ in range(3))
    assert run(first, 2) == run(second, 2) == [2, 4]
    del first
    assert len(cuda.graphs) == 1
    assert run(second, 1) == [8]
    assert run(third, 2) == [2, 4]
    assert len({(graph.pool, graph.stream) for graph in cuda.graphs}) == 1


def run_out_of_memory(cuda, state):
    if cuda.capturing:
        raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("work", "reason"), [(lambda cuda, state: state.item(), "not permitted"), (run_out_of_memory, "out of memory")]
)
def test_a_failed_capture_falls_back_and_spoils_nothing(cuda, capture, work, reason):
    earlier, failing, later = doubling(capture), doubling(capture, partial(work, cuda)), doubling(capture)
    assert run(earlier, 2) == [2, 4]
    with pytest.warns(UserWarning, match="cannot be replayed"), pytest.warns(UserWarning, match=reason):
        assert run(failing, 4) == [2, 4, 8, 16]
    assert_as_before(cuda)
    assert run(later, 3) == [2, 4, 8]
    assert run(earlier, 1) == [8]
    assert cuda.captures == 3
    assert later.captured is not None


def test_ctrl_c_during_a_capture_is_passed_on(cuda, capture):
    def interrupt(state):
        if cuda.capturing:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(doubling(capture, interrupt), 2)
    assert_as_before(cuda)


def test_torch_declares_the_private_functions_that_the_stand_in_has():
    declared = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert "def _cuda_clearCublasWorkspaces()" in declared
    assert "def _cuda_endAllocateToPool(device: _int, mempool_id" in declared
