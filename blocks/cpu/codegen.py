"""From a Numba kernel to object code that runs without Numba or Python."""

from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .simd import BFLOAT16, FLOAT16, OPTIONS, PAIR
from .target import ENTRY, target_machine

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int8: types.int8,
    torch.uint8: types.uint8,
    torch.int32: PAIR,
    torch.int64: types.int64,
}


def compile_kernel(kernel: Any, dtypes: Sequence[Any]) -> bytes:
    """An object file whose `ENTRY` unpacks arguments of these dtypes, or `int`, and runs the kernel's parts."""
    signature = types.Tuple([types.int64 if dtype is int else types.CPointer(_ELEMENTS[dtype]) for dtype in dtypes])

    @intrinsic
    def unpack(typing: Any, block: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            values = []
            for index, kind in enumerate(signature, start=1):
                word = builder.gep(arguments[0], [ir.IntType(64)(index)])
                values.append(builder.load(builder.bitcast(word, context.get_value_type(kind).as_pointer())))
            return context.make_tuple(builder, signature, values)

        return signature(block), emit

    def entry(first: int, end: int, block: Any) -> None:
        for part in range(first, end):
            kernel(part, block[0], *unpack(block))

    compiled = numba.cfunc(types.void(types.int64, types.int64, types.CPointer(types.int64)), **OPTIONS)(entry)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.get_function(compiled.native_name).name = ENTRY
    for function in module.functions:
        if not function.is_declaration and function.name != ENTRY:
            function.linkage = "internal"
    machine = target_machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()  # what was inlined needs no code of its own
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    if any(function.name.startswith(("numba_", "NRT_")) for function in module.functions if function.is_declaration):
        raise TypeError(f"{kernel.__name__} can raise or allocate, so it would not run without Numba's runtime")
    code: bytes = machine.emit_object(module)
    return code
