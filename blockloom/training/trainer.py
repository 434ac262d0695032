"""Training steps and held-out scores."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from blockloom.blocks import Linear
from blockloom.blocks.ops import cross_entropy
from blockloom.common.errors import BlockloomError, InputError
from blockloom.graphs.devices import free_memory, require_memory
from blockloom.graphs.losses import deferred_router_losses, expert_loads, kl_divergence, router_losses
from blockloom.graphs.model import Model

from .batch import Batch
from .dtypes import MasterWeights
from .losses import Loss, chunk_size, hidden_states, logits, next_token_loss, routers, sum_over_tokens
from .memory import activation_bytes
from .ranks import Ranks, gathered
from .schedule import Phase, Position, Schedule
from .selection import train_only
from .settings import Budget, TeacherSettings, TrainingSettings
from .tasks import Split, Task
from .teacher import Teacher

_MAX_GRADIENT_NORM = 1.0


class Diverged(BlockloomError):
    """The loss or its gradient is no longer finite."""


@dataclass(frozen=True)
class Score:
    """On held-out data."""

    loss: float  # cross-entropy, in nats for each scored token, without router losses
    accuracy: float  # the share of scored tokens that were the model's first choice
    kl: float | None = None  # from the teacher, if there is one, in nats for each scored token


@dataclass(frozen=True)
class Update:
    """What one training step did."""

    phase: str
    loss: float  # with router losses
    learning_rate: float
    gradient_norm: float  # before clipping
    tokens: int  # without pads
    seconds: float


class _Root(nn.Module):
    """Calls a function that uses the model. FSDP gathers the weights for this call, and hooks the tensor it returns."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


class Trainer:
    """Trains `model` in place. In a process group, the ranks share the work.

    `loss` is one function or several phases. By default it is the cross-entropy, or with a `teacher` the phases that
    `teaching` describes. The `budget` is by default the settings' steps. Use the trainer in a `with` block, or call
    `close`, to get the model back with its own dtype and its own frozen parameters.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        settings: TrainingSettings,
        device: torch.device | None = None,
        *,
        loss: Loss | Sequence[Phase] | None = None,
        teacher: Teacher | None = None,
        teaching: TeacherSettings | None = None,
        budget: Budget | None = None,
    ) -> None:
        _check(model, task, teacher)
        self.model, self.task, self.settings, self.teacher = model, task, settings, teacher
        self.ranks = Ranks(device or model.device, settings.batch_size)
        own_rows = settings.batch_size // self.ranks.count
        self._micro_batch_size = min(own_rows, settings.micro_batch_size or own_rows)
        has_bfloat16 = self.ranks.device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        self._autocasts = settings.precision == "bfloat16" if settings.precision else has_bfloat16
        self._root = _Root(model)
        with ExitStack() as undo:
            self._prepare_model(undo)
            if loss is None:
                loss = teacher.phases(teaching or TeacherSettings()) if teacher else next_token_loss
            name = "cross-entropy" if loss is next_token_loss else "custom"
            phases = [Phase(name, loss)] if callable(loss) else loss
            budget = budget or Budget(steps=settings.steps)
            self.schedule = Schedule(phases, budget, settings.learning_rate, settings.warmup)
            self._require_memory()
            self.ranks.shard(self._root, model.residuals, self._autocasts)
            self._undo = undo.pop_all()

        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        matrices = {module.weight for module in model.modules() if isinstance(module, Linear)}
        groups = [
            {"params": [p for p in self.parameters.values() if p in matrices], "weight_decay": settings.weight_decay},
            {"params": [p for p in self.parameters.values() if p not in matrices], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, settings.learning_rate, betas=(0.9, 0.95), fused=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the optimiser's state, and leave the model in eval mode and in one dtype."""
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        self._undo.close()

    @property
    def step(self) -> int:
        """The updates so far."""
        return self.schedule.position.step

    def advance(self, steps: int = 1) -> float:
        """Take `steps` updates, and return their mean loss."""
        return sum(self.update().loss for _ in range(steps)) / max(1, steps)

    @torch.enable_grad()
    def update(self) -> Update:
        """Take one step of the optimiser, on the task's next batch."""
        began, schedule, settings = time.perf_counter(), self.schedule, self.settings
        if schedule.update_phase():
            self.optimizer.state.clear()
        batch, learning_rate = self.task.batch(settings.batch_size, settings.seed, self.step), schedule.learning_rate()
        self.optimizer.zero_grad()  # whatever the caller, or an interrupted step, left behind
        loss = self._accumulate_gradients(batch)
        norm = float(gathered(nn.utils.clip_grad_norm_(self.parameters.values(), _MAX_GRADIENT_NORM, foreach=True)))
        if not np.isfinite([loss, norm]).all():
            self.optimizer.zero_grad()
            raise Diverged(f"the loss or its gradient is not finite at step {self.step + 1}: try a lower learning rate")
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._mark_changed()
        seconds = self.ranks.mean(time.perf_counter() - began)
        schedule.spend(1, seconds)
        return Update(schedule.phase.name, loss, learning_rate, norm, batch.num_tokens, seconds)

    def evaluate(self, split: Split = "validation") -> Score:
        ranks, tokens = self.ranks, 0
        sums = torch.zeros(3, dtype=torch.float64, device=ranks.device)
        with self._forward_pass(training=False), torch.no_grad():
            for batch in self.task.held_out(split, self._micro_batch_size * ranks.count):
                sums += self._root(partial(self._score, batch.shard(ranks.rank, ranks.count).to(ranks.device)))
                tokens += batch.num_scored
        loss, accuracy, kl = (ranks.all_reduce(sums) / tokens).tolist()
        return Score(loss, accuracy, kl if self.teacher else None)

    def snapshot(self) -> Model:
        """The model as it would be if training ended now: whole, and in one dtype. Every rank must call it.

        On one rank it shares most of its tensors with the model in training.
        """
        tensors = self.model.state_dict().items()
        return self.model.with_state_dict(
            {name: self.master_weights.final(name, gathered(t)) for name, t in tensors}
        ).eval()

    def state(self) -> dict[str, Tensor]:
        """Every tensor that training changes. Filling them after `go_to` restores a run."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            tensors[name] = parameter.detach()
            for moment in ("exp_avg", "exp_avg_sq"):
                tensors[f"{name}.{moment}"] = self._moments(parameter)[moment]
        return tensors

    def go_to(self, position: Position) -> None:
        self.schedule.position = position
        for parameter in self.parameters.values():
            self._moments(parameter)["step"].fill_(position.step - position.phase_step)
        self._mark_changed()

    def _prepare_model(self, undo: ExitStack) -> None:
        """Choose what is trained and upcast it. `undo` gets the steps that put the model back."""
        model, settings, device = self.model, self.settings, self.ranks.device
        undo.callback(model.eval)
        undo.callback(setattr, model, "gradient_checkpointing", model.gradient_checkpointing)
        model.gradient_checkpointing |= settings.gradient_checkpointing
        if settings.only:
            undo.callback(_set_requires_grad, model, [parameter.requires_grad for parameter in model.parameters()])
            train_only(model, settings.only, self.teacher.changed if self.teacher else None)
        elif not all(parameter.is_floating_point() for parameter in model.parameters()):
            raise InputError(
                "quantised weights cannot be trained: start from a model that is not quantised, or use `only`"
            )
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("there is nothing to train: every parameter is frozen")
        if self.ranks.count == 1:
            model.to(device)
        if self.teacher:
            self.teacher.attach(model, device)
        self.master_weights = MasterWeights(model, device)
        if self.ranks.count == 1:  # a sharded model is of no further use: `snapshot` gives the result
            undo.callback(self.master_weights.restore)

    def _require_memory(self) -> None:
        """On each rank, besides the weights: gradients, AdamW's two moments, a chunk of logits, and activations."""
        model, device, rows, length = self.model, self.ranks.device, self._micro_batch_size, self.task.length
        needed = 3 * sum(p.nbytes for p in model.parameters() if p.requires_grad) // self.ranks.count
        copies = 5 if self.teacher else 2  # of the logits, with their gradient and the softmaxes of KL
        needed += copies * 4 * model.spec.vocab_size * min(rows * length, chunk_size(model.spec, device))
        free = free_memory(device) - needed
        if free > 0 and model.device.type == device.type:  # a model that will be sharded over GPUs isn't on one yet
            with self._forward_pass(training=True), torch.enable_grad():
                models = [model, self.teacher.model] if self.teacher else [model]
                forwards = [partial(phase.loss, model) for phase in self.schedule.phases if phase.share]
                needed += max(activation_bytes(models, forward, rows, length, free) for forward in forwards)
        advice = (
            "try a smaller batch size, micro_batch_size or length, gradient checkpointing, or training fewer layers"
        )
        require_memory("a training step", needed, device, advice)

    def _accumulate_gradients(self, batch: Batch) -> float:
        """Run the micro-batches forward and backward, and return the loss of the whole batch."""
        ranks = self.ranks
        parts = list(batch.shard(ranks.rank, ranks.count).split(self._micro_batch_size))
        loads = None
        if len(parts) > 1 and any(block.balance_loss_weight for block in routers(self.model.spec)):
            loads = self._count_expert_loads(parts, batch)
        total = torch.zeros((), device=ranks.device)
        for index, part in enumerate(parts):
            with self._forward_pass(training=True, micro_batch=index):
                loss = self._root(partial(self._share_of_loss, part.to(ranks.device), batch, loads))
            (loss * ranks.count).backward()  # FSDP averages the ranks' gradients, where we need their sum
            total += loss.detach()
        return float(ranks.all_reduce(total))

    def _share_of_loss(self, part: Batch, batch: Batch, loads: list[Tensor] | None) -> Tensor:
        """What one micro-batch adds to the loss of the whole batch."""
        with deferred_router_losses() as passes:
            loss = self.schedule.phase.loss(self.model, part)
        if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
            raise InputError("the loss must be one number, as a tensor that depends on a trained parameter")
        loss = loss * (part.num_scored / max(1, batch.num_scored))
        share = part.num_tokens / batch.num_tokens
        for routings, mask in passes:
            # Without `loads`, either this is the rank's only micro-batch or the balancing loss has no weight.
            whole = loads or [self.ranks.all_reduce(share * load) for load in expert_loads(routings, mask)]
            loss = loss + router_losses(routings, mask, whole)[2] * (share / len(passes))
        return loss

    @torch.no_grad()
    def _count_expert_loads(self, parts: list[Batch], batch: Batch) -> list[Tensor]:
        """The balancing loss needs the whole batch's routes before the first backward pass: one more forward pass."""
        shares = []
        for index, part in enumerate(parts):
            with self._forward_pass(training=True, micro_batch=index), deferred_router_losses() as passes:
                self._root(partial(hidden_states, self.model, part.to(self.ranks.device)))
            shares.append([load * (part.num_tokens / batch.num_tokens) for load in expert_loads(*passes[0])])
        return [self.ranks.all_reduce(torch.stack(pool).sum(0)) for pool in zip(*shares, strict=True)]

    def _score(self, batch: Batch) -> Tensor:
        """The sums of the cross-entropy, of the right answers and of the KL divergence."""
        model, teacher, targets = self.model, self.teacher, batch.targets
        hidden, taught = teacher.hidden_states(model, batch) if teacher else (hidden_states(model, batch), None)

        def chunk_sums(hidden: Tensor, chunk: slice) -> Tensor:
            scores = logits(model, hidden)
            loss, right = cross_entropy(scores, targets[chunk]), (scores.argmax(-1) == targets[chunk]).sum()
            if teacher is None or taught is None:
                return torch.stack([loss, right, torch.zeros_like(loss)])
            return torch.stack([loss, right, kl_divergence(scores, logits(teacher.model, taught[chunk]))])

        return sum_over_tokens(chunk_sums, model, hidden)

    def _moments(self, parameter: Tensor) -> dict[str, Tensor]:
        moments: dict[str, Tensor] = self.optimizer.state[parameter]
        if not moments:
            step = torch.zeros((), dtype=torch.float32, device=parameter.device)
            moments.update(step=step, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        return moments

    def _mark_changed(self) -> None:
        """An engine notices new weights by their version counters, which a fused optimiser does not advance."""
        torch.autograd.graph.increment_version(list(self.parameters.values()))

    @contextmanager
    def _forward_pass(self, training: bool, micro_batch: int = 0) -> Iterator[None]:
        """Its random numbers depend on the seed, the step, the rank and the micro-batch, and leave torch's alone."""
        device, ranks = self.ranks.device, self.ranks
        stream = ranks.rank + ranks.count * micro_batch
        seed = int(np.random.SeedSequence([self.step, stream, self.settings.seed]).generate_state(1)[0])
        if self._root.training != training or self.model.training != training:
            self._root.train(training)
        with (
            torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
            torch.autocast(device.type, torch.bfloat16, enabled=self._autocasts),
        ):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":  # `manual_seed` would seed the current device, which may be another
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            yield


def _check(model: Model, task: Task, teacher: Teacher | None) -> None:
    if model.spec.head.num_labels is not None:
        raise InputError(f"{model.spec.name} is a classifier, and these tasks are for language models")
    if model.is_divided:
        raise InputError("load the model whole to train it: under torchrun, the trainer shards it itself")
    for spec in (model.spec, teacher.model.spec) if teacher else (model.spec,):
        if task.length > (spec.learned_positions or task.length):
            raise InputError(f"{spec.name} has {spec.learned_positions} positions, too few for {task.length} tokens")


def _set_requires_grad(model: Model, flags: list[bool]) -> None:
    for parameter, flag in zip(model.parameters(), flags, strict=True):
        parameter.requires_grad_(flag)
