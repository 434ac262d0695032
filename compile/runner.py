"""Running a model over fixed buffers: prompts in chunks, then one replayable step for each token."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from blockloom.blocks import Context, State
from blockloom.blocks.cpu.target import SUPPORTED
from blockloom.graphs.cache import Cache
from blockloom.graphs.layout import locate
from blockloom.graphs.model import Model
from blockloom.specs import GenerationSettings

from .regions import Compiler, Region, structure
from .replay import Recording
from .sampling import sample

_KEPT_BATCH_SIZES = 8  # each keeps a recording, and with it one step's activations


def _enter(model: Model, tokens: Tensor, lengths: Tensor, counts: Tensor, room: Tensor, generated: Tensor) -> Any:
    """The first layer's input and the context, for a decode step."""
    context = locate(lengths, counts, tokens.shape[1], room, generated=generated)
    lengths += counts
    return model.embed(tokens, context), context


def _residual(residual: nn.Module, x: Tensor, state: State, context: Context) -> Any:
    return residual(x, state, context).contiguous()


def _score(model: Model, x: Tensor) -> Tensor:
    return model.head.logits(model.head(x), model.embedding)


@dataclass
class Batch:
    """The first rows of the runner's buffers, and the step over them."""

    cache: Cache
    tokens: Tensor  # [B, 1]: what the next step reads, and where it leaves its choice
    counts: Tensor  # [B]: 1 where that token is real
    noise: Tensor  # [B]
    logits: Tensor  # [B, 1, V], from the last step; the next one overwrites them
    step: Callable[[], None]

    @property
    def rows(self) -> int:
        return len(self.tokens)


class Runner:
    """Owns the cache and the compiled regions. Callers have checked their input, and run it without gradients."""

    def __init__(self, model: Model, rows: int, max_length: int, compiler: Compiler) -> None:
        spec, device = model.spec, model.device
        self.model = model
        self.records = compiler.backend == "inductor" and device.type == "cpu" and SUPPORTED
        self.cache = model.new_cache(rows, max_length)
        self.settings = torch.zeros(3, dtype=torch.float32, device=device)
        self.room = torch.full((1,), max_length, device=device)
        self.generated = torch.ones(1, dtype=torch.bool, device=device)
        self.batches: dict[int, Batch] = {}
        self._used = 0, 0  # the rows and entries that may not be zero
        self._weights = [*model.parameters(), *model.buffers()]
        self._conditions: Any = None

        def region(label: str, function: Callable[..., Any], *key: Any) -> Region:
            return Region(compiler, label, function, (spec.hidden_size, spec.norm, model.dtype, max_length == 1, *key))

        self.enter = region("embedding", _enter, structure(model.embedding, model.positions))
        self.head = region("head", _score, spec.head, structure(model.head, model.embedding))
        self.layers = []  # each block's region, module, and the axis of each state that has one entry per token
        for placed, residual in zip(spec.placements, model.residuals, strict=True):
            states = placed.block.state(spec.hidden_size, max_length)
            axes = {name: state.token_axis + 1 for name, state in states.items() if state.token_axis is not None}
            self.layers.append((region(placed.name, _residual, placed.block, structure(residual)), residual, axes))

    def open(self, rows: int, entries: int, decodes: bool) -> Batch:
        """Empty rows that will hold up to `entries` tokens. If it `decodes`, the step is made ready first."""
        conditions = torch.get_num_threads(), [weight.data_ptr() for weight in self._weights]
        if conditions != self._conditions:  # a recording holds addresses, and shares of work for each thread
            self.batches, self._conditions = {}, conditions
        batch = self.batches[rows] = self.batches.pop(rows, None) or self._new_batch(rows)
        if len(self.batches) > _KEPT_BATCH_SIZES:
            del self.batches[next(iter(self.batches))]
        if decodes and self.records and not isinstance(batch.step, Recording):
            self._record(batch)
        self._clear(rows, entries)
        batch.counts.fill_(1)
        self.generated.fill_(True)
        return batch

    def configure(self, settings: GenerationSettings) -> None:
        self.settings.copy_(torch.tensor([settings.temperature, settings.top_k, settings.top_p]))

    def feed(self, batch: Batch, tokens: Tensor, counts: Tensor, prefix: Tensor | None) -> Tensor:
        """The last layer's output for packed tokens [B, T], `counts` [B] of them real."""
        cache = batch.cache
        context = locate(cache.lengths, counts, tokens.shape[1], cache.max_length, prefix)
        cache.lengths += counts
        return self._layers(batch, self.model.embed(tokens, context), context)

    def score(self, x: Tensor) -> Tensor:
        """Logits from the last layer's output."""
        logits: Tensor = self.head(x.shape[0], x.shape[1], lambda: [(x, (0, 1))], self.model, x)
        return logits

    def choose(self, batch: Batch, x: Tensor) -> None:
        """Leave in the batch the tokens that follow x [B, 1, W]."""
        sample(self.score(x)[:, 0], self.settings, batch.noise, batch.tokens[:, 0])

    def _new_batch(self, rows: int) -> Batch:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(rows, *shape, dtype=dtype, device=self.model.device)

        cache, noise = self.cache.first_rows(rows), zeros(dtype=torch.float32)
        batch: Batch = Batch(cache, zeros(1), zeros() + 1, noise, zeros(0), lambda: self.step(batch))
        return batch

    def step(self, batch: Batch) -> None:
        """One decode step, as `batch.step` runs or replays it."""
        varying = batch.tokens, batch.cache.lengths, batch.counts
        arguments = self.model, *varying, self.room, self.generated
        x, context = self.enter(batch.rows, 1, lambda: [(tensor, (0,)) for tensor in varying], *arguments)
        batch.logits = self.score(self._layers(batch, x, context))
        sample(batch.logits[:, 0], self.settings, batch.noise, batch.tokens[:, 0])

    def _layers(self, batch: Batch, x: Tensor, context: Context) -> Tensor:
        def symbolic() -> Iterator[tuple[Tensor, list[int]]]:
            for tensor in (x, *(getattr(context, field.name) for field in fields(context))):
                if isinstance(tensor, Tensor):
                    yield tensor, [0, 1][: tensor.ndim]
            for name, tensor in state.items():
                yield tensor, [0, axes[name]] if name in axes else [0]

        rows, tokens = x.shape[:2]
        for (region, residual, axes), state in zip(self.layers, batch.cache.states, strict=True):  # noqa: B007
            x = region(rows, tokens, symbolic, residual, x, state, context)
        return x

    def _clear(self, rows: int, entries: int) -> None:
        """Zero what the last request may have written, at a cost that follows its length and not the cache's."""
        used_rows, used_entries = self._used
        for (_, _, axes), state in zip(self.layers, self.cache.states, strict=True):
            for name, tensor in state.items():
                if name in axes:
                    tensor = tensor.narrow(axes[name], 0, min(used_entries, tensor.shape[axes[name]]))
                tensor[:used_rows].zero_()
        self.cache.lengths.zero_()
        self._used = rows, entries

    def _record(self, batch: Batch) -> None:
        """Replace the step by a recording of it, once that has given the step's own logits on other tokens."""
        spec = self.model.spec
        steps = min(2, self.cache.max_length, spec.learned_positions or 2)
        self.configure(GenerationSettings())

        def trial(step: Callable[[], None], first_token: int, count: int) -> Tensor:
            self._clear(batch.rows, count)
            batch.counts.fill_(1)
            for index in range(count):
                batch.tokens.copy_((torch.arange(batch.rows).unsqueeze(1) + first_token + index) % spec.vocab_size)
                step()
            return batch.logits.nan_to_num()

        expected = trial(batch.step, 1, steps)
        self._clear(batch.rows, 1)
        batch.tokens.zero_()
        recording = Recording(batch.step)
        if torch.equal(trial(recording, 1, steps), expected):
            batch.step = recording
        else:
            self.records = False
            warnings.warn("a block's decode step cannot be replayed, so decoding goes through Python", stacklevel=2)
