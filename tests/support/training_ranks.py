"""Under torchrun: finish a run that one process began, begin another, and distil into part of a 16-bit model."""

import contextlib
import json
import sys
from pathlib import Path

import blockloom as bl

(spec, settings), folder = json.loads(sys.argv[1]), Path(sys.argv[2])
bl.train(spec, "mqar", folder / "begun by one", micro_batch_size=200, **settings)

model = bl.build(spec)


def stop_after_two(row):
    """Only the first rank is called, so the other must learn of the interrupt from it."""
    parameters = list(model.parameters())
    if row["step"] == 2:
        assert 0.4 < sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters) < 0.6
        raise KeyboardInterrupt


with contextlib.suppress(KeyboardInterrupt):
    bl.train(model, "mqar", folder / "begun by two", callback=stop_after_two, **settings)

teaching = settings | {"teacher": folder / "teacher", "only": "changed", "steps": 4, "eval_every": 4}
bl.train(folder / "student", "mqar", folder / "taught", **teaching)

bl.train(spec, "mqar", folder / "in bfloat16", precision="bfloat16", **settings | {"batch_size": 32, "eval_every": 99})
