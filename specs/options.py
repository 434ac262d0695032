"""The parts of a spec that stand outside its blocks: norms, the spout and the head."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .base import Activation, Flag, Frozen, Index, NormPlacement, Positive, Size, Text, omitted_at
from .block import BlockSpec
from .problems import Problem, conflict, refuse


class NormSpec(Frozen):
    """The norm that goes with every block."""

    type: Literal["rms", "layer"] = "rms"
    """RMSNorm, or LayerNorm with a bias."""
    placement: NormPlacement = "pre"
    """`pre`: `x + f(norm(x))`. `post_branch`: `x + norm(f(x))`. `post`: `norm(x + f(x))`. `sandwich`: the first two."""
    eps: Positive = 1e-6
    """Added to the variance, in the blocks' own norms too."""
    final: Flag = True
    """One more norm after the last layer."""
    zero_centered: Flag = False
    """Multiply by `1 + weight`, with weights initialised to zero. The blocks' own norms don't follow it."""

    def parameters(self, width: int) -> int:
        return width * (2 if self.type == "layer" else 1)

    def placement_for(self, block: BlockSpec) -> NormPlacement:
        return block.norm_placement or self.placement

    def parameters_around(self, block: BlockSpec, width: int) -> int:
        """The parameters of the one or two norms that go with a block."""
        return self.parameters(width) * (2 if self.placement_for(block) == "sandwich" else 1)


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
    """First apply a square linear layer with a bias, then this activation."""
    logit_bias: Flag = False
    """Add a stored, untrained bias to the logits."""
    logit_divisor: Positive = 1.0
    """Divides the logits, before that bias."""
    logit_softcap: Positive | None = omitted_at(None)
    """Keep the final logits within plus and minus this cap, as `cap * tanh(logits / cap)`."""
    num_labels: Size | None = None
    """Classify each row, by its last token, in place of predicting tokens. A classifier cannot be tied."""
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = None
    """The classifier's loss. Unset: regression for one label, else single-label if the labels are integers."""
    label_names: tuple[Text, ...] | None = None
    """The classifier's labels, in order."""
    pad_token_id: Index | None = None
    """The classifier passes over trailing tokens with this id, as it does over masked ones."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        refuse(self.conflicts())
        return self

    def conflicts(self) -> Iterator[Problem]:
        if self.num_labels is None:
            for field in ("problem_type", "label_names", "pad_token_id"):
                if getattr(self, field) is not None:
                    yield conflict(f"{field} num_labels", f"{field} belongs to a classifier", "set num_labels too")
            return
        if self.tied:
            message = "a classifier cannot be tied: the embedding scores tokens, not labels"
            yield conflict("tied num_labels", message, "set `tied: false`")
        if isinstance(self.label_names, list | tuple) and len(self.label_names) != self.num_labels:
            message = f"{len(self.label_names)} label_names for num_labels = {self.num_labels}"
            yield conflict("label_names num_labels", message, "give one name for each label")
        if self.problem_type == "single_label_classification" and self.num_labels == 1:
            message = "single-label classification needs at least two labels"
            yield conflict("num_labels problem_type", message, "raise num_labels, or choose `regression`")
