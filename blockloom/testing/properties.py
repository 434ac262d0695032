"""What must hold of every block kind, inside models that mix it with the others."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from blockloom.blocks import Linear
from blockloom.blocks.ops import reference_ops
from blockloom.blocks.torch_internals import forget_graphs_of
from blockloom.common.errors import InputError
from blockloom.engine import Engine
from blockloom.graphs.building import build, reset_parameters
from blockloom.graphs.model import Model, Output
from blockloom.specs import ModelSpec, estimate, load_spec
from blockloom.specs.block import spec_class

from .strategies import ModelInputs, batches, model_specs, splits
from .tensors import assert_close, randomize

Draw = Callable[[st.SearchStrategy[Any]], Any]

_EXACT = 1e-9  # in float64, where rounding cannot hide a fault or change a route
_SINGLE = 1e-3  # of a gradient in float32


@dataclass(frozen=True)
class Property:
    check: Callable[[ModelSpec, ModelInputs, Draw], None]
    examples: int = 15
    compiles: bool = False


def _model(spec: ModelSpec, dtype: torch.dtype = torch.float64) -> Model:
    return randomize(build(spec, dtype=dtype))


def _spec_round_trips(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    assert load_spec(json.loads(json.dumps(spec.to_dict()))) == spec


def _estimate_equals_the_model(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    model, cost = build(spec), estimate(spec, context=11, batch_size=3, dtype="float32")
    assert cost.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert cost.kv_cache_bytes + cost.state_bytes == model.new_cache(3, 11).nbytes


def _every_tensor_is_initialised(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    """A tensor that `reset_parameters` misses would hold uninitialised memory."""
    model = build(spec)
    own = [m for m in model.modules() if not isinstance(m, Linear)]
    tensors = [tensor.detach() for m in own for tensor in (*m.parameters(recurse=False), *m.buffers(recurse=False))]
    floats = [tensor.fill_(torch.nan) for tensor in tensors if tensor.is_floating_point()]
    reset_parameters(model)
    assert not any(tensor.isnan().any() for tensor in floats)


def _any_split_equals_one_pass(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    model, (rows, length) = _model(spec), batch.input_ids.shape
    cache = model.new_cache(rows, batch.entries)  # an exact fit, so that pads lie past its end
    parts = [model(**batch.inputs(chunk), cache=cache).logits for chunk in draw(splits(length, batch.prefix_end))]
    assert_close(torch.cat(parts, dim=1), model(**batch.inputs()).logits, _EXACT)
    assert torch.equal(cache.lengths, batch.attention_mask.sum(1) + (batch.spout is not None))


def _a_padded_row_equals_that_row_alone(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    model, rows = _model(spec), len(batch.input_ids)
    cache, more = model.new_cache(rows, batch.entries + 2), torch.arange(2 * rows).view(rows, 2)
    prefill = model(**batch.inputs(), cache=cache).logits
    steps = torch.cat([model(token, cache=cache).logits for token in more.split(1, dim=1)], dim=1)
    for row, real in enumerate(batch.attention_mask):
        alone = model.new_cache(1, batch.entries + 2)
        assert_close(prefill[row, real], model(**batch.alone(row), cache=alone).logits[0], _EXACT)
        assert_close(steps[row], model(more[[row]], cache=alone).logits[0], _EXACT)


@torch.no_grad()
def _fast_ops_equal_the_reference(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    with reference_ops():
        expected = _model(spec)(**batch.inputs()).logits
    assert_close(_model(spec, torch.float32)(**batch.inputs()).logits, expected)


def _assert_reference_gradients(run: Callable[..., Output], model: Model, batch: ModelInputs, tolerance: float) -> None:
    """Every parameter's gradient through `run`, against that of the plain ops in float64."""

    def gradients(run: Callable[..., Output], model: Model) -> tuple[torch.Tensor, ...]:
        out = run(**batch.inputs(), labels=batch.input_ids)
        assert out.loss is not None
        return torch.autograd.grad(out.loss + out.logits.sin().mean(), list(model.parameters()), materialize_grads=True)

    with reference_ops():
        exact = _model(model.spec)
        expected = gradients(exact, exact)
    # Some gradients, such as a key bias's, are zero apart from rounding. So the tolerance is relative to at least
    # a hundredth of the largest gradient.
    floor = torch.stack([gradient.abs().max() for gradient in expected]).max().view(1) / 100
    for actual, wanted in zip(gradients(run, model), expected, strict=True):
        assert_close(torch.cat([actual.flatten(), floor]), torch.cat([wanted.flatten(), floor]), tolerance)


def _gradients_equal_the_reference(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    for dtype, tolerance in ((torch.float64, _EXACT), (torch.float32, _SINGLE)):  # the kernels run in float32
        model = _model(spec, dtype)
        _assert_reference_gradients(model, model, batch, tolerance)


def _compiled_gradients_equal_the_reference(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    model = _model(spec, torch.float32)
    forget_graphs_of(Model.forward)  # Dynamo would soon stop compiling new variants of it
    _assert_reference_gradients(torch.compile(model, fullgraph=True, dynamic=False), model, batch, _SINGLE)


def _engine_equals_the_model(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    model = _model(spec)
    engine = Engine(model, 3, batch.entries, "eager", prefill_chunk=draw(st.integers(1, 12)))
    logits = engine.logits(**batch.inputs(), decode_last=draw(st.integers(0, 9)))
    assert_close(logits[batch.attention_mask], model(**batch.inputs()).logits[batch.attention_mask], _EXACT)


def _speculation_changes_nothing(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    """The reply repeats one token, which invites drafts. Then another token rejects them."""
    model, inputs, reply = _model(spec), batch.alone(0), [1] * 7 + [2] + [1] * 6
    start = inputs["input_ids"].shape[1]

    def dictate(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return scores.index_fill(1, torch.tensor(reply[ids.shape[1] - start]), 1e9)

    logprobs = []
    for speculate in (None, "lookup"):
        engine = Engine(model, 1, batch.entries + len(reply), "eager", prefix_cache_bytes=0, speculate=speculate)
        (result,) = engine.complete(**inputs, max_new_tokens=len(reply), logits_processor=dictate, ignore_eos=True)
        logprobs.append(torch.tensor(result.logprobs, dtype=torch.float64))
    assert_close(logprobs[1], logprobs[0], _EXACT)


def _compiled_equals_eager(spec: ModelSpec, batch: ModelInputs, draw: Draw) -> None:
    model = _model(spec, torch.float32)
    engine = Engine(model, 3, 12, "inductor")
    expected = model(**batch.inputs()).logits[batch.attention_mask]
    for _ in range(3):  # compiled, captured, replayed
        assert_close(engine.logits(**batch.inputs(), decode_last=4)[batch.attention_mask], expected)


PROPERTIES = {
    property.check.__name__.removeprefix("_"): property
    for property in (
        Property(_spec_round_trips),
        Property(_estimate_equals_the_model),
        Property(_every_tensor_is_initialised, examples=5),
        Property(_any_split_equals_one_pass, examples=20),
        Property(_a_padded_row_equals_that_row_alone),
        Property(_fast_ops_equal_the_reference),
        Property(_gradients_equal_the_reference, examples=5),
        Property(_engine_equals_the_model, examples=10),
        Property(_speculation_changes_nothing, examples=2),
        Property(_compiled_equals_eager, examples=2, compiles=True),
        Property(_compiled_gradients_equal_the_reference, examples=1, compiles=True),
    )
}


def check_block(
    kind: str, properties: Iterable[str] = PROPERTIES, examples: int | None = None, **fields: object
) -> None:
    """Assert the named `properties` of a kind, on seeded examples with every tensor randomised.

    The block's settings are drawn from its spec class, except the given `fields`.
    """
    try:
        spec_class(kind)
        chosen = [PROPERTIES[name] for name in properties]
    except ValueError as error:
        raise InputError(str(error)) from None
    except KeyError as error:
        raise InputError(f"no property is named {error}; there are: {', '.join(PROPERTIES)}") from None
    for property in chosen:
        _run(property, model_specs(kind, 1 if property.compiles else 3, fields), examples or property.examples)


def _run(property: Property, specs: st.SearchStrategy[ModelSpec], examples: int) -> None:
    phases = [Phase.generate] if property.compiles else [Phase.generate, Phase.shrink]  # shrinking would compile each
    quiet: dict[str, Any] = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}

    @settings(derandomize=True, max_examples=examples, phases=phases, **quiet)
    @given(spec=specs, data=st.data())
    def holds(spec: ModelSpec, data: st.DataObject) -> None:
        property.check(spec, data.draw(batches(spec)), data.draw)

    holds()
