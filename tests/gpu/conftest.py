"""These tests need a CUDA GPU. With TRITON_INTERPRET=1, those that take `device` run on the CPU instead."""

import pytest
import torch
from kernel_checks import IS_INTERPRETED, TOLERANCE

from blockloom.blocks.gpu.runtime import HAS_TRITON
from blockloom.blocks.ops.dispatch import gpu_ops


@pytest.fixture(scope="module")
def cuda():
    if not (torch.cuda.is_available() and HAS_TRITON):
        pytest.skip("needs a CUDA GPU and Triton")
    return torch.device("cuda")


@pytest.fixture(scope="module")
def device(request):
    """Where the kernels run."""
    if not IS_INTERPRETED:
        yield request.getfixturevalue("cuda")
        return
    from triton.runtime import interpreter

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        # Triton 3.6 reads a loop's bounds with int(array), which NumPy 2.4 refuses.
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with pytest.MonkeyPatch.context() as patch, gpu_ops():
        patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
        yield torch.device("cpu")


@pytest.fixture(scope="module", params=list(TOLERANCE), ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and device.type == "cpu":
        pytest.skip("the interpreter has no bfloat16")
    return request.param


@pytest.fixture
def seeded_inference():
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield
