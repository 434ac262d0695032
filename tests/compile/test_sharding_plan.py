"""The torch-free plan against models laid out on the meta device, and the layouts that are refused."""

import pytest
import torch
from ranks import EVERY_KIND
from tiny import mixture

import blockloom as bl
from blockloom.cli import main
from blockloom.cli.inspect_devices import device_report, print_device_report
from blockloom.compile.sharding.splitting import split_skeleton
from blockloom.specs.sharding import Map, Run, Shard, Split, register_split, splits
from blockloom.specs.sharding.plan import cache_bytes, weight_bytes

UNTRAINED = "logit_bias", "selection_bias"  # which no estimate counts


def held(model):
    return {
        unit: sum(t.nbytes for top in tops for name, t in top.state_dict().items() if not name.endswith(UNTRAINED))
        for unit, tops in model.units().items()
    }


def laid_out(spec, shard, quantize=None):
    model = bl.build(spec, dtype="bfloat16", device="meta", quantize=quantize)
    split_skeleton(model, shard)
    return model


@pytest.mark.parametrize(
    ("spec", "shard", "quantize"),
    [
        ("jamba-large", Shard(8, 1, 3), None),
        ("jamba-large", Shard(16, 1, 15), "int8"),  # more ranks than key heads
        ("jamba-large", Shard(8, 2, 9), "int8"),
        ("gptsan-240m", Shard(4, 2, 7), "int8"),
        ("jamba-large", Shard(8, 2, 9), "int4"),
        ("gptsan-240m", Shard(4, 2, 7), "int4-all"),
        (EVERY_KIND, Shard(2, 2, 3), "int8-all"),
        (EVERY_KIND.replace({"head": {"num_labels": 3}}), Shard(4, 1, 1), {"dense": None, "mamba": "int8"}),
    ],
)
def test_the_plan_equals_the_layout(spec, shard, quantize):
    model = laid_out(spec := bl.load_spec(spec), shard, quantize)
    assert weight_bytes(spec, shard, "bfloat16", quantize) == held(model)
    assert cache_bytes(spec, shard, spec.placements, 1000, 3, "bfloat16") == model.new_cache(3, 1000).nbytes


@pytest.mark.parametrize("devices", [8, 16])
def test_the_longest_context_is_the_last_that_fits(devices):
    report = device_report(bl.load_spec("jamba-large"), devices, "80GiB", batch_size=2, quantize="int8")
    split, *_, spread = report["layouts"]
    model = bl.build("jamba-large", dtype="bfloat16", device="meta", quantize="int8", tensor_parallel=devices)
    weights, longest = sum(held(model).values()), split["longest_context"]
    assert (split["options"], split["devices"][-1]["weight_bytes"]) == (f"--tensor-parallel {devices}", weights)
    assert model.new_cache(2, longest).nbytes <= 80 * 2**30 - weights < model.new_cache(2, longest + 1).nbytes
    whole = sum(each["weight_bytes"] for each in spread["devices"])
    assert 1 <= weights * devices / whole < 1.01
    assert [unit for each in spread["devices"] for unit in each["units"]] == list(model.units())


def test_the_report_says_what_does_not_fit_or_divide(capsys):
    print_device_report(device_report(bl.load_spec("jamba-large"), 8, "80GiB"))
    print_device_report(device_report(bl.load_spec("jamba-3b"), 8, "1GiB"))
    out = capsys.readouterr().out
    assert " ".join(out.splitlines()[2].split()) == "--tensor-parallel 8 each 92.81 GiB 27.35 MiB does not fit"
    assert "Not --tensor-parallel 8: blocks.attn has num_heads = 20" in out
    assert device_report(bl.load_spec("gpt2"), 2, "1GB")["layouts"][0]["longest_context"] == 1024
    assert device_report(bl.load_spec("mamba-130m"), 2, "1GB")["layouts"][0]["longest_context"] is None
    for size in ("lots", "-1GiB", "80 gigs", "1,5GB", ""):
        with pytest.raises(bl.InputError, match="must be a size"):
            device_report(EVERY_KIND, 2, size)


@pytest.mark.parametrize(
    ("spec", "layout", "message"),
    [
        ("jamba-3b", {"tensor_parallel": 8}, "blocks.attn has num_heads = 20.*would work: tensor_parallel of 2, 4; a "),
        ("jamba-mini", {"expert_parallel": 3}, "blocks.experts has num_experts = 16.*expert_parallel of 2, 4, 8, 16;"),
        ("jamba-3b", {"expert_parallel": 2}, "it has no experts"),
        (mixture(), {"tensor_parallel": 2}, "blocks.switch has intermediate_size = 17.*would work: a device_map"),
        ("jamba-7m", {"tensor_parallel": 2}, "torchrun --nproc-per-node 2"),
        ("jamba-7m", {"tensor_parallel": 0}, "at least 1"),
        ("jamba-7m", {"tensor_parallel": 2**40}, "at most 1,024 ranks"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(spec, layout, message):
    with pytest.raises(bl.InputError, match=message):
        bl.build(spec, **layout)


def test_a_kind_splits_once_it_has_an_entry(monkeypatch):
    spec = bl.load_spec("jamba-7m")
    monkeypatch.delitem(splits.SPLITS, "mlp")
    with pytest.raises(bl.InputError, match=r"blocks\.dense is of kind mlp, for which no split is registered"):
        laid_out(spec, Shard(2))

    @register_split("mlp")
    def split(block, width, ranks):
        inner = Run("intermediate_size", block.intermediate_size)
        return Split(maps={"up": Map(width, [inner, inner]), "down": Map([inner], width)})

    assert laid_out(spec, Shard(2)).layers[0]["ffn"].block.up.weight.shape == torch.Size([384, 128])
    with pytest.raises(bl.SpecError, match="must give up bias=True"):
        laid_out(spec.replace({"blocks.dense.bias": True}), Shard(2))
    with pytest.raises(bl.SpecError, match=r"up\.weight the shape \(768, 128\), not \(384, 128\)"):
        laid_out(spec.replace({"blocks.dense.gated": False}), Shard(2))


def test_processes_that_would_each_run_the_whole_model_are_told_so(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit):
        main(["generate", "jamba-7m"])
    assert "add --tensor-parallel 2" in capsys.readouterr().err
