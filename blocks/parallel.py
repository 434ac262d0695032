"""Several blocks in one slot, and the scales around a block."""

from torch import Tensor, nn

from blockloom.specs import BlockSpec
from blockloom.specs.parallel import ParallelSpec, branch_state

from .contract import Block, Context, State, build_block


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def run_scaled(block: nn.Module, spec: BlockSpec, x: Tensor, state: State, context: Context) -> Tensor:
    """Call the block, between the `input_scale` and the `output_scale` of its spec."""
    return scaled(block(scaled(x, spec.input_scale), state, context), spec.output_scale)


class Parallel(Block):
    """The sum of its branches' outputs. Each gets the same input, and its own part of the state."""

    def __init__(self, spec: ParallelSpec, width: int, eps: float) -> None:
        super().__init__(spec, width, eps)
        self.branches = nn.ModuleList(build_block(branch, width, eps) for branch in spec.branches)

    def forward(self, x: Tensor, state: State, context: Context) -> Tensor:
        first, *others = (
            run_scaled(branch, self.spec.branches[index], x, branch_state(state, index), context)
            for index, branch in enumerate(self.branches)
        )
        return sum(others, start=first)
