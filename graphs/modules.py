"""A model's modules, their devices, and the making of a cache on those devices."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from blockloom.blocks import Block, Linear
from blockloom.blocks.ops import activation_dtype
from blockloom.blocks.weight_formats import FORMATS, WeightFormat
from blockloom.common.arguments import Length, as_length, require_count
from blockloom.specs import ModelSpec
from blockloom.specs.sharding import WHOLE, Shard, TensorShard
from blockloom.specs.sharding.plan import cache_bytes, units

from .cache import Cache
from .devices import require_memories
from .layers import Head, Layer, Residual, Spout, Vocabulary, position_table
from .tying import tie_weights


class ModelModules(nn.Module):
    """The modules that `Model` runs. In a model that is split over ranks, `shard` says which rank's these are."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.shard = spec, WHOLE
        self.embedding = Vocabulary(spec.vocab_size, spec.hidden_size)
        self.positions = position_table(spec)
        shares = [branch.block.spout_size(spec.hidden_size) for branch in spec.branches]
        self.spout = Spout(spec.spout.size, spec.spout.depth, shares) if spec.spout else None
        layers = [Layer() for _ in spec.layers]
        extra_positions = spec.extra_positions_layer
        for placed in spec.placements:
            layer = layers[placed.layer]
            adds_positions = placed.layer == extra_positions and len(layer) == 0  # only the layer's first block
            layer[placed.slot] = residual = Residual(spec, placed.block, adds_positions)
            if placed.shares_kv:
                layer.sharing_kv = placed
                for branch, block in zip(placed.branches, residual.branches, strict=True):
                    block.lends_kv_as = branch.name if branch.lends_kv else None
        self.layers = nn.ModuleList(layers)
        self.head = Head(spec)
        if spec.shares_weights:
            tie_weights(self, spec, self.residuals)

    def stored_shards(self, shard: Shard) -> dict[str, TensorShard]:
        """What a rank holds of each tensor that is split, in the shapes in which quantised layers store theirs."""
        shards = shard.tensors(self.spec)
        for name, format in formats_of(self).items():
            if (matrix := shards.get(f"{name}.weight")) is not None:
                shards[f"{name}.weight"], shards[f"{name}.scale"] = matrix.stored_as(format.layout, name)
        return shards

    @property
    def residuals(self) -> list[Residual]:
        """The module of each of `spec.placements`, in the same order."""
        return [cast(Residual, residual) for layer in self.layers for residual in layer.children()]

    @property
    def branches(self) -> list[Block]:
        """The module of each of `spec.branches`, in the same order. Layers that share weights have the same one."""
        return [block for residual in self.residuals for block in residual.branches]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights that are not quantised."""
        return cast(Residual, next(self.layers[0].children())).norm.weight.dtype

    @property
    def device(self) -> torch.device:
        """Where inputs go and outputs come from, wherever the layers are."""
        return self.embedding.weight.device

    @property
    def head_device(self) -> torch.device:
        return self.device if self.head.out is None else self.head.out.weight.device

    @property
    def device_map(self) -> dict[str, torch.device]:
        return {unit: next(modules[0].parameters()).device for unit, modules in self.units().items()}

    @property
    def is_divided(self) -> bool:
        """Whether it is split over ranks, or spread over devices."""
        return self.shard.ranks > 1 or len(set(self.device_map.values())) > 1

    def units(self) -> dict[str, list[nn.Module]]:
        """The modules that a device map places together."""
        first: list[nn.Module] = [module for module in (self.embedding, self.positions, self.spout) if module]
        groups: list[list[nn.Module]] = [first, *([layer] for layer in self.layers), [self.head]]
        if self.spec.head.tied:
            first += groups.pop()
        return dict(zip(units(self.spec), groups, strict=True))

    def owned_modules(self) -> dict[str, list[nn.Module]]:
        """Every module within each unit. One that several layers share is listed in the first."""
        seen: set[nn.Module] = set()
        owned = {}
        for unit, tops in self.units().items():
            owned[unit] = [module for top in tops for module in top.modules() if module not in seen]
            seen.update(owned[unit])
        return owned

    def unit_bytes(self) -> dict[str, int]:
        """The size of each unit's own tensors."""
        return {
            unit: sum(t.nbytes for module in modules for t in (*module.parameters(False), *module.buffers(False)))
            for unit, modules in self.owned_modules().items()
        }

    def to_device(self, x: Tensor, device: torch.device) -> Tensor:
        """Activations on `device`, in the dtype that they have there."""
        return x if x.device == device else x.to(device, activation_dtype(self.dtype, device))

    def new_cache(self, batch_size: int = 1, max_length: Length = 4096) -> Cache:
        """An empty cache with room for `max_length` tokens in each row. A spout counts as one."""
        max_length = as_length("max_length", max_length)
        require_count("batch_size", batch_size)
        sizes = (
            (residual.device, cache_bytes(self.spec, self.shard, [placed], max_length, batch_size, self.dtype))
            for placed, residual in zip(self.spec.placements, self.residuals, strict=True)
        )
        require_memories("the cache", sizes, "try fewer or shorter rows")
        return self._cache(batch_size, max_length)

    def _cache(self, batch_size: int, max_length: int) -> Cache:
        places = [residual.device for residual in self.residuals]
        return Cache.allocate(self.spec, batch_size, max_length, self.dtype, self.device, self.shard, places)


def assign_tensors(skeleton: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Make the tensors of a `state_dict` the skeleton's own, without copying them. Some may be quantised."""
    by_dtype = {format.weight_dtype: format for format in FORMATS.values()}
    for name, linear in linear_layers(skeleton).items():
        if f"{name}.scale" in tensors:
            linear.use_format(by_dtype[tensors[f"{name}.weight"].dtype])
    skeleton.load_state_dict(tensors, assign=True)


def linear_layers(model: nn.Module) -> dict[str, Linear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear)}


def formats_of(model: nn.Module) -> dict[str, WeightFormat]:
    """The format of each quantised linear layer, by the layer's name."""
    return {name: linear.format for name, linear in linear_layers(model).items() if linear.format is not None}
