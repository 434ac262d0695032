"""Copying weights between modules. The source may be quantised, and the target never is."""

import copy
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from blockloom.blocks import Block, Linear, Norm

_OUTPUT_PROJECTIONS = ("out", "out_proj", "down", "bypass")


def _dequantized_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The `state_dict`, with quantised weights in floating point and without their scales."""
    for name, tensor in module.state_dict().items():
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        if not isinstance(owner, Linear) or attribute == "bias":
            yield name, tensor
        elif attribute == "weight":
            yield name, owner.values()


def copy_tensors(source: nn.Module, target: nn.Module, skip: Collection[str] = ()) -> None:
    """Copy the tensors that both have in the same shape, except those of the children in `skip`."""
    targets = target.state_dict()
    for name, tensor in _dequantized_tensors(source):
        if name.partition(".")[0] not in skip and name in targets and targets[name].shape == tensor.shape:
            targets[name].copy_(tensor)


def copy_norm(source: Norm, target: Norm) -> None:
    copy_tensors(source, target)
    if source.zero_centered != target.zero_centered:  # a zero-centred norm multiplies by `1 + weight`
        target.weight.add_(1 if source.zero_centered else -1)


def float_copy(block: Block, dtype: torch.dtype) -> Block:
    """An independent copy in eval mode, with every weight in `dtype`."""
    block = copy.deepcopy(block)
    for linear in block.modules():
        if isinstance(linear, Linear):
            linear.dequantize()
    return block.to(dtype).eval()


def zero_init_output(block: nn.Module) -> bool:
    """Zero the weights of a fresh block's output projections, whose biases are zero already. False if it has none."""
    found = False
    for name, module in block.named_modules():
        if isinstance(module, Linear) and name.rpartition(".")[2] in _OUTPUT_PROJECTIONS:
            module.weight.zero_()
            found = True
    return found
