"""The runner of the TensorRT backend."""

import time
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.export import ExportedProgram

from blockloom.common.errors import BackendError
from blockloom.compile.export import programs
from blockloom.compile.export.lowering import for_tensorrt
from blockloom.compile.export.tracing import state_of, trace, weights_of
from blockloom.compile.regions import Compiler
from blockloom.compile.tensorrt import Program, build_engine
from blockloom.graphs.cache import Cache
from blockloom.graphs.model import Model

from .runner import ModelRunner


class TensorRTRunner(ModelRunner):
    """An engine has fixed shapes and builds slowly, so calls are padded to a few sizes, each built when first met."""

    compile_program: Callable[[ExportedProgram], Program] = staticmethod(build_engine)

    def __init__(self, model: Model, slots: int, max_length: int, compiler: Compiler) -> None:
        if model.is_divided:
            raise BackendError("TensorRT takes a whole model on one device; on several, use the inductor backend")
        super().__init__(model, slots, max_length, compiler)
        if self.has_hooks:
            raise BackendError("TensorRT cannot run forward hooks; remove them, or use the inductor backend")
        self.rounds_rows = True
        self._programs: dict[Hashable, Program] = {}
        self._arguments = list(weights_of(model).values())

    def logits(self, x: Tensor) -> Tensor:
        flat = x.flatten(0, 1)
        logits = self._run("head", programs.score, [_padded(flat, 0, _width(len(flat)))])
        return logits[: len(flat)].unflatten(0, x.shape[:2])

    def _run_chunk(self, slot: int, tokens: Tensor, counts: Tensor, prefix: Tensor | None, last_only: bool) -> Tensor:
        rows, width = self.rounded(len(tokens)), min(_width(tokens.shape[1]), self.cache.max_length)
        first = min(slot, self.cache.batch_size - rows)  # so that the extra rows lie within the cache
        skipped = slot - first
        inputs = [_padded(tokens, skipped, rows, width), _padded(counts, skipped, rows)]
        if self.model.spec.prefix_lm:  # one engine serves chunks with and without a prefix
            prefix = torch.zeros_like(tokens, dtype=torch.bool) if prefix is None else prefix
            inputs.append(_padded(prefix, skipped, rows, width))
        return self._run("prefill", programs.advance, inputs, self._rows(first, rows))[skipped:]

    def _decode_logits(self, tokens: Tensor) -> Tensor:
        rows = len(tokens)
        inputs = [tokens, self._counts.first(rows), self._generated.first(rows).unsqueeze(1)]
        return self._run("decode", programs.step, [tensor.clone() for tensor in inputs], self._rows(0, rows))

    def _run(
        self, label: str, function: Callable[..., Tensor], inputs: list[Tensor], cache: Cache | None = None
    ) -> Tensor:
        """Call the program of `function`, and advance `cache`."""
        key = label, inputs[0].shape
        if key not in self._programs:
            self.compiler.progress(f"Building a TensorRT engine for {label}")
            start = time.perf_counter()
            self._programs[key] = self.compile_program(trace(function, self.model, cache, inputs, for_tensorrt()))
            self.compiler.seconds += time.perf_counter() - start
        state = list(state_of(cache).values())
        result, *advanced = self._programs[key](*inputs, *state, *self._arguments)
        for tensor, values in zip(state, advanced, strict=True):
            tensor.copy_(values)
        return result


def _width(tokens: int) -> int:
    """The first of 16, 64, 256, ... that holds them."""
    width = 16
    while width < tokens:
        width *= 4
    return width


def _padded(x: Tensor, skipped: int, *sizes: int) -> Tensor:
    """Zeros whose first axes have these sizes, with `x` in the rows from `skipped` on."""
    padded = x.new_zeros(*sizes, *x.shape[len(sizes) :])
    padded[skipped:][tuple(map(slice, x.shape))] = x
    return padded
