"""Checking the engine against the plain reference ops."""

from dataclasses import dataclass
from itertools import product

import torch

from blockloom.common.arguments import Length, as_length, require_count
from blockloom.common.progress import Progress, silent

from .blocks.ops import reference_ops
from .common.errors import InputError
from .compile.regions import at_full_speed
from .engine.engine import Engine
from .graphs.model import Model
from .graphs.modules import formats_of


@dataclass(frozen=True)
class Check:
    """Errors are relative: the distance between two tokens' logits, over the length of the reference's."""

    name: str
    error: float  # of the worst token; the 90th percentile where rounding can change a token's experts
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def verify(
    model: Model,
    length: Length = 48,
    batch_size: int = 2,
    backend: str = "inductor",
    seed: int = 0,
    progress: Progress = silent,
) -> list[Check]:
    """Run random, padded prompts through chunked prefill and through decode, and compare each row with the reference.

    The reference runs each row alone, in one pass, with a prefix and a spout if the spec has them.
    """
    if not isinstance(model, Model):
        raise InputError(f"verify takes a model from build or load, not a {type(model).__name__}")
    length = as_length("length", length, minimum=2)
    require_count("batch_size", batch_size)
    spec = model.spec
    if spec.learned_positions:
        positions = spec.learned_positions - 1 if spec.spout else spec.learned_positions  # a spout takes one
        length = max(1, min(length, positions))
    backend = at_full_speed(backend)
    engine = Engine(
        model, batch_size, length + 1, backend, prefill_chunk=batch_size * (length // 3 + 2), progress=progress
    )

    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(spec.vocab_size, (batch_size, length), generator=generator)
    starts = torch.arange(batch_size) * length // (2 * batch_size)
    column = torch.arange(length) - starts.unsqueeze(1)
    prefix_length = length // 4 if spec.prefix_lm else 0
    types = (column >= 0) & (column < prefix_length)
    spout = torch.randn(batch_size, spec.spout.size, generator=generator) if spec.spout else None

    progress("Running the reference")
    with reference_ops(), torch.no_grad():
        rows = [
            engine.model(
                ids[row, None, start:], token_type_ids=types[row, None, start:], spout=_row(spout, row)
            ).logits.flatten(0, -2)
            for row, start in enumerate(starts.tolist())
        ]

    is_16_bit, has_8_bit_activations = model.dtype.itemsize == 2, model.device.type == "cpu" and formats_of(model)
    tolerance = 0.2 if has_8_bit_activations else 0.05 if is_16_bit else 1e-4
    quantile = 0.9 if (is_16_bit or has_8_bit_activations) and spec.has_experts else 1.0
    checks = []
    for count, (phase, decode_last) in product(sorted({1, batch_size}), (("prefill", 0), ("decode", length))):
        name = f"{phase}, 1 row" if count == 1 else f"{phase}, {count} rows"  # one row has graphs of its own
        real, expected = column[:count] >= 0, torch.cat(rows[:count]).double()
        logits = engine.logits(
            ids[:count], real, decode_last=decode_last, token_type_ids=types[:count], spout=_row(spout, slice(count))
        )
        actual = logits if spec.head.num_labels else logits[real.to(logits.device)]
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
        checks.append(Check(name, float(errors.quantile(quantile)), tolerance))
    return checks


def _row(tensor: torch.Tensor | None, row: int | slice) -> torch.Tensor | None:
    return None if tensor is None else tensor[row]
