"""Running the model's step on rows of the cache. Steps that recur read fixed buffers, so that they can be replayed."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from blockloom.blocks.cpu.deferral import deferring_kernels
from blockloom.blocks.cpu.target import SUPPORTED
from blockloom.blocks.ops import activation_dtype
from blockloom.compile.compiled_calls import CompiledCalls, has_hooks, warn_of_whole_cache
from blockloom.compile.cuda_graph import CudaGraph
from blockloom.compile.recording import Recording
from blockloom.compile.regions import Compiler
from blockloom.compile.replay import Capture, CapturedStep, Step
from blockloom.compile.sharding import collectives
from blockloom.graphs.cache import Cache
from blockloom.graphs.model import Model

from .prompts import Ids
from .sampling import GREEDY, SamplingRow, sample

_KEPT_STEPS = 64  # on a CPU, where each number of rows has its own; each holds some activations
_MULTI_STEP = 8  # the decode steps that an accelerator takes before the host looks at their tokens
_SHORT_CHUNK = 64  # tokens over all rows; up to here, calling each layer from Python would take much of the time
# A GPU outruns Python for longer. Its chunks are padded to a few widths, and only so many are captured.
_GPU_WIDTHS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024)
_GPU_CHUNK_GRAPHS = 64


class InputBuffer:
    """A tensor that captured steps read, and that the host fills between them."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self._host = torch.zeros(shape, dtype=dtype, device="cpu")
        self._array = self._host.numpy()  # far quicker to write to than a tensor
        self.tensor = self._host.to(device)

    def write(self, rows: Sequence[object] | np.ndarray) -> None:
        self._array[: len(rows)] = rows
        if self.tensor is not self._host:
            self.tensor.copy_(self._host, non_blocking=True)  # CUDA copies unpinned memory aside before it returns

    def first(self, rows: int) -> Tensor:
        return self.tensor[:rows].detach()  # or a compiler would trace the whole tensor


class ModelRunner:
    """Owns the cache, the compiled graphs and the captured steps. Its callers have checked their input."""

    def __init__(self, model: Model, slots: int, max_length: int, compiler: Compiler) -> None:
        device = model.device
        self.model, self.compiler = model, compiler
        self.cache = model.new_cache(slots, max_length)
        self.has_hooks = has_hooks(model)
        self.rounds_rows = device.type != "cpu"  # up to a power of two, so that few steps are captured
        self.multi_step = 1 if device.type == "cpu" else _MULTI_STEP
        self.capture = self._capture_class()
        self.steps: dict[tuple[Hashable, ...], CapturedStep] = {}  # the least recently used first

        if compiler.uses_inductor:
            warn_of_whole_cache(model, max_length)
        self._calls = CompiledCalls(model, compiler, max_length, compile_embedding=True)
        self._long_chunk_calls = CompiledCalls(model, compiler, max_length, compile_embedding=False)
        self._agree = partial(collectives.all_agree, device=device) if model.shard.ranks > 1 else bool
        self._threads = torch.get_num_threads()
        self._views: dict[tuple[int, int], Cache] = {}
        self._chunks: dict[int, InputBuffer] = {}  # the tokens of short chunks, by width
        self._tokens = InputBuffer((slots,), torch.int64, device)
        self._counts = InputBuffer((slots,), torch.int64, device)
        self._generated = InputBuffer((slots,), torch.bool, device)
        self._sampling = InputBuffer((slots, len(GREEDY)), torch.float32, device)
        self._chosen = torch.zeros(slots, dtype=torch.int64, device=device)
        hidden_dtype = activation_dtype(model.dtype, device)
        self._last_hidden = torch.zeros(slots, 1, model.spec.hidden_size, dtype=hidden_dtype, device=device)

    def _capture_class(self) -> Callable[[Step], Capture] | None:
        """A replay runs no Python, and so no hook, and it cannot span devices."""
        model, device = self.model, self.model.device
        if not self.compiler.uses_inductor or self.has_hooks or len(set(model.device_map.values())) > 1:
            return None
        if device.type == "cuda":
            return partial(CudaGraph, device=device, others=weakref.WeakSet())
        return Recording if device.type == "cpu" and SUPPORTED else None

    def close(self) -> None:
        """Drop the captured steps. They refer back to the runner, so nothing else would free it promptly."""
        self.steps.clear()

    def add_spout(self, spout: Tensor, slot: int) -> None:
        self.model.add_spout(spout.to(self.model.device).unsqueeze(0), self._rows(slot, 1))

    def prefill(
        self, slot: int, chunks: Sequence[Ids], prefixes: Sequence[np.ndarray | None], last_only: bool = False
    ) -> Tensor:
        """The last layer's output [B, T, W] for a chunk in each row from `slot` on. The next call may overwrite it.

        `prefixes` marks the tokens of each chunk that belong to a bidirectional prefix. With `last_only`, only the
        output of each chunk's last token is valid.
        """
        rows, counts, device = len(chunks), [len(chunk) for chunk in chunks], self.model.device
        length = max(counts)
        if any(prefix is not None for prefix in prefixes):
            tokens = torch.as_tensor(_padded(chunks, length), device=device)
            prefix = torch.as_tensor(_padded(prefixes, length) != 0, device=device)
            return self._run_chunk(slot, tokens, torch.tensor(counts, device=device), prefix, last_only=False)

        width = self._captured_width(slot, rows, length)
        if width is None:
            tokens = torch.as_tensor(_padded(chunks, length), device=device)
            return self._run_chunk(slot, tokens, torch.tensor(counts, device=device), None, last_only)

        if width not in self._chunks:
            self._chunks[width] = InputBuffer((self.cache.batch_size, width), torch.int64, device)
        self._chunks[width].write(_padded(chunks, width))
        self._counts.write(counts)
        self._generated.write([False] * rows)
        step = partial(self._short_chunk_step, slot, rows, width)
        return self._replay(("prefill", slot, rows, width), step, rows, slot)

    def _captured_width(self, slot: int, rows: int, length: int) -> int | None:
        """The width to which a chunk is padded, if its step is worth capturing."""
        if self.rounds_rows:
            width = next((width for width in _GPU_WIDTHS if width >= length), length)
            graphs = {key for key, step in self.steps.items() if step.captured and key[0] == "prefill"}
            has_room = len(graphs) < _GPU_CHUNK_GRAPHS or ("prefill", slot, rows, width) in graphs
            is_short = has_room and rows * width <= _GPU_WIDTHS[-1]
        else:
            multiple = 16 if length > 8 else 4  # the kernels take tokens in such groups, so these pads cost little
            width = -(-length // multiple) * multiple
            is_short = slot == 0 and rows * width <= _SHORT_CHUNK
        return width if self.capture and is_short and width <= self.cache.max_length else None

    def choose(self, hidden: Sequence[Tensor], sampling: Sequence[SamplingRow]) -> tuple[list[int], Tensor]:
        """The token that follows each of these outputs [W] of the last layer, and the logits [B, 1, V]."""
        rows = self.rounded(len(hidden))
        torch.stack(list(hidden), out=self._last_hidden[: len(hidden), 0])
        greedy = self._write_sampling(sampling)
        logits = self._replay(("choose", rows, greedy), partial(self._choose_step, rows, greedy), 0)
        return self._chosen[: len(hidden)].tolist(), logits

    def decode(
        self, tokens: Sequence[int | None], generated: Sequence[bool], sampling: Sequence[Sequence[SamplingRow]]
    ) -> tuple[list[list[int]], Tensor]:
        """Read a token in each of the first rows, None leaving a row as it is, and choose the next.

        It takes a step for each entry of `sampling`; later steps read what the one before chose. Returns each step's
        tokens, and the last step's logits [B, 1, V], which the next call may overwrite.
        """
        rows = self.rounded(len(tokens))
        self._tokens.write([token or 0 for token in tokens])
        self._counts.write([token is not None for token in tokens] + [False] * (rows - len(tokens)))
        self._generated.write(generated)
        greedy = self._write_sampling(sampling[0])
        key, step = ("decode", rows, greedy), partial(self.decode_step, rows, greedy)
        if len(sampling) == 1:
            logits = self._replay(key, step, rows)
            return [self._chosen.tolist()], logits

        chosen = []
        for settings in torch.tensor(sampling, dtype=torch.float32, device=self.model.device):
            self._sampling.tensor[: len(settings)] = settings
            logits = self._replay(key, step, rows)
            chosen.append(self._chosen.clone())
            torch.clamp(self._chosen, min=0, out=self._tokens.tensor)  # a row whose logits were NaN has chosen -1
        return torch.stack(chosen).tolist(), logits

    def resample(self, logits: Tensor, sampling: SamplingRow) -> int:
        """A token from logits [1, V] that the host has changed."""
        settings = torch.tensor([sampling], dtype=torch.float32, device=logits.device)
        chosen = torch.zeros(1, dtype=torch.int64, device=logits.device)
        self._sample(logits, settings, chosen, sampling == GREEDY)
        return int(chosen)

    def logits(self, x: Tensor) -> Tensor:
        """From the last layer's output [B, T, W]. It changes no state, so it needs no lock."""
        x = self.model.to_device(x, self.model.head_device)
        return self.model.to_device(self._calls.head(x), self.model.device)

    def rounded(self, rows: int) -> int:
        """The rows that a step computes for this many. The extra ones get no tokens, so their state stays as it is."""
        return min(1 << (rows - 1).bit_length(), self.cache.batch_size) if self.rounds_rows else rows

    # The steps. Each reads only the input buffers, so that a replay of it sees new input.

    def decode_step(self, rows: int, greedy: bool) -> Tensor:
        logits = self._decode_logits(self._tokens.first(rows).unsqueeze(1).detach())
        self._sample(logits[:, 0], self._sampling.first(rows), self._chosen[:rows], greedy)
        return logits

    def _decode_logits(self, tokens: Tensor) -> Tensor:
        return self.logits(self._run_buffered(tokens))

    def _short_chunk_step(self, slot: int, rows: int, width: int) -> Tensor:
        return self._run_buffered(self._chunks[width].first(rows), slot)

    def _choose_step(self, rows: int, greedy: bool) -> Tensor:
        logits = self.logits(self._last_hidden[:rows])
        self._sample(logits[:, 0], self._sampling.first(rows), self._chosen[:rows], greedy)
        return logits

    def _run_buffered(self, tokens: Tensor, slot: int = 0) -> Tensor:
        rows = len(tokens)
        counts, generated = self._counts.first(rows), self._generated.first(rows).unsqueeze(1).detach()
        x, _ = self.model.step(tokens, counts, self._rows(slot, rows), None, generated, calls=self._calls)
        return self.model.to_device(x, self.model.device)

    def _run_chunk(self, slot: int, tokens: Tensor, counts: Tensor, prefix: Tensor | None, last_only: bool) -> Tensor:
        cache, last_only = self._rows(slot, len(tokens)), last_only and not self.has_hooks  # a hook gets every token
        x, _ = self.model.step(tokens, counts, cache, prefix, last_only=last_only, calls=self._long_chunk_calls)
        return self.model.to_device(x, self.model.device).expand(*tokens.shape, -1)

    def _sample(self, logits: Tensor, settings: Tensor, chosen: Tensor, greedy: bool) -> None:
        with deferring_kernels(self.compiler.defers_kernels and not self.compiler.ran_compiled):
            sample(logits, settings, chosen, greedy)
        if self.model.shard.ranks > 1:  # ranks that chose differently would never finish together
            chosen.copy_(collectives.broadcast(chosen))

    def _write_sampling(self, sampling: Sequence[SamplingRow]) -> bool:
        """Returns whether every row is greedy."""
        self._sampling.write(sampling)
        return all(row is GREEDY for row in sampling)

    def _rows(self, slot: int, count: int) -> Cache:
        if (slot, count) not in self._views:
            if len(self._views) >= _KEPT_STEPS:
                self._views.clear()
            self._views[slot, count] = self.cache.rows(slot, slot + count)
        return self._views[slot, count]

    def _replay(self, key: tuple[Hashable, ...], step: Step, advanced_rows: int, slot: int = 0) -> Tensor:
        """Run a step through its capture. It advances `advanced_rows` rows of the cache, from `slot` on."""
        if not self.capture:
            return step()
        if self._threads != torch.get_num_threads():  # a recording holds a share of the work for each thread
            self._threads = torch.get_num_threads()
            self.steps.clear()
        captured = self.steps.pop(key, None)
        if captured is None:
            cache = self._rows(slot, advanced_rows)
            state = [self._chosen, cache.lengths, *cache.recurrent_tensors()]
            captured = CapturedStep(step, state, self.capture, self._agree, lambda: self.compiler.uncompiled_calls)
            if len(self.steps) >= _KEPT_STEPS and not self.rounds_rows:
                del self.steps[next(iter(self.steps))]
        self.steps[key] = captured
        return captured()


def _padded(rows: Sequence[np.ndarray | None], width: int) -> Ids:
    """The rows side by side, filled up with zeros."""
    padded = np.zeros((len(rows), width), dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        if row is not None:
            target[: len(row)] = row
    return padded
