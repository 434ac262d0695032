"""The machine's bandwidth and matmul rate, and the bytes and operations that a model needs at least."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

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
_ITEMS = 100  # for each thread, in a probe of the arithmetic


@dataclass(frozen=True)
class Limits:
    """What our probes reached."""

    bandwidth: float  # bytes read a second
    matmul_rate: float  # operations a second, in the fastest arithmetic that the weights allow


def median_limits(measured: Sequence[Limits]) -> Limits:
    bandwidths, rates = [each.bandwidth for each in measured], [each.matmul_rate for each in measured]
    return Limits(statistics.median(bandwidths), statistics.median(rates))


class _Probe(NamedTuple):
    run: Callable[[], object]
    work: int  # the bytes or operations of a run
    device: torch.device

    def rate(self) -> float:
        return self.work / min(seconds(self.run, self.device) for _ in range(2))


class Probes:
    """Measures the limits. On a shared machine both drift, so they are measured again beside each timed run."""

    def __init__(self, dtype: torch.dtype, device: torch.device, is_quantized: bool) -> None:
        data = empty_weight((_STREAMED_BYTES // 4 // 4096, 4096), torch.float32, device).fill_(1)
        self._reads = [_Probe(read, data.nbytes, device) for read in (data.sum, partial(ops.linear, data[:1], data))]
        size = 1024 if device.type == "cpu" else 8192
        squares = [torch.randn(size, size, device=device).to(kind) for kind in {dtype, torch.float32}]
        products = [_Probe(partial(torch.mm, a, a), 2 * size**3, device) for a in squares]
        if device.type == "cpu" and target.SUPPORTED:
            products.append(_float_spin(target.BF16_DOT and dtype == torch.bfloat16))
            if is_quantized:
                products.append(_integer_spin())
        rates = [probe.rate() for probe in products]  # some are emulated, and too slow to be worth repeating
        self._products = [probe for probe, rate in zip(products, rates, strict=True) if rate > max(rates) / 3]

    def measure(self) -> Limits:
        """The best of each kind of probe."""
        return Limits(max(probe.rate() for probe in self._reads), max(probe.rate() for probe in self._products))


def _float_spin(paired: bool) -> _Probe:
    """Multiply-adds on data that never leaves the first-level cache. No real product reaches their rate."""
    depth, rounds, threads = 96, 200, torch.get_num_threads()
    panel = torch.randn(depth * target.PANEL)
    panel = torch.randn(2 * len(panel)).bfloat16().view(torch.int32) if paired else panel
    sink = torch.zeros(threads, target.ROWS * target.PANEL)
    arguments = runtime.CLAIMS, panel.view(torch.float32), panel, depth, _ITEMS, rounds, sink
    spin = runtime.bind(f"{__package__}.limits_kernel:spin", threads, *arguments)
    products = 2 if paired else 1  # a bfloat16 dot product multiplies a pair in each lane
    return _Probe(spin, 2 * products * sink.numel() * depth * _ITEMS * rounds, sink.device)


def _integer_spin() -> _Probe:
    """The same for the products of quantised weights."""
    pairs, depth, rounds, threads = target.INTEGER_TILE, 512, 500, torch.get_num_threads()
    sink, weights = torch.zeros(threads, pairs, 2 * target.LANES), torch.zeros(depth, dtype=torch.int8)
    staged, inputs = torch.zeros(depth // 4, 2 * target.LANES), torch.zeros(depth, dtype=torch.int32)
    arguments = runtime.CLAIMS, weights, staged, inputs, torch.zeros(pairs, dtype=torch.int64)
    sizes = pairs, depth // target.INT8_GROUP, _ITEMS, rounds
    spin = runtime.bind(f"{__package__}.limits_kernel:spin_integers", threads, *arguments, *sizes, sink)
    return _Probe(spin, 2 * sink.numel() * depth * _ITEMS * rounds, sink.device)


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
