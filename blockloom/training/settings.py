"""What to train on, and how."""

from typing import Annotated, Literal

from pydantic import Field

from blockloom.specs.base import Flag, Frozen, Length, Positive, Rate, Size, Weight


class TaskSettings(Frozen):
    """What to train on."""

    data: str = "mqar"
    """`mqar`, `selective-copy`, or a file, folder or glob of texts or conversations."""
    length: Annotated[Length, Field(ge=2)] = 128
    """Tokens in each sequence."""
    pairs: Size = 8
    """The key-value pairs to recall, or the tokens to copy."""
    tokenizer: str | None = None
    """The folder or hub id of a text's tokenizer. Without one, each byte is a token."""
    text_field: str | None = None
    """The field of each row that holds the text or the conversation. By default it is found."""
    eval_data: str | None = None
    """Held-out data. By default it is drawn from `data`."""
    eval_tokens: Annotated[Length, Field(ge=2)] = 32_768
    """The most tokens of text in a held-out score."""


class TrainingSettings(Frozen):
    """How to train: AdamW, with a linear warm-up and then a cosine decay to a tenth of the rate."""

    steps: Size = 1000
    """Updates in all."""
    batch_size: Size = 16
    """Sequences in each update, over all devices."""
    micro_batch_size: Size | None = None
    """Sequences in each forward pass on one device. The gradients add up to those of the whole batch."""
    learning_rate: Positive = 1e-3
    """The peak rate."""
    warmup: Rate = 0.05
    """The share of the steps over which the rate rises."""
    weight_decay: Weight = 0.1
    """Applied to matrices, and not to norms, biases, convolutions or a recurrence's rates."""
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)] = 0
    """Decides the batches, dropout and jitter."""
    only: tuple[str, ...] = ()
    """Train only these: names or kinds of blocks, layers such as `4` or `30-31`, `embedding`, `head` or `changed`."""
    gradient_checkpointing: Flag = False
    """Run each layer again in the backward pass, in place of keeping its activations."""
    precision: Literal["float32", "bfloat16"] | None = None
    """Of matrix products: by default bfloat16 on a GPU that has it, and float32 elsewhere."""


class Budget(Frozen):
    """How long to train. With both limits, training ends at the first."""

    steps: Size | None = None
    minutes: Positive | None = None


class TeacherSettings(Frozen):
    """How to learn from a teacher: block matching first, and then the KL divergence of the logits."""

    matching: Annotated[float, Field(strict=True, ge=0, le=1)] | None = None
    """The share of the budget for block matching. By default a quarter, for a student converted from the teacher."""
    matching_learning_rate: Positive = 1e-3
    """The peak rate of block matching."""
