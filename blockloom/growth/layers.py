"""Filling the layers: a block takes its counterpart's weights, or else starts so that it adds nothing."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import accumulate, pairwise

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from blockloom.blocks import Block, Norm
from blockloom.common.progress import Progress
from blockloom.graphs.layers import Residual
from blockloom.graphs.model import Model
from blockloom.specs import BlockSpec, ModelSpec

from .comparing import differences
from .conversions.experts import passes_input
from .conversions.mlp import advice
from .pairing import layer_pairing
from .registry import convert_block, find_conversion
from .report import GrowthReport, Part
from .target import Origins
from .tensors import copy_norm, zero_init_output

Pairs = dict[int, int]
"""From the index of a branch in the grown model to that of the source's which it continues."""


def fill_layers(source: Model, model: Model, origins: Origins, report: GrowthReport) -> tuple[Pairs, Pairs]:
    """Returns all paired blocks, and those among them that are still to be filled by `calibrate`."""
    pairs = _pair_branches(source.spec, model.spec, origins)
    to_calibrate = _fill_blocks(source, model, pairs, report)
    _fill_residuals(source, model, pairs, report)

    kept, successors = set(pairs.values()), {(origins[new.layer], new.slot): new for new in model.spec.branches}
    for index, old in enumerate(source.spec.branches):
        if index not in kept:
            successor = successors.get((old.layer, old.slot))
            hint = advice(old.block, successor.block) if successor else ""
            report.parts.append(Part("dropped", old.name, source_layer=old.layer))
            report.change(f"the source's {old.name} is dropped from some layers{hint}")
    return pairs, to_calibrate


def _pair_branches(source: ModelSpec, spec: ModelSpec, origins: Origins) -> Pairs:
    pair_blocks, pairs = layer_pairing(source, spec), {}
    old_starts, starts = ([0, *accumulate(len(layer.names) for layer in each.layers)] for each in (source, spec))
    for layer, origin in enumerate(origins):
        if origin is not None:
            for here, (there, _) in sorted(pair_blocks(source.layers[origin], spec.layers[layer]).items()):
                pairs[starts[layer] + here] = old_starts[origin] + there
    return pairs


def _fill_blocks(source: Model, model: Model, pairs: Pairs, report: GrowthReport) -> Pairs:
    """Weights that several layers share are filled from the first of those layers that the source has."""
    old_blocks, blocks, to_calibrate = source.branches, model.branches, {}
    continued = {model.spec.branches[index]: source.spec.branches[origin] for index, origin in pairs.items()}
    fillers: dict[Block, int] = {}
    for index in pairs:
        fillers.setdefault(blocks[index], index)
    for index, (branch, block) in enumerate(zip(model.spec.branches, blocks, strict=True)):
        name = f"blocks.{branch.name}"
        if index not in pairs:
            report.parts.append(Part("new", branch.name, branch.layer))
            if block in fillers:
                report.change(f"{name}: a new layer shares trained weights, so it does not start as the identity")
            continue
        old, old_block = source.spec.branches[pairs[index]], old_blocks[pairs[index]]
        conversion = find_conversion(old.block, branch.block, source.spec)
        assert conversion is not None
        note = conversion.note
        if old_block is not old_blocks[pairs[fillers[block]]]:
            note = "takes the weights of an earlier layer"
            report.change(f"{name}: layers that had weights of their own now share those of the first")
        elif index == fillers[block] and conversion.calibrated:
            to_calibrate[index] = pairs[index]
        elif index == fillers[block]:
            convert_block(old_block, block, source.spec)
        report.parts.append(Part("converted" if note else "kept", branch.name, branch.layer, old.layer, note))
        if branch.kv_source and old.kv_source and continued.get(branch.kv_source) != old.kv_source:
            report.change(f"{name}: it reads the keys and values of another layer than before")
        scales = differences(_scales(old.block), _scales(branch.block))
        report.change(*(f"{name}: {change}" for change in (*conversion.changes, *scales)))
    return to_calibrate


def _scales(block: BlockSpec) -> dict[str, float]:
    return {"input_scale": block.input_scale, "output_scale": block.output_scale}


def _fill_residuals(source: Model, model: Model, pairs: Pairs, report: GrowthReport) -> None:
    """Copy the norms of the slots that keep a block, and make each new block add nothing."""
    spec, residuals, old_residuals, blocks = model.spec, model.residuals, source.residuals, model.branches
    old_slots: dict[int, list[int]] = defaultdict(list)  # for each slot, where its kept blocks stood in the source
    for index, origin in pairs.items():
        old_slots[spec.branches[index].placement].append(source.spec.branches[origin].placement)
    moves = [(old, new) for new, olds in old_slots.items() for old in dict.fromkeys(olds)]
    if any(old >= next_old or new == next_new for (old, new), (next_old, next_new) in pairwise(moves)):
        report.change("blocks that ran in parallel now run in turn, or the reverse")

    copied_from: dict[Norm, Norm] = {}
    for slot, (old_slot, *_) in old_slots.items():
        old, new, placed = old_residuals[old_slot], residuals[slot], spec.placements[slot]
        if new.norm not in copied_from:
            _copy_norms(old, new)
        if copied_from.setdefault(new.norm, old.norm) is not old.norm:
            report.change(f"blocks.{placed.name}: layers that had norms of their own now share those of the first")
        if old.placement != new.placement and (placed.block.norm_placement or old.block_spec.norm_placement):
            report.change(f"blocks.{placed.name}: norm_placement was {old.placement} and is {new.placement}")

    trained = {blocks[index] for index in pairs}
    for index, (branch, block) in enumerate(zip(spec.branches, blocks, strict=True)):
        if block in trained:
            continue
        slot = branch.placement
        if slot in old_slots or residuals[slot].norm in copied_from:  # the norms are a kept block's
            problem = _zero_output(source.spec, block)
        else:
            follows_kept = bool(pairs) and index > min(pairs)
            previous = residuals[slot - 1] if follows_kept else None
            problem = _start_as_identity(source.spec, block, residuals[slot], previous, not branch.position)
        if problem:
            report.change(f"blocks.{branch.name}: {problem}")


def _copy_norms(old: Residual, new: Residual) -> None:
    """A norm after the branch stays after it, where a sandwich becomes `post_branch` or the reverse."""
    if old.norm_after is not None and new.norm_after is not None:
        copy_norm(old.norm_after, new.norm_after)
        if old.post_norm is None or new.post_norm is None:
            return
    copy_norm(old.norm, new.norm)


class _AllConverted(Exception):
    """Ends the forward pass, since the layers after the last conversion need not run."""


def calibrate(source: Model, model: Model, pairs: Pairs, ids: Tensor, progress: Progress) -> None:
    """Run the grown model on `ids`, and convert each of these blocks just before its turn.

    So a block is fitted to the inputs that it will really get, after the conversions in earlier layers.
    """
    done = 0

    def count_block() -> None:
        nonlocal done
        done += 1
        progress(f"Calibrated {done} of {len(pairs)} blocks")
        if done == len(pairs):
            raise _AllConverted

    with ExitStack() as hooks, suppress(_AllConverted):
        for index, origin in pairs.items():
            old, new = source.branches[origin], model.branches[index]
            hooks.enter_context(_convert_at_next_call(old, new, source.spec, count_block))
        model(ids.to(model.device), logits_to_keep=1)


def _convert_at_next_call(source: Block, target: Block, spec: ModelSpec, then: Callable[[], None]) -> RemovableHandle:
    def convert(block: Block, arguments: tuple[Tensor, ...]) -> None:
        handle.remove()  # first, because the conversion runs the block too
        convert_block(source, target, spec, inputs=arguments[0])
        then()

    handle = target.register_forward_pre_hook(convert)
    return handle


def _start_as_identity(
    source: ModelSpec, block: Block, residual: Residual, previous: Residual | None, is_first: bool
) -> str | None:
    """Make a fresh block, in a slot of fresh blocks, leave the residual stream as it is, or say why it cannot.

    Only the last factor of the branch is zeroed. It gets a gradient at once, and all before it one step later.
    """
    if (norm := residual.norm_after) is not None:
        norm.weight.fill_(-1 if norm.zero_centered else 0)
        return None
    problem = _zero_output(source, block)
    if residual.placement == "post" and is_first:
        if previous is None:
            return "with norm.placement post, a new block before the first kept one normalises the embedding"
        if previous.placement != "post" or previous.block_spec.weight_sets or residual.block_spec.weight_sets:
            return "with norm placement post, it normalises the residual stream"
        # Normalising twice is the same as normalising once, up to eps. So the scale and shift move to the later norm.
        copy_norm(previous.norm, residual.norm)
        previous.norm.reset_parameters()
    return problem


def _zero_output(source: ModelSpec, block: Block) -> str | None:
    if not zero_init_output(block):
        return "it starts with random weights, having no linear layer named out, out_proj or down to set to zero"
    if passes_input(block.spec, source):
        return "a full expert adds its input to the stream; set overflow to zero, or unset expert_capacity"
    return None
