"""Data parallelism with FSDP2: each rank holds a shard of the weights and of the optimiser, and takes some rows."""

from collections import Counter
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from blockloom.common.errors import InputError
from blockloom.compile.sharding.launch import rank, world_size


class Ranks:
    """The default process group, or this process alone."""

    def __init__(self, device: torch.device, batch_size: int) -> None:
        if device.type == "meta":
            raise InputError("a model on the meta device has no weights to train")
        self.device = device
        self.rank, self.count = rank(), world_size()
        if batch_size % self.count:
            usable = -(-batch_size // self.count) * self.count
            raise InputError(f"a batch of {batch_size} rows doesn't divide among {self.count} ranks; {usable} would")

    def shard(self, root: nn.Module, parts: Sequence[nn.Module], autocasts: bool) -> None:
        """Move a model to the device. Ranks move one part at a time, so no device ever holds the whole.

        If training `autocasts`, the parts are gathered in bfloat16. Autocast would otherwise make a whole copy of each
        weight, which every rank would keep until the backward pass.
        """
        if self.count == 1:
            root.to(self.device)
            return
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.init_device_mesh(self.device.type, (self.count,))
        in_bfloat16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
        owners = Counter(parameter for part in parts for parameter in part.parameters())
        # FSDP lets a weight belong to one group only, so those that several parts share are left to the root.
        unshared = [part for part in parts if all(owners[parameter] == 1 for parameter in part.parameters())]
        for module in (*unshared, root):
            is_cast = autocasts and module is not root and all(p.is_floating_point() for p in module.parameters())
            policy = in_bfloat16 if is_cast else MixedPrecisionPolicy()
            fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place."""
        if self.count > 1:
            dist.all_reduce(x)
        return x

    def mean(self, value: float) -> float:
        """The same number on every rank, for decisions that the ranks must take together."""
        if self.count == 1:
            return value
        return float(self.all_reduce(torch.tensor(value, device=self.device))) / self.count

    def any(self, flag: bool) -> bool:
        """Whether any rank passes a true `flag`. It returns once all of them have called it."""
        return self.mean(float(flag)) > 0

    def barrier(self) -> None:
        self.any(False)


def gathered(tensor: Tensor) -> Tensor:
    """A sharded tensor whole and on the CPU, and any other as it is. Every rank must call it."""
    return tensor.full_tensor().cpu() if hasattr(tensor, "full_tensor") else tensor
