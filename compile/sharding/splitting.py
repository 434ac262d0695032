"""Turning a skeleton into one rank's part of the model. Its modules change in place, and keep their names."""

from typing import TypeVar

import torch
from torch import nn

from blockloom.blocks import Block, Linear, Norm, build_block
from blockloom.common.errors import SpecError
from blockloom.graphs.layers import Vocabulary
from blockloom.graphs.model import Model
from blockloom.specs.sharding import Shard, Split

from .modules import AllReduce, ParallelLinear, ParallelNorm, ParallelVocabulary

_M = TypeVar("_M", bound=nn.Module)


def split_skeleton(model: Model, shard: Shard) -> set[int]:
    """Shard the model in place, and return the sizes of the process groups that its collectives need."""
    spec, sizes = model.spec, {shard.tensor_parallel}
    shard.check(spec)
    for branch, block in zip(spec.branches, model.branches, strict=True):
        if not branch.owns_weights:
            continue
        split = shard.split(branch.block, spec.hidden_size)
        if split.fields:
            with torch.device("meta"):
                local = build_block(branch.block.model_copy(update=split.fields), spec.hidden_size, spec.norm.eps)
            _copy_settings(block, local)
        _add_all_reduces(block, split, shard)
        for name, groups in split.norms.items():
            if groups < shard.tensor_parallel:
                norm = _change_class(block.get_submodule(name), ParallelNorm)
                norm.ranks = shard.tensor_parallel // groups
                sizes.add(norm.ranks)
    _split_embedding_and_head(model, shard)

    parts = model.stored_shards(shard)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if (part := parts.get(name)) is not None:
            if part.whole != tensor.shape:
                raise SpecError(f"the registered split gives {name} the shape {part.whole}, not {tuple(tensor.shape)}")
            path, _, attribute = name.rpartition(".")
            held = tensor.new_empty(part.shape)
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(model.get_submodule(path), attribute, nn.Parameter(held, False) if is_parameter else held)
    model.requires_grad_(False)
    model.shard = shard
    return sizes


def _change_class(module: nn.Module, kind: type[_M]) -> _M:
    if type(module) not in (Linear, Norm, Vocabulary):  # its own methods would be lost
        raise SpecError(f"a registered split can name a plain Linear or Norm, not a {type(module).__name__}")
    module.__class__ = kind  # in place, since a checkpoint's weight mappings already refer to the module
    assert isinstance(module, kind)
    return module


def _copy_settings(block: Block, local: Block) -> None:
    """Copy the plain attributes, such as head counts, of a block that was built for one rank's sizes."""
    for name, module in local.named_modules():
        if not isinstance(module, Linear):
            plain = {key: value for key, value in vars(module).items() if not key.startswith("_")}
            vars(block.get_submodule(name)).update(plain)


def _add_all_reduces(block: Block, split: Split, shard: Shard) -> None:
    reduced_later = split.experts_summed_before
    for name, described in split.maps.items():
        linear = _change_class(block.get_submodule(name), ParallelLinear)
        has_experts = described.experts is not None
        if described.bias != (linear.bias is not None):  # an undeclared bias would be added by every rank
            raise SpecError(f"the split of {block.spec.kind} must give {name} bias={not described.bias}")
        if has_experts and shard.expert_parallel > 1:
            linear.set_mesh_index(shard.place("expert_parallel")[0])
        if not isinstance(described.inputs, int):  # row-parallel
            linear.row_parallel_ranks = shard.tensor_parallel
            if not has_experts:
                linear.output_reduce_ranks = shard.tensor_parallel
            elif not reduced_later:
                linear.output_reduce_ranks = shard.ranks
    if not reduced_later:
        return
    after = block.get_submodule(reduced_later)
    if isinstance(after, ParallelLinear):
        after.input_reduce_ranks = shard.ranks
    else:
        block.set_submodule(reduced_later, AllReduce(shard.ranks))


def _split_embedding_and_head(model: Model, shard: Shard) -> None:
    spec = model.spec
    if shard.tensor_parallel == 1:
        return
    for name in {"embedding", "head.out"} & shard.ends(spec).maps.keys():
        table = _change_class(model.get_submodule(name), ParallelVocabulary)
        table.ranks, table.vocab_size = shard.tensor_parallel, spec.vocab_size
        table.set_mesh_index(shard.place("tensor_parallel")[0])
    if model.spout is not None:
        shares = (shard.spout(branch.block, spec.hidden_size) for branch in spec.branches)
        model.spout.shares = [shard.part([runs]).shape[0] for runs in shares]
