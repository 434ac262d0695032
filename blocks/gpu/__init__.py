"""Kernels for NVIDIA GPUs, written in Triton, and the torch ops that launch them.

`ops`, `runtime` and `tiles` load without Triton; the other modules are imported when a kernel is first launched.
"""
