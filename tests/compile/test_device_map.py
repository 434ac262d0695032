"""Device maps, with a double for the second device: it computes on the CPU, and refuses to mix with it."""

import json

import pytest
import torch
from ranks import EVERY_KIND
from tiny import mixed_batch, random_model, tokens
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import blockloom as bl
from blockloom.cli import main
from blockloom.compile.sharding import device_map as device_maps
from blockloom.graphs.devices import tensor_bytes
from blockloom.testing.tensors import assert_close

CPU, FAR = torch.device("cpu"), torch.device("meta")  # the only other device that every build of torch can name
MAP = {"": "cpu", "layers.1-3": "cpu:1", "layers.9-10": "cpu:1", "head": "cpu:1"}


class Far(torch.Tensor):
    is_meta = False  # it borrows the meta device's name, but holds values

    @staticmethod
    def __new__(cls, values):
        far = torch.Tensor._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device=FAR)
        far.values_ = values
        return far

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), named=None):
        named = dict(named or {})
        tensors = [t for t in tree_leaves((arguments, named)) if isinstance(t, torch.Tensor)]
        devices = {t.device for t in tensors if t.ndim or isinstance(t, Far)}
        if len(devices) > 1 and op is not torch.ops.aten.copy_.default:
            raise RuntimeError(f"{op} got tensors on two devices")
        target = named.get("device") or (FAR if FAR in devices else CPU)
        if named.get("device"):
            named["device"] = CPU
        inner, named = tree_map_only(Far, lambda far: far.values_, (arguments, named))
        result = op(*inner, **named)
        if op._schema.is_mutable:
            return arguments[0]
        return tree_map_only(torch.Tensor, Far, result) if target == FAR else result

    def tolist(self):
        return self.values_.tolist()


class TwoDevices(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        if Far in types or (named or {}).get("device") == FAR:
            return Far.__torch_dispatch__(op, types, arguments, named)
        return op(*arguments, **named or {})


@pytest.fixture
def far(monkeypatch):
    """Within the test, `cpu:1` names the double."""
    monkeypatch.setattr(device_maps, "_device", lambda name: FAR if name == "cpu:1" else CPU)
    with TwoDevices():
        yield


@pytest.fixture
def cards(monkeypatch):
    """Eight cards to choose among, for maps that are never allocated."""
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    monkeypatch.setattr(device_maps, "resolve_device", lambda d: torch.device(f"cuda:{d}" if isinstance(d, int) else d))
    monkeypatch.setattr(device_maps, "free_memory", lambda device: 80 * 2**30)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    bl.save(random_model(EVERY_KIND), folder := tmp_path_factory.mktemp("spread"))
    return folder


@pytest.fixture(scope="module")
def large():
    return bl.build("jamba-large", dtype="bfloat16", device="meta", quantize="int8")


def test_the_double_refuses_to_mix_devices(far):
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2) + torch.ones(2, device=FAR)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_spread_model_equals_a_whole_one(checkpoint, far, quantize, tmp_path):
    spread, whole = bl.load(checkpoint, quantize=quantize, device_map=MAP), bl.load(checkpoint, quantize=quantize)
    assert [device == FAR for device in spread.device_map.values()] == [0, 0, 1, 1, 1, 0, 0, 0, 0, 0, 1, 1, 1]
    cache = spread.new_cache(3, 16).select([2, 0, 0])
    for placed, state in zip(EVERY_KIND.placements, cache.states, strict=True):
        assert {tensor.device for tensor in state.values()} <= {spread.device_map[f"layers.{placed.layer}"]}

    batch = mixed_batch()
    wanted = dict.fromkeys(("output_hidden_states", "output_attentions", "output_router_logits"), True)
    actual = spread(**batch.inputs(), labels=batch.input_ids, cache=cache, **wanted)
    expected = whole(**batch.inputs(), labels=batch.input_ids, cache=whole.new_cache(3, 16), **wanted)
    for ours, theirs in zip(tree_leaves(vars(actual)), tree_leaves(vars(expected)), strict=True):
        assert ours.device == CPU
        assert_close(ours, theirs, 1e-9)
    ours, theirs = (bl.Engine(m, 3, 16, "eager").generate(tokens(3, 5), 4, spout=batch.spout) for m in (spread, whole))
    assert torch.equal(ours, theirs)

    bl.save(spread, tmp_path)
    torch.testing.assert_close(bl.load(tmp_path).state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(bl.InputError, match="for one device"):
        bl.export(spread, tmp_path / "model.pt2")


def test_a_seed_gives_the_same_weights_on_any_devices(far):
    spread = {name: tensor.cpu() for name, tensor in bl.build(EVERY_KIND, device_map=MAP).state_dict().items()}
    torch.testing.assert_close(spread, bl.build(EVERY_KIND).state_dict(), rtol=0, atol=0)


def test_gradients_cross_devices_and_a_tied_head_stays_with_the_embedding(far):
    spec, batch = EVERY_KIND.replace({"head.tied": True}), mixed_batch()
    partly = MAP | {"layers.9": "cpu"}  # training that layer asks autocast about its device, and it doesn't know meta
    spread, whole = (bl.build(spec, dtype="float64", device_map=device_map) for device_map in (partly, None))
    assert spread.head.norm.weight.device == CPU
    for model in (spread, whole):
        model(**batch.inputs(), labels=batch.input_ids).loss.backward()
    for ours, theirs in zip(spread.parameters(), whole.parameters(), strict=True):
        assert_close(ours.grad.cpu(), theirs.grad, 1e-9)


def test_the_map_in_jambas_manual_is_accepted(cards, large):
    manual = {f"model.layers.{index}": index // 9 for index in range(72)}
    manual |= {"model.embed_tokens": 0, "model.final_layernorm": 7, "lm_head": 7}
    placed = device_maps.place_units(large, manual, None)
    assert [device.index for device in placed.values()] == [0, *(index // 9 for index in range(72)), 7]
    assert device_maps.place_units(large, "auto", None) == placed


def test_auto_keeps_within_max_memory_and_takes_the_cpu_last(cards, large):
    def held(max_memory):
        sizes, placed = {}, device_maps.place_units(large, "auto", max_memory)
        for unit, modules in large.units().items():
            sizes[str(placed[unit])] = sizes.get(str(placed[unit]), 0) + sum(map(tensor_bytes, modules)) / 2**30
        return sizes

    roomy = held({"cpu": "1TiB", 0: "600GiB", "cuda:1": "200 GiB"})
    assert list(roomy) == ["cuda:0", "cuda:1"]
    assert roomy["cuda:0"] / roomy["cuda:1"] == pytest.approx(3, rel=0.1)
    tight = held({"cpu": "1TiB", "0": 70 * 2**30})
    assert list(tight) == ["cuda:0", "cpu"]
    assert 60 < tight["cuda:0"] <= 70
    with pytest.raises(bl.BackendError, match=r"needs 396\.0 GiB.*can take 140\.0"):
        held({0: "70GiB", 1: "70GiB"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"embedding": "cpu"}}, "no device for layers.0, layers.1, layers.2 and 9 more"),
        ({"device_map": {"": "cpu", "layers.11": "cpu"}}, "'layers.11' names no part"),
        ({"device_map": {"": "cpu", "model.norm": "cpu", "lm_head": "cpu:1"}}, "put head on different devices"),
        ({"device_map": {"": "disk"}}, "'disk' is not a device"),
        ({"device_map": "meta"}, "holds no weights"),
        ({"device_map": "auto", "device": "cpu"}, "does not combine with device"),
        ({"device_map": "auto", "tensor_parallel": 2}, "does not combine with tensor_parallel"),
        ({"device_map": "auto", "max_memory": {"cpu": "lots"}}, "must be a size"),
        ({"device_map": "auto", "max_memory": "80GiB"}, "maps devices to sizes"),
        ({"max_memory": {"cpu": "1GiB"}}, "goes with"),
    ],
)
def test_a_bad_map_is_refused(options, message):
    with pytest.raises(bl.InputError, match=message):
        bl.build(EVERY_KIND, **options)


def test_the_command_line_takes_maps(checkpoint, far, capsys):
    def generate(*options, status=0):
        with pytest.raises(SystemExit) as exit:
            main(["generate", str(checkpoint), "--ids", "1,2", "-n", "3", "--backend", "eager", "--json", *options])
        assert exit.value.code == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)["tokens"]

    expected = generate()
    assert generate("--device-map", "embedding=cpu, layers=cpu:1, layers.2=cpu, head=cpu") == expected
    assert generate("--device-map", "auto", "--max-memory", "cpu=1GiB") == expected
    assert "can take 0.0" in generate("--device-map", "auto", "--max-memory", "cpu=1kB", status=2)
    assert "KEY=VALUE" in generate("--device-map", "head=cpu,layers", status=2)
