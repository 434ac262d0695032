"""Kernels for CPUs, written in Numba, and the torch ops that launch them.

`ops`, `runtime` and `target` load without Numba; the other modules are imported only to compile a kernel.
"""
