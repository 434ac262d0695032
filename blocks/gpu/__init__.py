"""Kernels for NVIDIA GPUs, written in Triton, and the torch ops that launch them.

The ops, `runtime` and `tiles` load without Triton. A kernel's module is imported when it is first launched.
"""
