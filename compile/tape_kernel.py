"""The kernel that plays a tape of native calls on several threads.

Threads take tasks from a queue and never meet at a barrier, so a tape plays correctly with any number of threads.
"""

from llvmlite import ir
from numba import types

from blockloom.blocks.cpu.helping import increment
from blockloom.blocks.cpu.simd import I32, I64, INT, Pointer, call, kernel, offset, primitive
from blockloom.blocks.cpu.target import WORDS, X86

_TAKEN, _DONE, _LEFT = 0, 16, 1  # the first two on different cache lines
_PATIENCE = 2000  # waits before a thread lets another have its core


@primitive(INT, None)
def _peek(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.load_atomic(counter, "acquire", 8)


@primitive(types.none, types.boolean)
def _wait(builder: ir.IRBuilder, give_way: ir.Value) -> None:
    if X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    with builder.if_then(give_way, likely=False):
        call(builder, "sched_yield", I32)


@primitive(types.none, None)
def _invoke(builder: ir.IRBuilder, words: ir.Value) -> None:
    """Call a C function of pointers and integers. It ignores the words beyond its own arguments."""
    address, *arguments = (builder.load(builder.gep(words, [I64(index)])) for index in range(WORDS))
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


@kernel
def play(part: int, parts: int, calls: Pointer, tasks: Pointer, counters: Pointer, count: int) -> None:
    while True:
        task = increment(offset(counters, _TAKEN))
        if task >= count:
            break
        waits = 0
        while _peek(offset(counters, _DONE)) < tasks[3 * task + 2]:
            waits += 1
            _wait(waits > _PATIENCE)
        for index in range(tasks[3 * task], tasks[3 * task + 1]):
            _invoke(offset(calls, index * WORDS))
        increment(offset(counters, _DONE))
    if increment(offset(counters, _LEFT)) == parts - 1:  # the last to leave rewinds the tape
        counters[_TAKEN] = counters[_DONE] = counters[_LEFT] = 0
