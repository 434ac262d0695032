"""The products as other processors get them: `python other_processors.py run|compile PROCESSOR`.

`run` takes the processor's vector width and tiles, and the portable integer route, and runs them on this one.
`compile` only builds the kernels, with the processor's own instructions.
"""

import importlib.util
import os
import sys
from itertools import product
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"
PROCESSORS = {
    "avx-vnni": ("x86_64", "alderlake", f"{AVX2},+avxvnni"),
    "avx512": ("x86_64", "skylake-avx512", AVX512),
    "avx512-vnni": ("x86_64", "znver4", f"{AVX512},+avx512vnni,+avx512bf16"),
    "arm": ("aarch64", "neoverse-n1", "+neon"),
}


def load_target(processor):
    """Import `target` as that processor would, before anything has read it."""
    machine, name, features = PROCESSORS[processor]
    path = Path(importlib.util.find_spec("blockloom").origin).parent / "blocks" / "cpu" / "target.py"
    spec = importlib.util.spec_from_file_location("blockloom.blocks.cpu.target", path)
    target = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    variables = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    with mock.patch.dict(os.environ, variables), mock.patch("platform.machine", return_value=machine):
        spec.loader.exec_module(target)
    return target


def run(processor):
    import pytest

    target = load_target(processor)
    target.VNNI = target.SUMS_IN_16_BITS = target.BF16_DOT = False
    target.CPU_NAME, target.FEATURES = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # some tests use more threads than there are cores
    tests = str(Path(__file__).parents[1] / "blocks" / "test_products.py")
    sys.exit(
        pytest.main(["-q", "-p", "no:cacheprovider", "-m", "not slow", "-k", "(int8 or int4) and not epilogue", tests])
    )


def compile_only(processor):
    target = load_target(processor)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{PROCESSORS[processor][0]}-unknown-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(target.CPU_NAME, target.FEATURES, opt=2)
    if processor != "arm":  # Numba itself generates code too, so it needs the instructions
        os.environ.update(NUMBA_CPU_NAME=target.CPU_NAME, NUMBA_CPU_FEATURES=target.FEATURES)

    from blockloom.blocks.cpu import codegen, kernel_cache

    def for_machine(text, parse=llvm.parse_assembly):
        module = parse(text)
        if "cfunc" in text:
            module.triple, module.data_layout = triple, str(machine.target_data)
        return module

    patched_llvm = mock.Mock(wraps=llvm, parse_assembly=for_machine)
    with mock.patch.multiple(codegen, target_machine=lambda: machine, llvm=patched_llvm):
        for kernel, types in launched_kernels():
            assert kernel_cache.object_code(kernel, types)


def launched_kernels():
    """Those of the integer products and of the cache's 16-bit writes, with the types of their arguments. None runs."""
    import torch

    from blockloom.blocks.cpu import matmul_op, row_wise_ops, runtime
    from blockloom.blocks.weight_formats import INT4, INT8

    values, entries, zero = torch.randn(32, 512), torch.randn(1, 1, 8), torch.tensor([0])
    with mock.patch.object(runtime, "skips_launch", return_value=True) as skipped:
        for format, tokens in product((INT8, INT4), (1, 16)):
            scale = format.scales(values, lambda own: own)
            matmul_op.matmul(values[:tokens], format.quantize(values, scale), None, True, scale)
        for dtype in torch.bfloat16, torch.float16:
            row_wise_ops.store_entries(*torch.zeros(2, 1, 1, 1, 8, dtype=dtype), entries, entries, zero, zero)
    signatures = {call.args[0] for call in skipped.call_args_list}
    assert len(signatures) == 8
    return signatures


if __name__ == "__main__":
    {"run": run, "compile": compile_only}[sys.argv[1]](sys.argv[2])
