"""Dense and routed feed-forward blocks, and norms, against their equations."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tiny import new_state, noise, random_block, random_model, run_block, stack, tokens

from blockloom.blocks import Norm, Record, ops
from blockloom.graphs.layout import locate
from blockloom.specs.kinds import MLPSpec, MoESpec, SwitchSpec
from blockloom.testing import assert_close, randomize
from blockloom.testing.strategies import WIDTH, block_specs

ACTIVATIONS = {
    "silu": lambda x: x * x.sigmoid(),
    "relu": lambda x: x.clamp(min=0),
    "relu2": lambda x: x.clamp(min=0) ** 2,
    "gelu": lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick_gelu": lambda x: x / (1 + torch.exp(-1.702 * x)),
    "tanh": torch.tanh,
}
_EXTRAS = ["scoring", "selection_bias", "expert_groups", "routed_scale", "shared_size", "shared_gate", "latent_size"]


def affine(linear, x, expert=...):
    return F.linear(x, linear.weight[expert], None if linear.bias is None else linear.bias[expert])


def mlp(block, x, expert=...):
    spec, hidden = block.spec, affine(block.up, x, expert)
    size, limit = spec.intermediate_size, spec.limit or torch.inf
    activated = ACTIVATIONS[spec.activation]((hidden[..., :size] * spec.activation_scale).clamp(max=limit))
    up = hidden[..., size:].clamp(-limit, limit) + spec.up_offset
    return affine(block.down, activated * up if spec.gated else activated, expert)


def routing(block, x):
    counts = torch.full((len(x),), x.shape[1])
    context = locate(0 * counts, counts, x.shape[1], x.shape[1])
    context.record = Record(routings=[])
    y = block(x, new_state(block.spec, len(x), 1), context)
    return y, context.record.routings[0]


@given(block_specs("mlp") | block_specs("ext"))
def test_a_dense_block_equals_its_equation(spec):
    block, x = random_block(spec), noise(2, 5, WIDTH)
    assert_close(run_block(block, x), mlp(block, x), 1e-10)


def mixed(block, token):
    """What a mixture of experts gives for one token."""
    spec, logits = block.spec, affine(block.router, token)
    scores = logits.softmax(-1) if spec.scoring == "softmax" else logits.sigmoid()
    merit = (scores + block.selection_bias if spec.selection_bias else scores).tolist()
    groups = torch.arange(spec.num_experts).view(spec.expert_groups, -1).tolist()
    groups.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-2:]))
    experts = sorted((e for group in groups[: spec.top_groups] for e in group), key=merit.__getitem__)[-spec.top_k :]
    weights = spec.routed_scale * scores / (scores[experts].sum() if spec.renormalize else 1)
    inner = affine(block.to_latent, token) if spec.latent_size else token
    y = sum(weights[e] * mlp(block, inner, e) for e in experts)
    y = affine(block.from_latent, y) if spec.latent_size else y
    if spec.shared_size:
        y = y + mlp(block.shared, token) * (affine(block.shared_gate, token).sigmoid() if spec.shared_gate else 1)
    return y


@given(block_specs("moe") | block_specs("moe", num_experts=12, expert_groups=4, top_groups=2))
def test_moe_equals_a_loop_over_tokens(spec):
    block, x = random_block(spec), noise(2, 5, WIDTH)
    expected = torch.stack([mixed(block, token) for token in x.flatten(0, 1)])
    assert_close(run_block(block, x), expected.view_as(x), 1e-10)


@given(st.integers(1, 512), st.integers(1, 22), st.sampled_from([3, 1000]), st.sampled_from([1, 2]))
def test_top_k_equals_a_stable_sort(size, k, levels, step):
    scores, k = (noise(3, 17, size * step) * levels).round()[..., ::step], min(k, size)
    scores[..., k::3] = -torch.inf
    expected = scores.argsort(dim=-1, descending=True, stable=True)[..., :k]
    assert torch.equal(ops.top_k(scores, k), expected)
    assert torch.equal(ops.top_k(scores.float(), k), expected)
    assert set(ops.top_k(scores.float() * torch.nan, k).unique().tolist()) <= set(range(size))


def test_compiled_gradients_reach_the_router_from_the_output_and_the_balance_loss():
    spec = MoESpec(intermediate_size=8, num_experts=4, top_k=3, scoring="sigmoid", balance_loss_weight=0.1)
    model, ids = random_model(stack(spec), torch.float32), tokens(2, 70)

    def gradients(run):
        return torch.autograd.grad(run(ids, labels=ids).loss, list(model.parameters()))

    for actual, expected in zip(gradients(torch.compile(model, fullgraph=True)), gradients(model), strict=True):
        assert_close(actual, expected)


def test_a_16_bit_model_keeps_its_selection_bias_exact():
    block = random_block(MoESpec(intermediate_size=17, num_experts=5, selection_bias=True), torch.float32)
    bias = block.selection_bias.clone()
    assert torch.equal(block.bfloat16().selection_bias, bias)
    assert block.double().selection_bias.dtype == torch.float64


@torch.no_grad()
def test_sigmoid_scores_that_underflow_still_sum_to_one():
    spec = MoESpec(intermediate_size=17, num_experts=5, scoring="sigmoid", renormalize=True, router_bias=True)
    block, x = random_block(spec), noise(2, 5, WIDTH)
    block.router.bias -= 40
    expected, record = routing(block, x)
    assert_close(record.probabilities, F.normalize(record.logits.sigmoid(), p=1, dim=-1, eps=0), 1e-10)
    block.router.bias -= 1000
    assert_close(run_block(block, x), expected, 1e-9)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"expert_groups": 4}, "must divide num_experts"),
        ({"expert_groups": 2, "top_groups": 3}, "is more than expert_groups"),
        ({"expert_groups": 3, "top_groups": 1, "top_k": 3}, "more than the 2 experts"),
        ({"shared_gate": True}, "set shared_size too"),
    ],
)
def test_routing_that_has_no_meaning_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        MoESpec(intermediate_size=17, num_experts=6, **fields).check(WIDTH)


@given(block_specs("switch"), st.booleans())
def test_switch_equals_a_loop_over_tokens(spec, generated):
    block, x, counts = random_block(spec), noise(3, 8, WIDTH), [8, 5, 7]
    actual = run_block(block, x, counts, generated)
    for row, count in enumerate(counts):
        load = Counter()
        for column, token in enumerate(x[row, :count]):
            weight, expert = affine(block.router, token).softmax(-1).max(-1)
            load[int(expert)] += 1
            if generated or load[int(expert)] <= (spec.expert_capacity or count):
                y = weight * mlp(block, token, expert)
            else:
                y = weight * token * (spec.overflow == "identity")
            expected = y + affine(block.bypass, token).tanh() if spec.soft_bypass else y
            assert_close(actual[row, column], expected, 1e-10)


@given(
    block_specs("moe", num_experts=1, top_k=1, **{name: MoESpec.model_fields[name].default for name in _EXTRAS})
    | block_specs("switch", num_experts=1, expert_capacity=None, soft_bypass=False)
)
def test_one_expert_equals_the_dense_block(spec):
    routed, x = random_block(spec), noise(2, 5, WIDTH)
    dense = random_block(MLPSpec(**spec.model_dump(include=set(MLPSpec.model_fields) - {"kind"})))
    dense.load_state_dict({name: tensor[0] for name, tensor in routed.state_dict().items() if "router" not in name})
    assert_close(run_block(routed, x), run_block(dense, x), 1e-10)


@torch.no_grad()
def test_a_forced_expert_serves_the_first_two_tokens_of_each_row():
    limits = {"expert_capacity": 2, "overflow": "zero", "soft_bypass": False}
    block = random_block(SwitchSpec(intermediate_size=17, num_experts=3, router_bias=True, **limits))
    block.router.bias[1] = 100
    assert run_block(block, noise(3, 5, WIDTH)).any(-1).tolist() == [[True, True, False, False, False]] * 3


@torch.no_grad()
def test_equal_scores_choose_distinct_experts_lowest_first():
    block = random_block(MoESpec(intermediate_size=17, num_experts=5, top_k=3))
    block.router.weight.zero_()
    assert routing(block, noise(1, 2, WIDTH))[1].choices.tolist() == [[[0, 1, 2]] * 2]


def test_jitter_reaches_the_router_but_not_the_experts():
    block = random_block(MoESpec(intermediate_size=17, num_experts=1, top_k=1, router_jitter=0.5))
    x = noise(2, 5, WIDTH)
    (calm, calm_routing), (jittered, jittered_routing) = routing(block, x), routing(block.train(), x)
    assert not torch.allclose(jittered_routing.logits, calm_routing.logits)
    assert torch.equal(jittered, calm)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_router_dtype_rounds_the_logits(name):
    block = random_block(MoESpec(intermediate_size=17, num_experts=5, router_dtype=name), torch.float32)
    x = noise(2, 5, WIDTH, dtype=torch.float32)
    logits = routing(block, x)[1].logits
    assert logits.dtype == torch.float32
    assert torch.equal(logits, logits.to(getattr(torch, name)).float())
    assert_close(logits, affine(block.router, x), 2 * torch.finfo(getattr(torch, name)).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_block_routes_in_float32(dtype):
    block = random_block(MoESpec(intermediate_size=17, num_experts=5), dtype)
    x = noise(2, 5, WIDTH).to(dtype)
    y, routed = routing(block, x)
    assert (y.dtype, routed.logits.dtype) == (dtype, torch.float32)
    assert_close(routed.logits, x.double() @ block.router.weight.double().T, 1e-5)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_norms_equal_torchs_and_do_not_overflow(centered, dtype):
    norm = randomize(Norm(WIDTH, 0.1, centered).to(dtype))
    x = (noise(2, 5, WIDTH) * torch.tensor([1.0, 1e4]).view(2, 1, 1)).to(dtype)  # the squares overflow float16
    if centered:
        expected = F.layer_norm(x.double(), [WIDTH], norm.weight.double(), norm.bias.double(), 0.1)
    else:
        expected = F.rms_norm(x.double(), [WIDTH], norm.weight.double(), 0.1)
    assert norm(x).dtype == dtype
    assert_close(norm(x), expected, 4 * torch.finfo(dtype).eps)


@pytest.mark.slow
def test_a_compiled_16_bit_router_still_rounds():
    block = random_block(MoESpec(intermediate_size=5, num_experts=4, router_dtype="bfloat16"), torch.float32)
    x = noise(3, WIDTH, dtype=torch.float32)
    with torch.no_grad():
        assert torch.equal(torch.compile(lambda x: block._rounded(2 * x) + 1)(x), (2 * x).bfloat16().float() + 1)
