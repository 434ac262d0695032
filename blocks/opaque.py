"""Making a kernel's launcher a torch op, which a compiler calls without looking inside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cpu.deferral import leave_if_deferred
from .memory import with_huge_pages

Op = Callable[..., Any]


class OpFamily:
    """The ops of one namespace, on the given kinds of device."""

    def __init__(self, namespace: str, *devices: str) -> None:
        self.namespace, self.devices, self.library = namespace, devices, torch.library.Library(namespace, "DEF")

    def __call__(self, schema: str, result: Op) -> Callable[[Callable[..., None]], Op]:
        """Register `run(out, *arguments)` as an op whose output is `out = result(*arguments)`.

        That is a tensor or a list of them, or None for an op that only changes its arguments.
        """

        def decorate(run: Callable[..., None]) -> Any:
            def op(*arguments: Any) -> Any:
                out = result(*arguments)
                first = arguments[0] if out is None else out[0] if isinstance(out, list) else out
                if first.numel():
                    if out is not None:
                        with_huge_pages(first)
                    with torch.cuda.device_of(first):  # Triton launches on the current device
                        run(out, *arguments)
                    leave_if_deferred()
                return out

            name = run.__name__
            self.library.define(name + schema, tags=[torch.Tag.needs_exact_strides])
            for device in self.devices:
                self.library.impl(name, op, device)
            self.library.impl(name, result, "Meta")
            return getattr(getattr(torch.ops, self.namespace), name).default

        return decorate


def as_rows(x: Tensor, inner: int = 1) -> Tensor:
    """`x` as the kernels take it: evenly spaced rows, each of which holds its last `inner` axes densely."""
    rows = x.flatten(0, -inner - 1) if x.ndim > inner else x.unsqueeze(0)
    return rows if rows.stride(-1) == 1 and (inner == 1 or rows.stride(1) == rows.shape[2]) else rows.contiguous()
