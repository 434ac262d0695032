"""What a rank keeps under autocast. The other ranks are torch's fake ones, which send nothing."""

import pytest
import torch
import torch.distributed as dist
from tiny import stack, tokens
from torch.testing._internal.distributed.fake_pg import FakeStore

import blockloom as bl
from blockloom.specs.kinds import MLPSpec
from blockloom.training.ranks import Ranks


@pytest.fixture
def ranks():
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield Ranks(torch.device("cpu"), 8)
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
def test_no_whole_weight_is_kept_for_the_backward_pass(ranks):
    model, saved = bl.build(stack(MLPSpec(intermediate_size=2000), num_layers=3)), []
    shard_bytes = sum(parameter.nbytes for parameter in model.parameters()) / 8
    ranks.shard(model, model.residuals, autocasts=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, torch.autocast("cpu"):
        output = model(tokens(1, 2))
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
    assert sum(storages.values()) < shard_bytes
    assert output.last_hidden_state.dtype == torch.float32
    output.logits.sum().backward()
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
