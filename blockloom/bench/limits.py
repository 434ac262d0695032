"""The machine's bandwidth and matmul rate, and the bytes and operations that a model needs at least."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from blockloom.blocks import Linear, ops
from blockloom.blocks.cpu import runtime, target
from blockloom.blocks.memory import empty_weight
from blockloom.engine.profiling import seconds
from blockloom.graphs.devices import tensor_bytes
from blockloom.graphs.model import Model
from blockloom.specs import estimate
from blockloom.specs.sharding.plan import cache_bytes

_STREAMED_BYTES = 2**30  # well beyond any cache


@dataclass(frozen=True)
class Limits:
    """What our probes reached."""

    bandwidth: float  # bytes read a second
    matmul_rate: float  # operations a second, in the fastest arithmetic that the weights allow


def _best_seconds(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    return min(seconds(work, device) for _ in range(repeats + 1))


class Probes:
    """Measures the limits. A shared machine's bandwidth drifts, so that is measured again beside each timed run."""

    def __init__(self, dtype: torch.dtype, device: torch.device, is_quantized: bool) -> None:
        self.data = empty_weight((_STREAMED_BYTES // 4 // 4096, 4096), torch.float32, device).fill_(1)
        size = 1024 if device.type == "cpu" else 8192
        squares = [torch.randn(size, size, device=device).to(kind) for kind in {dtype, torch.float32}]
        rates = [2 * size**3 / _best_seconds(partial(torch.mm, a, a), device, repeats=2) for a in squares]
        if device.type == "cpu" and target.SUPPORTED:
            rates.append(_register_rate(target.BF16_DOT and dtype == torch.bfloat16))
            if is_quantized:
                rates.append(_integer_rate())
        self.matmul_rate = max(rates)

    def bandwidth(self) -> float:
        """The better of torch's sum and our own matrix-vector product, each reading the data once."""
        reads = self.data.sum, partial(ops.linear, self.data[:1], self.data)
        return self.data.nbytes / min(_best_seconds(read, self.data.device, repeats=1) for read in reads)


def _register_rate(paired: bool) -> float:
    """The rate of multiply-adds on data that never leaves the first-level cache. No real product reaches it."""
    depth, rounds, threads = 96, 20_000, torch.get_num_threads()
    panel = torch.randn(depth * target.PANEL)
    panel = torch.randn(2 * len(panel)).bfloat16().view(torch.int32) if paired else panel
    sink = torch.zeros(threads, target.ROWS * target.PANEL)
    spin = runtime.bind(
        f"{__package__}.limits_kernel:spin", threads, panel.view(torch.float32), panel, depth, rounds, sink
    )
    products = 2 if paired else 1  # a bfloat16 dot product multiplies a pair in each lane
    return 2 * products * sink.numel() * depth * rounds / _best_seconds(spin, panel.device)


def _integer_rate() -> float:
    """The same for the products of quantised weights."""
    pairs, depth, rounds, threads = target.INTEGER_TILE, 512, 50_000, torch.get_num_threads()
    sink, weights = torch.zeros(threads, pairs, 2 * target.LANES), torch.zeros(depth, dtype=torch.int8)
    staged, inputs = torch.zeros(depth // 4, 2 * target.LANES), torch.zeros(depth, dtype=torch.int32)
    arguments = weights, staged, inputs, torch.zeros(pairs, dtype=torch.int64), pairs, depth // target.INT8_GROUP
    spin = runtime.bind(f"{__package__}.limits_kernel:spin_integers", threads, *arguments, rounds, sink)
    return 2 * sink.numel() * depth * rounds / _best_seconds(spin, sink.device)


def decode_bytes(model: Model, rows: int, context: int) -> float:
    """What one decode step must read: its weights, with experts chosen evenly at random, and the cache."""
    spec, shard = model.spec, model.shard

    total: float = tensor_bytes(model.head)
    if spec.head.tied:
        total += tensor_bytes(model.embedding)
    total += sum(tensor_bytes(norm) for each in model.residuals for norm in (each.norm, each.post_norm) if norm)
    for branch, block in zip(spec.branches, model.branches, strict=True):  # shared weights are read at each use
        total += tensor_bytes(block)
        for stack in (m for m in block.modules() if isinstance(m, Linear) and m.weight.ndim == 3):
            num_experts = len(stack.weight) * shard.expert_parallel
            chance = getattr(branch.block, "experts_per_token", 1) / num_experts  # that a token picks a given expert
            unused_share = (1 - chance) ** rows
            total -= unused_share * tensor_bytes(stack)
    read = [*spec.placements, *(spec.placements[b.kv_source.placement] for b in spec.branches if b.kv_source)]
    return total + cache_bytes(spec, shard, read, context, rows, model.dtype)


def decode_flops(model: Model, rows: int, context: int) -> float:
    """A rank's even share of the operations in one decode step."""
    return rows * estimate(model.spec, context).flops_per_token / model.shard.ranks


def prefill_flops(model: Model, rows: int, length: int) -> float:
    """A rank's even share of the operations up to the first token.

    Only the last token of a row needs logits, and the layers of the `stateless_tail`.
    """
    spec, context = model.spec, (length + 1) // 2
    tail = (branch.block for branch in spec.branches if branch.layer in spec.stateless_tail)
    once = 2 * spec.hidden_size * spec.vocab_size + sum(block.flops(spec.hidden_size, context) for block in tail)
    return rows * (length * estimate(spec, context).flops_per_token - (length - 1) * once) / model.shard.ranks
