"""The GPU kernels compile, as their launchers specialise them for real models. No GPU is needed.

Each case is compiled for an H100. Those in `EVERYWHERE`, which between them hold every kernel, are also compiled for
an A100 and an RTX 50.
"""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from launch_counts import RunningLaunchers

from blockloom.blocks import ops
from blockloom.blocks.gpu import runtime
from blockloom.blocks.ops.dispatch import gpu_ops
from blockloom.engine.sampling import sample

pytest.importorskip("triton", reason="needs Triton")

SHARED_MEMORY = 99 * 1024  # what a consumer card gives a program; an H100 gives 227 KiB
BF16, FP16, FP32, INT8, INT4 = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.uint8
meta = partial(torch.empty, device="meta")


def integers(*shape):
    return meta(shape, dtype=torch.int64)


def product(dtype, format, tokens, shape, gated=False):
    """With an activation if `gated`, and else with a residual."""
    *rows, k = shape
    weight = meta(*rows, k // 2 if format == INT4 else k, dtype=format)
    scale = {INT8: meta(rows), INT4: meta(*rows, k // 32, dtype=FP16)}.get(format)
    choices = integers(tokens, 2) if len(shape) == 3 else None
    residual = meta(tokens, 1 if choices is None else 2, rows[-1], dtype=dtype)
    epilogue = ops.Epilogue("silu", True) if gated else ops.Epilogue(residual=residual)
    ops.project(meta(tokens, 1, k, dtype=dtype), weight, scale, None, choices, epilogue)


def expert_training(dtype):
    x, weight = (meta(shape, dtype=dtype, requires_grad=True) for shape in ((4096, 1, 2048), (128, 1536, 2048)))
    y = ops.expert_linear(x, weight, integers(4096, 8))
    y.backward(torch.empty_like(y))


def scan(dtype, tokens, trains=False):
    wide, narrow = (meta(1, tokens, size, dtype=dtype, requires_grad=trains) for size in (5120, 16))
    weights = meta(16, 5120), meta(5120), meta(5120)
    y = ops.selective_scan(wide, wide, narrow, narrow, wide, *weights, meta(1, 16, 5120), integers(1))
    if trains:
        y.backward(torch.empty_like(y))


def convolution(tokens):
    x, weight = meta(1, tokens, 8192, dtype=BF16), meta(4, 8192, dtype=BF16)
    ops.causal_conv(x, weight, weight[0], meta(1, 3, 8192), integers(1), F.silu)


def linear_attention(tokens, depth, width, delta, by_channel=False):
    keys, v = meta(1, tokens, 16, depth, dtype=BF16), meta(1, tokens, 32, width, dtype=BF16)
    log_decay, state = meta(1, tokens, 32, *[depth] * by_channel), meta(1, 32, depth, width)
    recurrence = ops.gated_delta_rule if delta else ops.linear_attention
    recurrence(keys, keys, v, log_decay, meta(1, tokens, 32), state, integers(1))


def attention(dtype, tokens, heads, groups, size, has_options=False):
    q, cache = meta(1, tokens, heads, size, dtype=dtype), meta(1, groups, 2**18, size, dtype=dtype)
    window = (integers(1, tokens), 4) if has_options else ()
    softmax = ops.Softmax(50.0, meta(heads, dtype=dtype)) if has_options else ops.Softmax()
    ops.attention(q, cache, cache, integers(1, tokens), integers(1), *window, softmax=softmax)


def latent_attention(dtype, tokens):
    q, latents, up = (
        meta(shape, dtype=dtype) for shape in ((1, tokens, 128, 192), (1, 1, 2**17, 576), (128, 256, 512))
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        ops.latent_attention(q, latents, up, integers(1, tokens), integers(1))


def sampling():
    sample(meta(4, 151_936, dtype=BF16), meta(4, 5), integers(4))


# The kernels that each call launches, the call, and its arguments.
EVERYWHERE = [
    ("gemv", product, BF16, INT4, 1, (16384, 2560), True),
    ("multiply add_splits", product, BF16, INT4, 64, (2560, 8192)),
    ("group multiply group multiply group weight_gradient", expert_training, BF16),
    ("scan", scan, BF16, 4096),
    ("scan backward", scan, BF16, 4096, True),
    ("convolve", convolution, 4096),
    ("step", linear_attention, 1, 128, 128, True, True),
    ("within_chunks across_chunks", linear_attention, 4096, 128, 128, True),
    ("within_chunks across_chunks", linear_attention, 4096, 128, 128, True, True),
    ("attend", attention, BF16, 4096, 32, 8, 128),
    ("attend merge", latent_attention, BF16, 1),
    ("sample", sampling),
]
OTHERS = [
    ("gemv", product, FP16, INT8, 1, (16, 4096, 14336)),
    ("multiply add_splits", product, FP16, INT8, 64, (2560, 8192)),
    ("multiply", product, FP32, BF16, 4096, (512, 2048)),  # a router
    ("multiply", product, BF16, INT4, 4096, (16384, 2560), True),
    ("group multiply", product, BF16, INT8, 4096, (16, 28672, 4096), True),
    ("group multiply", product, BF16, BF16, 256, (16, 4096, 14336)),
    ("scan", scan, FP16, 1),
    ("convolve", convolution, 1),
    ("within_chunks across_chunks", linear_attention, 4096, 256, 128, False),
    ("attend merge", attention, FP16, 1, 64, 8, 64, True),
    ("attend", attention, FP32, 4096, 32, 8, 128),
    ("attend", attention, BF16, 4096, 8, 4, 256),
    ("attend", latent_attention, FP32, 4096),
]
QUICK = [
    ("gemv", product, BF16, BF16, 1, (512, 1024, 2048), True),
    ("multiply add_splits", product, BF16, INT8, 8, (2560, 8192)),
    ("step", linear_attention, 1, 128, 64, False),
    ("attend merge", attention, BF16, 1, 20, 1, 128),
]


def cases(capabilities, rows, *marks):
    for kernels, call, *arguments in rows:
        name = "-".join([call.__name__, *(str(argument).removeprefix("torch.") for argument in arguments)])
        for capability in capabilities:
            yield pytest.param(
                capability, kernels, partial(call, *arguments), id=f"sm_{capability}-{name}", marks=marks
            )


@pytest.mark.parametrize(
    ("capability", "kernels", "call"),
    [*cases([90], QUICK), *cases([90], OTHERS, pytest.mark.slow), *cases([80, 90, 120], EVERYWHERE, pytest.mark.slow)],
)
def test_kernels_compile_and_fit_shared_memory(monkeypatch, capability, kernels, call):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    driver = SimpleNamespace(
        get_current_device=lambda: f"an absent sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    names = []

    def launch(name, grid, *operands, **constants):
        assert all(0 < size <= most for size, most in zip(grid, (2**31 - 1, 65535, 65535), strict=False))
        compiled = runtime.kernel(name).run(*operands, grid=grid, warmup=True, **constants)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY
        assert ("tf32" in compiled.asm["ptx"]) == name.endswith("_chunks")
        is_large = max(constants.get("QUERIES", 0), constants.get("PAIRS", 0)) == 128
        assert "wgmma" in compiled.asm["ptx"] or capability != 90 or not is_large
        names.append(name.partition(":")[2])

    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(runtime, "launch", launch)
    with gpu_ops(), RunningLaunchers():
        call()
    assert names == kernels.split()
