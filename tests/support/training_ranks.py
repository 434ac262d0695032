"""Under torchrun: finish a run that one process began, and begin another."""

import contextlib
import json
import sys
from pathlib import Path

import blockloom as bl
from blockloom.training import Trainer

(spec, settings), folder = json.loads(sys.argv[1]), Path(sys.argv[2])
bl.train(spec, "mqar", folder / "begun by one", **settings)


def advance_to_three(trainer, advance=Trainer.advance):
    parameters = list(trainer.model.parameters())
    assert 0.4 < sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters) < 0.6
    if trainer.step == 3:
        raise KeyboardInterrupt
    return advance(trainer)


Trainer.advance = advance_to_three
with contextlib.suppress(KeyboardInterrupt):
    bl.train(spec, "mqar", folder / "begun by two", **settings)
