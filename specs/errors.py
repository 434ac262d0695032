"""The errors that a user can cause."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .problems import Problem


class BlockloomError(Exception):
    """Base of every error that bad input can cause. The message names the cause."""


class SpecError(BlockloomError, ValueError):
    """A spec, or a config that stands for one, is unreadable or describes no model."""

    problems: tuple["Problem", ...] = ()
    """From reading or validating: each problem, with its `file`, `line`, `field`, `message` and `fix`."""


class CheckpointError(BlockloomError):
    """A checkpoint or tokenizer cannot be read or written."""


class InputError(BlockloomError, ValueError):
    """The arguments of a call are malformed, or don't fit the model or its cache."""


class BackendError(BlockloomError):
    """This machine lacks what the chosen backend, device or peer needs."""
