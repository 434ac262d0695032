"""The processor that kernels are compiled for, and the register tile that suits it.

Numba's `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` override the host's, which lets one machine test narrower ones.
"""

import os
import platform

import llvmlite.binding as llvm

_ARM = platform.machine().lower() in ("arm64", "aarch64")

CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES: str = os.environ.get("NUMBA_CPU_FEATURES") or ("" if _ARM else llvm.get_host_cpu_features().flatten())

_HAS = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
_WIDE = {"avx512f", "avx512bw", "avx512vl"} <= _HAS

SUPPORTED = os.name == "posix" and (_ARM or {"avx2", "fma", "f16c"} <= _HAS)
X86 = not _ARM
BF16_DOT = _WIDE and "avx512bf16" in _HAS  # multiplies pairs of bfloat16 at twice the float32 rate
VNNI = "avx512vnni" in _HAS if _WIDE else "avxvnni" in _HAS  # adds the products of four bytes to each 32-bit lane
SUMS_IN_16_BITS = X86 and not VNNI  # without it, x86 adds the products of two bytes in 16 bits
FAST_MASKS = _WIDE  # loading or storing part of a vector costs no more than the whole
LANES = 16 if _WIDE else 4 if _ARM else 8  # float32 values in a vector
ROWS = 8 if _WIDE or _ARM else 4  # a tile of ROWS x 3 vectors nearly fills the 32 or 16 registers
PANEL = 3 * LANES
PANEL_BLOCK_ROWS = 128  # the rows of weights that meet each panel of a product's inputs in turn
INT4_GROUP, INT8_GROUP = 32, 16  # the input values that share a scale; with 32, int8's KL would be a quarter higher
INTEGER_TILE, FLOAT_TILE = (4, 8) if ROWS == 8 else (3, 6)  # the pairs whose sums in `batched.py` fill the registers
GEMV_STREAMS = 2 if _WIDE else 4  # a core reads memory fastest in this many places at once, as measured on Zen 5 and 3
GEMV_PREFETCH = 3072  # bytes; how far ahead of its reading each stream is prefetched
GEMV_PAIRS = 4 if _WIDE else 2  # those that share one reading of the weights, in the registers
FUSED_ACTIVATIONS = (None, "silu", "relu", "relu2", "gelu_tanh")  # those that a product's epilogue can apply
SCAN_CHUNK = 16  # tokens; training keeps the state before each such run, and computes the others again
WORDS = 32  # in a replayed call: the address of the function, then its arguments, each an integer or a pointer
CLAIM_WORDS = 16  # for each part of a launch in `helping.py`; no two parts then share a cache line
ENTRY = "blockloom_kernel"  # void (int64 first_part, int64 end_part, int64 *parts_and_arguments)


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = llvm.Target.from_triple(llvm.get_process_triple())
    return host.create_target_machine(CPU_NAME, FEATURES, opt=3, codemodel="jitdefault", jit=True)
