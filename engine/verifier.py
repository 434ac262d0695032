"""Running drafts through the model in one step, and taking the rejected tokens back out of the cache."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from blockloom.compile.compiled_calls import BlockCall
from blockloom.graphs.layout import context_on
from blockloom.graphs.rollback import Rollback

from .runner import InputBuffer, ModelRunner
from .sampling import GREEDY, SamplingRow

WIDTHS = (2, 4, 8, 16)  # the tokens that a step reads in each row; few, since each width is captured on its own
MAX_TOKENS = 64  # over all rows; each captured step keeps their logits


class Verifier:
    """Its steps read only its own buffers, so that the runner can capture and replay them."""

    def __init__(self, runner: ModelRunner) -> None:
        device = runner.model.device
        self.runner = runner
        self._rollback = Rollback(runner.cache, max(WIDTHS))
        self._tokens = InputBuffer((MAX_TOKENS,), torch.int64, device)
        self._counts = InputBuffer((MAX_TOKENS,), torch.int64, device)
        self._sampling = InputBuffer((MAX_TOKENS, len(GREEDY)), torch.float32, device)
        self._generated = torch.ones(MAX_TOKENS, 1, dtype=torch.bool, device=device)
        self._chosen = torch.zeros(MAX_TOKENS, dtype=torch.int64, device=device)
        self._block_inputs: list[Tensor] = []  # a buffer [MAX_TOKENS, W] for each block that is replayed
        self._replays: dict[tuple[int, int], list[BlockCall]] = {}  # those blocks' calls, by rows and width
        self._shape = 0, 0  # the rows and width of the latest step

    def verify(
        self,
        width: int,
        tokens: Mapping[int, Sequence[int]],
        lengths: Mapping[int, int],
        sampling: Mapping[int, Sequence[SamplingRow]],
    ) -> tuple[list[list[int]], Tensor]:
        """Read up to `width` tokens in each of these rows, which hold `lengths` entries, and choose a token after each.

        Returns those choices for every row, and the logits [B, width, V], which the next call may overwrite.
        """
        rows = self.runner.rounded(max(tokens) + 1)
        ids, settings = np.zeros(rows * width, dtype=np.int64), [GREEDY] * (rows * width)
        for row, own in tokens.items():
            span = slice(row * width, row * width + len(own))
            ids[span], settings[span] = own, sampling[row]
        self._tokens.write(ids)
        self._counts.write([len(tokens.get(row, ())) for row in range(rows)])
        self._sampling.write(settings)
        greedy = all(setting is GREEDY for setting in settings)

        drafted = {row: range(lengths[row], lengths[row] + len(own)) for row, own in tokens.items() if len(own) > 1}
        self._rollback.save(drafted)
        self._shape = rows, width
        step = partial(self._verify_step, rows, width, greedy)
        logits = self.runner._replay(("verify", rows, width, greedy), step, rows)
        return self._chosen[: rows * width].view(rows, width).tolist(), logits

    def undo(self, accepted: Mapping[int, int]) -> None:
        """Leave these rows as if the latest step had read only so many of their tokens."""
        self._rollback.undo(accepted)
        if self._rollback.needs_replay:
            rows, width = self._shape
            self._counts.write([accepted.get(row, 0) for row in range(rows)])
            self.runner._replay(("undo", rows, width), partial(self._undo_step, rows, width), rows)

    def _verify_step(self, rows: int, width: int, greedy: bool) -> Tensor:
        runner, size = self.runner, rows * width
        tokens, counts, generated = self._inputs(rows, width)
        with runner._calls.logged() as calls:
            x, _ = runner.model.step(tokens, counts, runner._rows(0, rows), None, generated, calls=runner._calls)
        replayed = [call for call in calls if self._rollback.is_replayed(call.state)]
        self._replays[rows, width] = [self._with_kept_input(index, call) for index, call in enumerate(replayed)]
        # The head gets a shape whose graph is compiled along with others: that of one prompt, or of a batch's decoding.
        logits = runner.logits(x if rows == 1 else x.reshape(size, 1, -1))
        runner._sample(logits.view(size, -1), self._sampling.first(size), self._chosen[:size], greedy)
        return logits.view(rows, width, -1)

    def _undo_step(self, rows: int, width: int) -> Tensor:
        """Run each replayed block on the input that it had, with the rejected tokens as pads."""
        runner, cache = self.runner, self.runner._rows(0, rows)
        tokens, counts, generated = self._inputs(rows, width)
        x, context = runner._calls.embed(
            runner.model, tokens, counts, cache.lengths, cache.max_length, None, generated, None
        )
        for call in self._replays[rows, width]:
            x = call.run(call.x, call.state, context_on(call.x.device, context))
        return x

    def _inputs(self, rows: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self._tokens.tensor[: rows * width].view(rows, width).detach()
        return tokens, self._counts.first(rows), self._generated[:rows].detach()

    def _with_kept_input(self, index: int, call: BlockCall) -> BlockCall:
        """The call with a copy of its input that stays in place, since captured steps share their other memory."""
        rows, width, hidden_size = call.x.shape
        if index == len(self._block_inputs):
            self._block_inputs.append(call.x.new_zeros(MAX_TOKENS, hidden_size))
        kept = self._block_inputs[index][: rows * width].view(call.x.shape).detach()
        return call._replace(x=kept.copy_(call.x))
