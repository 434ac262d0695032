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
    """Making one runs the step once. Calling it does the step's work again, and leaves it in `result`."""

    result: Tensor
    is_static: bool  # false if the step was seen to depend on values
    needs_check: bool  # true if some of the step's work might have gone unseen

    def __call__(self) -> None: ...


class Replayed:
    """Runs the step as it is the first time, when it may compile; captures it the second; and from then on replays it.

    `state` holds every tensor that the step both reads and overwrites. The next call may overwrite what one returns.
    Ranks that run the step together must run it equally often, so each decision goes through `agree`.
    """

    def __init__(
        self,
        step: Step,
        state: Sequence[Tensor],
        capture: Callable[[Step], Capture],
        agree: Callable[[bool], bool] = bool,
    ) -> None:
        self.step, self.state, self.capture, self.agree = step, state, capture, agree
        self.recording: Capture | None = None
        self.has_run = self.refused = False

    def __call__(self) -> Tensor:
        if self.recording is not None:
            self.recording()
            return self.recording.result
        if self.has_run and not self.refused:
            return self._record()
        result, self.has_run = self.step(), True
        return result

    def _record(self) -> Tensor:
        """The capture's own run leaves no trace in the state."""
        before = [tensor.clone() for tensor in self.state]

        def restore() -> None:
            for tensor, saved in zip(self.state, before, strict=True):
                tensor.copy_(saved)

        recording = self.capture(self.step)
        outcome = [recording.result, *self.state] if recording.needs_check else []
        expected = [tensor.clone() for tensor in outcome]
        restore()
        if self.agree(recording.is_static):
            recording.result.fill_(torch.nan)
            recording()
            pairs = zip(outcome, expected, strict=True)
            if self.agree(all(a.allclose(b, rtol=0, atol=0, equal_nan=True) for a, b in pairs)):
                self.recording = recording
                return recording.result
            restore()
        self.refused = True
        warnings.warn("a block's step cannot be replayed, so every layer is called from Python", stacklevel=2)
        return self.step()
