"""A step that is captured once and then replayed: by a CUDA graph on a GPU, by a recording of its launches on a CPU.

The step must read and write fixed tensors, and take the same course whatever they hold.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

Step = Callable[[], Tensor]


class Capture(Protocol):
    """The constructor runs the step once. A call does the step's work again, and leaves the output in `result`."""

    result: Tensor
    is_static: bool  # false if the step was seen to depend on values
    needs_check: bool  # true if some of the step's work might have gone unseen

    def __call__(self) -> None: ...


class CapturedStep:
    """Runs the step as it is the first time, when it may compile; captures it the second; and from then on replays it.

    `state` holds every tensor that the step both reads and overwrites. The next call may overwrite what one returns.
    Ranks that run the step together must run it equally often, so each decision goes through `agree`.
    A run during which `uncompiled_calls` rises does not count, since the step is not yet in its final form.
    """

    def __init__(
        self,
        step: Step,
        state: Sequence[Tensor],
        capture: Callable[[Step], Capture],
        agree: Callable[[bool], bool] = bool,
        uncompiled_calls: Callable[[], int] = int,
    ) -> None:
        self.uncompiled_calls = uncompiled_calls
        self.step, self.state, self.capture, self.agree = step, state, capture, agree
        self.captured: Capture | None = None
        self.has_run = self.refused = False

    def __call__(self) -> Tensor:
        if self.captured is not None:
            self.captured()
            return self.captured.result
        if self.has_run and not self.refused:
            return self._capture()
        before, result = self.uncompiled_calls(), self.step()
        self.has_run = self.uncompiled_calls() == before
        return result

    def _capture(self) -> Tensor:
        """Capture the step, undo that run, and replay it. The capture is kept only if the two give the same."""
        before = [tensor.clone() for tensor in self.state]

        def restore() -> None:
            for tensor, saved in zip(self.state, before, strict=True):
                tensor.copy_(saved)

        captured = self.capture(self.step)
        outcome = [captured.result, *self.state] if captured.needs_check else []
        expected = [tensor.clone() for tensor in outcome]
        restore()
        if self.agree(captured.is_static):
            captured.result.fill_(torch.nan)
            captured()
            pairs = zip(outcome, expected, strict=True)
            if self.agree(all(a.allclose(b, rtol=0, atol=0, equal_nan=True) for a, b in pairs)):
                self.captured = captured
                return captured.result
            restore()
        self.refused = True
        warnings.warn("a block's step cannot be replayed, so every layer is called from Python", stacklevel=2)
        return self.step()
