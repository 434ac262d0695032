"""The errors that a user can cause."""


class BlockloomError(Exception):
    """Base of every error that bad input can cause. The message names the cause."""


class SpecError(BlockloomError, ValueError):
    """A spec, or a config that stands for one, is unreadable or describes no model."""


class CheckpointError(BlockloomError):
    """A checkpoint or tokenizer cannot be read or written."""


class InputError(BlockloomError, ValueError):
    """The arguments of a call are malformed, or don't fit the model or its cache."""


class BackendError(BlockloomError):
    """This machine lacks what the chosen backend, device or peer needs."""
