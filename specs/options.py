"""The parts of a spec that stand outside its blocks: norms, the spout and the head."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .base import Activation, Flag, Frozen, Index, Positive, Size


class NormSpec(Frozen):
    """The norm that goes with every block."""

    type: Literal["rms", "layer"] = "rms"
    """RMSNorm, or LayerNorm with a bias."""
    placement: Literal["pre", "post_branch", "post"] = "pre"
    """`x + f(norm(x))`, `x + norm(f(x))` or `norm(x + f(x))`."""
    eps: Positive = 1e-6
    """Added to the variance, in the blocks' own norms too."""
    final: Flag = True
    """One more norm after the last layer."""
    zero_centered: Flag = False
    """Multiply by `1 + weight`, with fresh weights of zero."""

    def parameters(self, width: int) -> int:
        return width * (2 if self.type == "layer" else 1)


class SpoutSpec(Frozen):
    """A vector that steers a row: tanh layers project it to one key and value in every attention layer."""

    size: Size = 128
    """The length of the vector."""
    depth: Annotated[int, Field(strict=True, ge=0, le=256)] = 8
    """The tanh layers before the projection."""


class HeadSpec(Frozen):
    """What turns the last hidden state into logits: over the vocabulary, or over `num_labels` for a whole row."""

    tied: Flag = False
    """Score tokens with the embedding matrix."""
    projection: Activation | None = None
    """First apply a square linear map with a bias, then this activation."""
    logit_bias: Flag = False
    """Add a stored, untrained bias to the logits."""
    logit_divisor: Positive = 1.0
    """Divides the logits, before that bias."""
    num_labels: Size | None = None
    """Classify each row, by its last token, in place of predicting tokens."""
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    """The classifier's loss. Unset: regression for one label, else single-label if the labels are integers."""
    label_names: tuple[str, ...] | None = None
    """The classifier's labels, in order."""
    pad_token_id: Index | None = None
    """The classifier passes over trailing tokens with this id, as it does over masked ones."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_labels is None:
            for field in ("problem_type", "label_names", "pad_token_id"):
                if getattr(self, field) is not None:
                    raise ValueError(f"{field} belongs to a classifier: set num_labels too")
        elif self.tied:
            raise ValueError("a classifier cannot be tied: the embedding scores tokens, not labels")
        elif self.label_names is not None and len(self.label_names) != self.num_labels:
            raise ValueError(f"{len(self.label_names)} label_names for num_labels = {self.num_labels}")
        elif self.problem_type == "single_label_classification" and self.num_labels == 1:
            raise ValueError("single-label classification needs at least two labels")
        return self
