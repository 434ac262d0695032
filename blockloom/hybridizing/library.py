"""The candidates' weights, and students that are put together from them.

A block that keeps the teacher's weights holds the teacher's own tensors, so no design copies them.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from blockloom.blocks import Attention, Block
from blockloom.blocks.parallel import scaled
from blockloom.common.progress import Progress
from blockloom.graphs.building import build, skeleton
from blockloom.graphs.layers import Residual
from blockloom.graphs.model import Model
from blockloom.graphs.modules import assign_tensors
from blockloom.growth import convert_block, find_conversion
from blockloom.growth.conversions.heads import reorder_kv_heads
from blockloom.growth.tensors import zero_init_output
from blockloom.specs import BlockSpec, ModelSpec
from blockloom.specs.parallel import branches_of

from .candidates import KEPT, Site, replaced_branch
from .design import Choice, Design, block_of, head_order, spec_of

Wanted = Collection[tuple[int, str]]
"""Candidates, each as its site's index and its name."""


class Library:
    """`calibration` holds the rows of text, [rows, tokens], on which conversions are fitted."""

    def __init__(
        self, teacher: Model, sites: Sequence[Site], calibration: Tensor, seed: int, progress: Progress
    ) -> None:
        self.teacher, self.sites = teacher, sites
        self._calibration, self._seed, self._progress = calibration, seed, progress
        self._teachers = teacher.residuals
        self._converted: dict[tuple[int, str], Block] = {}

    def has_own_weights(self, index: int, name: str) -> bool:
        site = self.sites[index]
        return name != KEPT and name not in site.windows and site.candidates[name] is not None

    @torch.no_grad()
    def convert(self, wanted: Wanted) -> None:
        """Give these candidates their weights, fitted to the teacher's own inputs in one pass through it."""
        missing = [key for key in wanted if key not in self._converted and self.has_own_weights(*key)]
        if not missing:
            return

        inputs: dict[int, Tensor] = {}

        def keep_input(index: int, block: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            inputs.setdefault(index, arguments[0])

        def convert_site(index: int, residual: nn.Module, arguments: object, output: Tensor) -> None:
            for name in (name for at, name in missing if at == index):
                self._progress(f"Converting layer {self.sites[index].placement.layer} to {name}")
                self._converted[index, name] = self._convert(index, name, inputs[index])
            del inputs[index]

        with ExitStack() as hooks:
            for index in {index for index, _ in missing}:
                residual = self._teachers[index]
                hooks.enter_context(residual.block.register_forward_pre_hook(partial(keep_input, index)))
                hooks.enter_context(residual.register_forward_hook(partial(convert_site, index)))
            self.teacher(self._calibration.to(self.teacher.device), logits_to_keep=1)

    def keep_only(self, wanted: Wanted) -> None:
        """Free the weights of all other candidates."""
        self._converted = {key: block for key, block in self._converted.items() if key in wanted}

    def residual(self, index: int, choice: Choice) -> Residual | None:
        """The chosen block, with the teacher's norm around it. It must have been converted, if it needs that."""
        teachers, block = self._teachers[index], block_of(self.sites[index], choice)
        if block is None or choice.candidate == KEPT:
            return None if block is None else teachers
        weights = self._converted[index, choice.candidate] if self.has_own_weights(index, choice.candidate) else None
        tensors = {name: tensor for name, tensor in teachers.state_dict().items() if not name.startswith("block.")}
        tensors |= (weights or teachers.block).state_dict(prefix="block.")
        with torch.device("meta"):
            residual = Residual(self.teacher.spec, block, teachers.positions is not None).to(self.teacher.dtype)
        assign_tensors(residual, tensors)
        if choice.global_heads:
            assert isinstance(residual.block, Attention)
            reorder_kv_heads(residual.block, head_order(choice, residual.block.kv_heads))
        return residual.eval().requires_grad_(False)

    def student(self, design: Design) -> Model:
        """The design as a model in eval mode, with the teacher's tokenizer and generation settings."""
        self.convert([(index, choice.candidate) for index, choice in enumerate(design)])
        tensors = {name: t for name, t in self.teacher.state_dict().items() if not name.startswith("layers.")}
        for index, (site, choice) in enumerate(zip(self.sites, design, strict=True)):
            if (residual := self.residual(index, choice)) is not None:
                tensors |= residual.state_dict(prefix=f"layers.{site.placement.layer}.{site.placement.slot}.")
        student = skeleton(spec_of(self.teacher.spec, self.sites, design), self.teacher.dtype)
        assign_tensors(student, tensors)
        student.copy_metadata_from(self.teacher)
        return student.eval()

    def _convert(self, index: int, name: str, inputs: Tensor) -> Block:
        site, teachers = self.sites[index], self._teachers[index]
        block, own = site.candidates[name], replaced_branch(site.placement)
        assert block is not None
        if own.position is None:
            return self._convert_branch(index, teachers.block, block, inputs)
        with torch.device("meta"):
            parallel = Residual(self.teacher.spec, block, adds_positions=False).block
        for position, (source, chosen) in enumerate(zip(teachers.branches, branches_of(block), strict=True)):
            if position == own.position:
                source = self._convert_branch(index, source, chosen, scaled(inputs, chosen.input_scale))
            parallel.set_submodule(f"branches.{position}", source)
        return parallel

    def _convert_branch(self, index: int, source: Block, block: BlockSpec, inputs: Tensor) -> Block:
        teacher = self.teacher
        target = build(_one_block(teacher.spec, block), self._seed + index, teacher.dtype, teacher.device)
        fresh = target.residuals[0].block.requires_grad_(False)
        if find_conversion(source.spec, block, teacher.spec) is None:
            zero_init_output(fresh)  # only distillation can make it better than no block
        else:
            convert_block(source, fresh, teacher.spec, inputs)
        return fresh


def _one_block(model: ModelSpec, block: BlockSpec) -> ModelSpec:
    """The smallest model that holds `block`, from which to take one with fresh weights."""
    fields = {"vocab_size": 1, "num_layers": 1, "blocks": {"only": block}, "schedule": {block.slot: [{"use": "only"}]}}
    return ModelSpec.model_validate(fields | model.model_dump(include={"hidden_size", "norm", "init_std"}))
