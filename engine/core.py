"""The engine's loop: schedule, run the model, and hand out the results. It follows changes to the user's model."""

import time
import weakref
from functools import partial
from typing import cast

from torch import Tensor

from blockloom.blocks.ops import upcast
from blockloom.blocks.torch_internals import forward_hooks
from blockloom.common.errors import InputError, NumericalError
from blockloom.compile.quantize import Quantize, inference_copy, require_plain_structure
from blockloom.compile.regions import Compiler, check_backend
from blockloom.compile.sharding import collectives
from blockloom.graphs.devices import free_memory
from blockloom.graphs.model import Model

from .prefix_cache import PrefixCache
from .runner import ModelRunner
from .sampling import GREEDY
from .scheduler import Decode, Prefill, Scheduler
from .sequence import Forward, Generation, Sequence
from .speculation import Speculator
from .weights import Change, Checksum, ModelSnapshot, non_finite_logits

_LEAST_PREFIX_BYTES = 2**28
_REPEAT_SECONDS, _MOST_REPEATS = 0.02, 7
_CHANGED = (
    "the model's weights, their memory or its hooks changed while this request was under way, so its earlier tokens "
    "came from another model: start it again"
)


class Core:
    """Only one thread at a time may be in `step` or `retire`; `Driver` sees to that."""

    runner: ModelRunner
    scheduler: Scheduler
    speculator: Speculator | None

    def __init__(
        self,
        source: Model,
        quantize: Quantize,
        slots: int,
        max_length: int,
        prefill_chunk: int,
        prefix_cache_bytes: int | None,
        compiler: Compiler,
        speculate: str | None,
    ) -> None:
        self.quantize, self.slots, self.max_length, self.compiler = quantize, slots, max_length, compiler
        self.prefill_chunk, self.prefix_cache_bytes = prefill_chunk, prefix_cache_bytes
        self.speculate = speculate
        self.stream_interval = 0.01  # seconds
        self.sequences: list[Sequence] = []  # any thread may append
        self.call_started = False  # if so, the next step looks for changes thoroughly
        self.was_idle = False  # whether the latest call found no other at work
        self.changes = 0  # how often the model has changed
        self._interrupted = self._outdated = False

        # An engine that quantises must not keep the full-size weights alive once the user lets go of their model.
        self._snapshots: dict[str, ModelSnapshot] = {}
        self._source = weakref.ref(source, partial(_forget_source, self._snapshots))
        self._kept_alive = None if quantize else source
        self._rebuild(source)

    @property
    def source(self) -> Model:
        """The user's model, or ours if theirs is gone."""
        return self._source() or self.model

    def step(self) -> None:
        self._follow_model()
        if self._interrupted:
            self.scheduler.restart()
        elif self.was_idle:
            self.retire()  # streams that were closed early belong to the calls before
            self.scheduler.prefixes.begin_call()
        self.was_idle = False
        self._interrupted = True  # and so it stays, if anything below raises
        batch = self.scheduler.schedule()
        if batch is not None:
            if self._is_quantized and not all(isinstance(sequence, Generation) for sequence in batch.sequences):
                self.compiler.defers_kernels = False  # only kernels round the activations, which a score must show
            try:
                if isinstance(batch, Prefill):
                    self._prefill(batch)
                else:
                    self._decode_repeatedly(batch)
            except Exception as error:  # it belongs to these sequences, and not to whoever happens to run the step
                for sequence in batch.sequences:
                    if not sequence.is_done:
                        sequence.error = error
                return
        self._interrupted = False

    def retire(self, ends_call: bool = False) -> None:
        """Save the state of finished sequences and free their slots now, so that the next call need not."""
        if not self._interrupted and not self._outdated:
            self._interrupted = True
            self.scheduler.retire()
            if ends_call:
                self.scheduler.prefixes.end_call()
            self._interrupted = False

    def close(self) -> None:
        if hasattr(self, "runner"):
            self.runner.close()
            self.scheduler.prefixes.clear()

    # Running a batch.

    def _prefill(self, batch: Prefill) -> None:
        sequences, first = batch.sequences, batch.sequences[0].slot
        assert first is not None
        if any(batch.counts):
            spans = [slice(s.computed, s.computed + count) for s, count in zip(sequences, batch.counts, strict=True)]
            chunks = [s.prompt.ids[span] for s, span in zip(sequences, spans, strict=True)]
            prefixes = [s.prompt.prefix if s.computed == 0 else None for s in sequences]
            last_only = not any(isinstance(sequence, Forward) for sequence in sequences)
            x = self.runner.prefill(first, chunks, prefixes, last_only)
            for row, (sequence, count) in enumerate(zip(sequences, batch.counts, strict=True)):
                if isinstance(sequence, Forward):
                    sequence.keep(sequence.computed, x[row, :count])
                if count:
                    sequence.last_hidden = x[row, count - 1].clone()
                    sequence.computed += count
        if ready := [s for s in sequences if isinstance(s, Generation) and s.needs_token]:
            hidden = [cast(Tensor, sequence.last_hidden) for sequence in ready]
            tokens, logits = self.runner.choose(hidden, [sequence.sampling() for sequence in ready])
            for row, sequence in enumerate(ready):
                self._append(sequence, tokens[row], logits, row)

    def _decode_repeatedly(self, batch: Decode) -> None:
        """Scheduling takes much of a small model's step, so the step runs again until something changes.

        Readers get no tokens meanwhile, so with a stream among the sequences it stops after `stream_interval`.
        """
        sequences, count = batch.sequences, len(self.sequences)
        has_reader = any(isinstance(s, Generation) and s.pause_at != s.max_new_tokens for s in sequences)
        deadline = time.perf_counter() + (self.stream_interval if has_reader else _REPEAT_SECONDS)
        self._decode(batch)
        if not batch.is_steady or not self.runner.capture or self.model.shard.ranks > 1:  # ranks' clocks differ
            return
        for _ in range(_MOST_REPEATS):
            if time.perf_counter() >= deadline or len(self.sequences) != count:
                return
            for sequence in sequences:
                if sequence.is_done or sequence.is_paused:
                    return
            self._decode(batch)

    def _decode(self, batch: Decode) -> None:
        if self.speculator is None:
            self._decode_plainly(batch)
        else:
            self.speculator.decode(batch.sequences, partial(self._decode_plainly, batch), self._append)

    def _decode_plainly(self, batch: Decode) -> int:
        """Returns the number of steps that it took."""
        by_row = {cast(int, sequence.slot): sequence for sequence in batch.sequences}
        rows, steps = max(by_row) + 1, self._steps_ahead(batch)
        tokens: list[int | None] = [None] * rows
        generated, sampling = [False] * rows, [[GREEDY] * rows for _ in range(steps)]
        for row, sequence in by_row.items():
            tokens[row] = sequence.next_input()
            if isinstance(sequence, Generation):
                generated[row] = True
                for step in range(steps):
                    sampling[step][row] = sequence.sampling(step)
        chosen, logits = self.runner.decode(tokens, generated, sampling)
        for step_tokens in chosen:
            for row, sequence in by_row.items():
                if isinstance(sequence, Forward):
                    sequence.keep(sequence.computed, logits[row])
                sequence.computed += 1
                if isinstance(sequence, Generation) and sequence.needs_token:
                    self._append(sequence, step_tokens[row], logits, row)
        return steps

    def _steps_ahead(self, batch: Decode) -> int:
        """How many decode steps can run before the host must look at their tokens."""
        steps = self.runner.multi_step if batch.is_steady else 1
        for s in batch.sequences:
            if steps == 1 or not isinstance(s, Generation) or s.needs_logits:
                return 1
            steps = 1 if s.is_recomputing else min(steps, s.max_new_tokens - len(s.new_tokens))
        return steps

    def _append(self, sequence: Generation, token: int, logits: Tensor, row: int) -> None:
        """Give a sequence the token that the step chose for it. Whatever goes wrong here ends only that sequence."""
        try:
            if token < 0:
                raise non_finite_logits(self.model)
            own = upcast(logits[row, 0]) if sequence.needs_logits else None
            if own is not None and sequence.processors is not None:
                changed = sequence.processors(own, sequence.tokens(), sequence.prefill_end)
                token = self.runner.resample(changed, sequence.sampling())
                if token < 0:
                    raise NumericalError("the bans, biases and logits processors leave no token, or give NaN or +inf")
            sequence.append(token, own)
        except Exception as error:
            sequence.error = error

    # Following the model.

    def require_no_change_since(self, changes: int) -> None:
        self._follow_model()
        if self.changes != changes:
            raise InputError(_CHANGED)

    def _follow_model(self) -> None:
        thorough, snapshots = self.call_started, self._snapshots.copy()
        self.call_started = False
        if self.quantize:
            changes = {name: s.change() if thorough else s.quick_change() for name, s in snapshots.items()}
        elif thorough:  # the copy shares all its memory with the source, so that need not be read twice
            changes = {"source": snapshots["source"].change(), "copy": snapshots["copy"].quick_change()}
        else:
            changes = {"source": snapshots["source"].quick_change()}
        if not any(changes.values()) and not self._outdated:
            return
        for sequence in list(self.sequences):
            if sequence.has_started and not sequence.is_done:
                sequence.error = InputError(_CHANGED)
        self.changes += 1
        self._interrupted = True
        if self._outdated or Change.STRUCTURE in changes.values() or (self.quantize and changes.get("source")):
            self._rebuild(self.source if self._outdated or changes.get("source") else self.model)
        else:  # the captured steps read the new values where the old ones were
            for snapshot in snapshots.values():
                snapshot.accept_values()

    def _rebuild(self, model: Model) -> None:
        """Make all that depends on the model. If this fails, each later step tries again, and none runs the old."""
        self._outdated = True
        if any(forward_hooks(model)):
            raise InputError(
                "the engine runs the model's layers and never calls the model itself, so a forward hook on the whole "
                "model would not fire: put it on a part, such as model.layers[0] or model.head"
            )
        require_plain_structure(model)
        check_backend(self.compiler.adapt_to(model), model.device)
        if hasattr(self, "runner"):
            self.close()
            del (
                self.runner,
                self.scheduler,
                self.speculator,
            )  # so that the old cache and the new one don't exist together
        self.model = inference_copy(model, self.quantize)
        self._is_quantized = not all(weight.is_floating_point() for weight in self.model.parameters())
        runner = _runner_class(self.compiler.backend)(self.model, self.slots, self.max_length, self.compiler)
        checksum = Checksum(self.model, self.compiler)
        prefixes = PrefixCache(runner.cache, self._prefix_budget(runner), checksum.is_unchanged)
        self.speculator = (
            Speculator(runner) if self.speculate and not runner.has_hooks else None
        )  # hooks would see drafts
        self.runner, self.scheduler = runner, Scheduler(self.sequences, prefixes, self.prefill_chunk, runner.add_spout)
        prefixes.restart()
        self.saves_checkpoints = prefixes.needs_checkpoints and prefixes.max_bytes > 0
        self._snapshots["copy"] = ModelSnapshot(self.model)
        if (source := self._source()) is not None:
            self._snapshots["source"] = ModelSnapshot(source, sums_uncounted=bool(self.quantize))
        self._outdated = False

    def _prefix_budget(self, runner: ModelRunner) -> int:
        if runner.has_hooks:  # they must see every token, and may change the state in ways that we cannot see
            return 0
        if self.prefix_cache_bytes is not None:
            return self.prefix_cache_bytes
        model = self.model
        if model.device.type == "meta":
            return 0
        free = min(map(free_memory, set(model.device_map.values())))
        if model.device.type == "cpu":  # the cache takes its memory only as it fills
            free = max(0, free - runner.cache.nbytes)
        budget = int(min(max(runner.cache.nbytes, _LEAST_PREFIX_BYTES), free / 4))
        return collectives.smallest(budget, model.device) if model.shard.ranks > 1 else budget


def _runner_class(backend: str) -> type[ModelRunner]:
    if backend != "tensorrt":
        return ModelRunner
    from .tensorrt import TensorRTRunner  # it brings in the exporter

    return TensorRTRunner


def _forget_source(snapshots: dict[str, ModelSnapshot], reference: object) -> None:
    snapshots.pop("source", None)
