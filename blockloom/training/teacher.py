"""Distillation: two losses that make a student imitate a teacher."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from blockloom.blocks import Context, Record, State
from blockloom.blocks.ops import activation_dtype, upcast
from blockloom.common.errors import InputError
from blockloom.graphs.layers import Residual
from blockloom.graphs.losses import kl_divergence
from blockloom.graphs.model import Model

from .batch import Batch
from .losses import hidden_states, logits, sum_over_tokens
from .schedule import Phase
from .settings import TeacherSettings

_MATCHING_SHARE = 0.25


class Teacher:
    """A frozen model, and how one student differs from it. The model that is passed in is never changed or moved.

    Blocks are numbered as in `model.residuals`.
    """

    def __init__(self, model: Model, student: Model) -> None:
        _check(model, student)
        self.model = (
            model.with_state_dict(model.state_dict()).eval().requires_grad_(False)
        )  # new modules, the same tensors
        self.counterparts = _counterparts(student, model)  # the teacher's block in the same layer and slot
        self.changed = _changed_blocks(student, model, self.counterparts)
        self._same_input = _same_embeddings(student, model)
        self._matched: list[int] = []  # the changed blocks that have a counterpart and are trained
        self._shared = 0  # this many blocks at the bottom of both models compute the same activations

    def attach(self, student: Model, device: torch.device) -> None:
        """Share what can be shared with the student, once its parameters are frozen or not. The trainer calls this."""
        own, theirs = dict(self.model.named_parameters()), dict(student.named_parameters())
        storages = {parameter.untyped_storage().data_ptr() for parameter in own.values()}
        for name, parameter in theirs.items():
            if parameter.requires_grad and parameter.untyped_storage().data_ptr() in storages:
                module, _, attribute = name.rpartition(".")  # training this tensor would change the teacher too
                setattr(student.get_submodule(module), attribute, nn.Parameter(parameter.detach().clone()))
        for name, parameter in theirs.items():
            is_candidate = name in own and not parameter.requires_grad and parameter.device == device
            if is_candidate and own[name].dtype == parameter.dtype and _equal(own[name], parameter):
                own[name].data = parameter.data
        self.model.to(device)

        residuals = student.residuals
        readers = {branch.placement for branch in student.spec.branches if branch.kv_source}  # they cannot run alone
        matchable = self.counterparts.keys() - readers
        self._matched = [i for i in self.changed if i in matchable and not _is_frozen(residuals[i])]
        self._shared = 0
        if self._same_input and _is_frozen(student.embedding) and _is_frozen(student.positions):
            for index, residual in enumerate(residuals[: len(self.model.residuals)]):
                is_same = _is_frozen(residual) and _same_block(student, self.model, index, index)
                if not is_same or self.model.spec.placements[index].shares_kv:
                    break
                self._shared += 1

    def phases(self, settings: TeacherSettings) -> list[Phase]:
        """Block matching and then KL, after `attach`."""
        share = settings.matching
        if share is None:  # a student with other embeddings has no use for the teacher's activations
            share = _MATCHING_SHARE if self._matched and self._same_input else 0
        if share:
            self._require_matched()
        return [
            Phase("matching", self.matching_loss, share, settings.matching_learning_rate),
            Phase("kl", self.kl_loss, 1 - share),
        ]

    def kl_loss(self, student: Model, batch: Batch) -> Tensor:
        """The KL divergence from the teacher's next-token distribution to the student's."""
        hidden, taught = self.hidden_states(student, batch)

        def chunk_loss(hidden: Tensor, chunk: slice) -> Tensor:
            return kl_divergence(logits(student, hidden), logits(self.model, taught[chunk]))

        return sum_over_tokens(chunk_loss, student, hidden) / max(1, len(hidden))

    def matching_loss(self, student: Model, batch: Batch) -> Tensor:
        """How far each changed block's output is from the teacher's, when both read the teacher's own input.

        The squared error is divided by the square of the teacher's output, token by token, since the residual stream
        grows with depth and is huge at a few tokens. The teacher stops after the last block that is matched.
        """
        self._require_matched()
        sources, residuals = self.model.residuals, student.residuals
        watched = [sources[self.counterparts[index]] for index in self._matched]
        with torch.no_grad(), _recording(watched, stop=True) as calls:
            self.model(batch.ids, batch.mask, logits_to_keep=1)
        errors = []
        states = student.new_cache(*calls[0].x.shape[:2]).states
        for index, call in zip(self._matched, calls, strict=True):
            scored = batch.scored[:, : call.x.shape[1]]
            output = residuals[index](_as_input(student, call.x), states[index], call.context)
            actual, expected = upcast(output[scored]), upcast(call.output[scored])
            errors.append(((actual - expected).square().sum(-1) / expected.square().sum(-1).clamp(min=1e-12)).sum())
        return torch.stack(errors).mean() / max(1, batch.num_scored)

    def hidden_states(self, student: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        """The student's and the teacher's last hidden states at the scored positions. Shared blocks run only once."""
        if not self._shared:
            with torch.no_grad():
                taught = hidden_states(self.model, batch)
            return hidden_states(student, batch), taught
        shared = student.residuals[: self._shared]
        for residual in shared:
            residual.eval()  # the teacher must not see the student's dropout
        with _recording(shared[-1:]) as calls:
            hidden = hidden_states(student, batch)
        with torch.no_grad():
            x, context = _as_input(self.model, calls[0].output), replace(calls[0].context, record=Record())
            states = self.model.new_cache(*x.shape[:2]).states
            for residual, state in list(zip(self.model.residuals, states, strict=True))[self._shared :]:
                x = residual(x, state, context)
            return hidden, self.model.head(x[batch.scored[:, : x.shape[1]]])

    def _require_matched(self) -> None:
        if not self._matched:
            raise InputError(
                "there is no block to match: that needs a student as wide and as deep as its teacher, with a block"
                " that differs from the teacher's and is trained; use matching=0"
            )


@dataclass(frozen=True)
class _Call:
    x: Tensor
    context: Context
    output: Tensor


class _StopForward(Exception):
    """Ends a forward pass whose later layers are not needed."""


@contextmanager
def _recording(residuals: Sequence[Residual], stop: bool = False) -> Iterator[list[_Call]]:
    """Record these blocks' inputs and outputs. With `stop`, the `with` block ends once the last of them has run."""
    calls: list[_Call] = []

    def record(residual: nn.Module, arguments: tuple[Tensor, State, Context], output: Tensor) -> None:
        calls.append(_Call(arguments[0], arguments[2], output))
        if stop and len(calls) == len(residuals):
            raise _StopForward

    with ExitStack() as hooks, suppress(_StopForward):
        for residual in residuals:
            hooks.enter_context(residual.register_forward_hook(record))
        yield calls


def _as_input(model: Model, x: Tensor) -> Tensor:
    return x.to(activation_dtype(model.dtype, x.device))


def _check(teacher: Model, student: Model) -> None:
    if teacher is student:
        raise InputError("a model cannot be its own teacher: give a copy, or the checkpoint that it came from")
    if teacher.spec.head.num_labels is not None:
        raise InputError(f"the teacher {teacher.spec.name} is a classifier, and distillation needs a language model")
    if teacher.shard.ranks > 1 or teacher.device.type == "meta":
        raise InputError("load the teacher whole, with its weights: every rank runs its own copy")
    if teacher.spec.vocab_size != student.spec.vocab_size:
        raise InputError(
            f"the teacher has a vocab_size of {teacher.spec.vocab_size} and the student of {student.spec.vocab_size};"
            " distillation needs the same vocabulary in both"
        )


def _counterparts(student: Model, teacher: Model) -> dict[int, int]:
    """Empty unless the models are equally wide and deep: otherwise nothing says which layer stands for which."""
    if (student.spec.hidden_size, student.spec.num_layers) != (teacher.spec.hidden_size, teacher.spec.num_layers):
        return {}
    theirs = {(placed.layer, placed.slot): index for index, placed in enumerate(teacher.spec.placements)}
    places = [(placed.layer, placed.slot) for placed in student.spec.placements]
    return {index: theirs[place] for index, place in enumerate(places) if place in theirs}


def _changed_blocks(student: Model, teacher: Model, counterparts: dict[int, int]) -> list[int]:
    """The student's blocks that differ from their counterpart or, if they have none, from all of the teacher's."""
    changed = []
    for index in range(len(student.spec.placements)):
        candidates = [counterparts[index]] if index in counterparts else range(len(teacher.spec.placements))
        if not any(_same_block(student, teacher, index, other) for other in candidates):
            changed.append(index)
    return changed


def _same_block(student: Model, teacher: Model, index: int, other: int) -> bool:
    ours, theirs = student.spec, teacher.spec
    return (
        ours.placements[index].block == theirs.placements[other].block
        and (ours.norm, ours.residual_scale) == (theirs.norm, theirs.residual_scale)
        and _same_tensors(student.residuals[index], teacher.residuals[other])
    )


def _same_embeddings(student: Model, teacher: Model) -> bool:
    return (
        student.spec.embedding_scale == teacher.spec.embedding_scale
        and _same_tensors(student.embedding, teacher.embedding)
        and _same_tensors(student.positions, teacher.positions)
    )


def _same_tensors(first: nn.Module | None, second: nn.Module | None) -> bool:
    if first is None or second is None:
        return first is second
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(_equal(ours[name], theirs[name]) for name in ours)


def _equal(first: Tensor, second: Tensor) -> bool:
    """By value, whatever their dtypes and devices."""
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.shape == second.shape and torch.equal(first.to(dtype), second.to(first.device, dtype))


def _is_frozen(module: nn.Module | None) -> bool:
    return module is None or not any(parameter.requires_grad for parameter in module.parameters())
