"""Checks that run on every rank of a real process group: `python ranks.py FOLDER CHECK...`.

Each compares this rank's part of a model with the whole model, which it makes too. Failures go to files in FOLDER.
"""

import contextlib
import copy
import io
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
from drafts import assert_drafts_change_nothing
from tiny import mixed_batch, mixture, runner_of, tokens, wired

import blockloom as bl
from blockloom.bench.limits import Limits
from blockloom.blocks import linear
from blockloom.cli import main
from blockloom.compile.sharding import collectives, launch
from blockloom.engine.runner import ModelRunner
from blockloom.graphs.checkpoints import mappings, stored
from blockloom.graphs.devices import tensor_bytes
from blockloom.testing.tensors import assert_close

_FFN = {"intermediate_size": 20, "bias": True}
_MOE = _FFN | {"kind": "moe", "num_experts": 6, "top_k": 3}
_MAMBA2 = {"kind": "mamba2", "num_heads": 8, "head_dim": 3, "state_size": 5, "bias": True}
_BY_HEAD = {"qk_norm": True, "qk_norm_across_heads": True, "sink_logits": True}  # parameters that each head has
_MIXERS = {
    "ssm": {"kind": "mamba", "state_size": 5, "dt_rank": 3, "inner_norms": True, "bias": True},
    "attn": {"kind": "attention", "num_heads": 12, "num_kv_heads": 4, "head_dim": 10, "rope": True, "bias": True},
    "gated": {"kind": "attention", "num_heads": 8, "num_kv_heads": 2, "output_gate": True, "qk_norm": True},
    "one_key": {"kind": "attention", "num_heads": 4, "num_kv_heads": 1, "window": 3} | _BY_HEAD,
    "by_head": {"kind": "attention", "num_heads": 24, "num_kv_heads": 12, "head_dim": 2, "output_gate": True}
    | {"window": 3, "sink_tokens": 1, "global_kv_heads": 4, "bias": True}
    | _BY_HEAD,
    "latents": {"kind": "mla", "num_heads": 4, "kv_rank": 15, "q_rank": 11, "head_dim": 5, "rope_dim": 2, "bias": True},
    "channels": {"kind": "kda", "num_heads": 4, "head_dim": 7, "gate_rank": 3},
    "grouped": _MAMBA2 | {"num_groups": 2},
    "one_norm": _MAMBA2 | {"num_groups": 4, "grouped_norm": False},
    "delta": {"kind": "gated_delta", "num_heads": 8, "num_key_heads": 4, "head_dim": 7, "value_dim": 9},
    "conv": {"kind": "short_conv", "bias": True},
}
_FFNS = {
    "switch": _FFN | {"kind": "switch", "num_experts": 4, "expert_capacity": 2},
    "moe": _MOE,
    "shared": _MOE | {"shared_size": 28, "shared_gate": True, "bias": False, "selection_bias": True},
    "latent": _MOE | {"latent_size": 15, "shared_size": 28, "shared_bias": True},
    "dense": _FFN | {"kind": "mlp"},
    "ext": _FFN | {"kind": "ext"},
}
EVERY_KIND = mixture(
    {
        "num_layers": len(_MIXERS),
        "blocks": _MIXERS | _FFNS,
        "schedule": {"mixer": [{"pattern": list(_MIXERS)}], "ffn": [{"pattern": list(_FFNS)}]},
        "head": {"projection": "silu", "logit_bias": True},
    }
)
GROUPED = mixture(  # each of four ranks gets whole groups of int4
    {
        "hidden_size": 64,
        "num_layers": 4,
        "blocks": {
            "ssm": {"kind": "mamba", "state_size": 5, "dt_rank": 32},
            "latents": {"kind": "mla", "num_heads": 4, "kv_rank": 32, "q_rank": 32, "head_dim": 32, "rope_dim": 4},
            "channels": {"kind": "kda", "num_heads": 4, "head_dim": 32},
            "attn": {"kind": "attention", "num_heads": 4, "head_dim": 32, "bias": True},
            "moe": {"kind": "moe", "intermediate_size": 128, "num_experts": 4},
        },
        "schedule": {
            "mixer": [{"pattern": ["ssm", "attn", "latents", "channels"]}],
            "ffn": [{"use": "moe", "stop": 2}],
        },
    }
)
FOREIGN = {  # a fused tensor in parts, experts one by one, transposed and interleaved tensors, scattered rows
    "jamba": {"num_experts": 4, "mamba_proj_bias": True},
    "gpt2": {},
    "bamba": {},
    "gpt_oss": {"num_local_experts": 4},
    "qwen3_5_text": {"linear_num_key_heads": 2, "num_hidden_layers": 1},
    "kimi_linear-options": {"num_experts": 4},
}
TINY = "jamba-7m", "--set", "num_layers=2", "--backend", "eager"
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def layouts():
    ranks = launch.world_size()
    pairs = [(2, 1), (1, 2)] if ranks == 2 else [(4, 1), (2, 2)]
    return [{"tensor_parallel": tensor, "expert_parallel": expert} for tensor, expert in pairs]


def assert_same_outputs(part, whole, tolerance=1e-9):
    batch = mixed_batch()
    options = {"token_type_ids": batch.token_type_ids, "spout": batch.spout} if whole.spec.spout else {}
    with torch.no_grad():
        actual, expected = (
            model(batch.input_ids, batch.attention_mask, batch.input_ids, **options) for model in (part, whole)
        )
    assert_close(actual.logits, expected.logits, tolerance)
    assert_close(actual.loss, expected.loss, tolerance)


def engines(*models, **options):
    return [bl.Engine(model, 3, 32, "eager", **options) for model in models]


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    assert exit.value.code == 0
    return out.getvalue()


@check
def logits_and_tokens_equal_one_process(folder):
    whole = bl.load(folder / "native")
    for layout in layouts():
        part = bl.load(folder / "native", **layout)
        assert_same_outputs(copy.deepcopy(part), whole)
        for settings in ({"temperature": 0}, {"temperature": 1.5, "seed": 3}):
            actual, expected = (engine.generate(tokens(3, 5), 6, **settings) for engine in engines(part, whole))
            assert torch.equal(actual, expected)
        assert_close(*(engine.score(tokens(4, 9)).log_likelihoods for engine in engines(part, whole)), 1e-9)


@check
def speculation_equals_one_process(folder):
    (plain,) = engines(bl.load(folder / "native"))
    (speculating,) = engines(bl.load(folder / "native", tensor_parallel=2), speculate="lookup")
    assert_drafts_change_nothing(plain, speculating, tokens(2, 5).tolist(), 12)


@check
def fresh_weights_equal_one_process(folder):
    spec = EVERY_KIND.replace({"init_std": 0.3, "head": {"tied": True}})
    with mock.patch.object(linear, "_PIECE", 24 * 17):  # so that pieces end within a rank's rows
        for layout, quantize in zip(layouts(), ("int8-all", None), strict=True):
            options = {"seed": 5, "dtype": "float64", "quantize": quantize}
            assert_same_outputs(bl.build(spec, **options, **layout), bl.build(spec, **options))


@check
def wired_layers_equal_one_process(folder):
    whole, part = (bl.load(folder / "wired", tensor_parallel=ranks) for ranks in (1, 2))
    assert_same_outputs(part, whole)
    assert torch.equal(*(engine.generate(tokens(3, 5), 6, temperature=0) for engine in engines(part, whole)))
    assert part.layers[0].ffn.block is part.layers[2].ffn.block
    options = {"seed": 5, "dtype": "float64", "quantize": "int8-all"}
    spec = wired({"init_std": 0.3})
    assert_same_outputs(bl.build(spec, **options, tensor_parallel=2), bl.build(spec, **options))


@check
def unseeded_ranks_agree(folder):
    torch.manual_seed(launch.rank())
    model = bl.build(EVERY_KIND, seed=None, tensor_parallel=2)
    for tensor in (model.positions.weight, engines(model)[0].generate(tokens(3, 5), 9, temperature=2.0)):
        assert torch.equal(*collectives.all_gather(tensor, 2))


@check
def int8_equals_one_process(folder):
    whole = bl.load(folder / "native", quantize="int8-all")
    for layout in layouts():
        assert_same_outputs(bl.load(folder / "native", quantize="int8-all", **layout), whole)
        assert_same_outputs(bl.load(folder / "int8", **layout), whole)
        assert_same_outputs(engines(bl.load(folder / "native", **layout), quantize="int8-all")[0].model, whole)


@check
def int4_equals_one_process(folder):
    for layout in layouts():
        options = {"spec": GROUPED, "seed": 5, "dtype": "float64", "quantize": "int4-all"}
        whole = bl.build(**options)
        assert_same_outputs(bl.build(**options, **layout), whole)
        assert_same_outputs(bl.load(folder / "int4", **layout), whole)
        assert_same_outputs(bl.load(folder / "grouped", quantize="int4-all", **layout), whole)


@check
def transformers_checkpoints_equal_one_process(folder):
    with mock.patch.object(mappings, "PIECE", 500):
        for name in FOREIGN:
            for layout, quantize in zip(layouts(), (None, "int8") if name == "jamba" else (None,), strict=False):
                options = {"source": folder / name, "dtype": "float64", "quantize": quantize}
                assert_same_outputs(bl.load(**options, **layout), bl.load(**options))


@check
def a_rank_reads_and_holds_half(folder):
    with mock.patch.object(stored, "_read_into", wraps=stored._read_into) as read:
        part = bl.load(folder / "jamba-7m", tensor_parallel=2)
    whole = bl.load(folder / "jamba-7m")
    assert sum(call.args[2].nbytes for call in read.call_args_list) == sum(w.nbytes for w in part.parameters())
    assert 0.5 <= tensor_bytes(part) / tensor_bytes(whole) < 0.51
    assert 2 * part.new_cache(2, 64).nbytes == whole.new_cache(2, 64).nbytes


@check
def compiled_and_replayed_steps_equal_one_process(folder):
    part, ids = bl.load(folder / "small", tensor_parallel=2), tokens(1, 8)
    engine = bl.Engine(part, 1, 8, "inductor")
    assert_close(engine.logits(ids, decode_last=8), bl.load(folder / "small")(ids).logits)
    runner = runner_of(engine)
    assert runner.capture is None or runner.steps["decode", 1, True].captured is not None


@check
def a_part_is_never_taken_for_the_whole(folder):
    part = bl.load(folder / "jamba", tensor_parallel=2)
    for format in ("blockloom", "transformers"):
        with pytest.raises(bl.InputError, match="only its part"):
            bl.save(part, folder / "never", format)
    with pytest.raises(bl.InputError, match="load the model whole"):
        bl.export(part, folder / "never.pt2")
    assert not list(folder.glob("never*"))
    with pytest.raises(bl.InputError, match="all the heads"):
        part(tokens(1, 3), output_attentions=True)
    with pytest.raises(bl.InputError, match="new_cache"):
        part(tokens(1, 3), cache=bl.load(folder / "jamba").new_cache(1, 8))
    with pytest.raises(bl.InputError, match="takes 4 processes, not 2"):
        bl.load(folder / "jamba", tensor_parallel=2, expert_parallel=2)


@check
def only_the_first_rank_reads_and_reports(folder):
    text = "\ufeffこんにちは\r\n世界" if launch.rank() == 0 else ""
    with mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode()))):
        generated = command("generate", folder / "text", "-", "-n", 5, "--backend", "eager", "--tensor-parallel", 2)
    verified = command("verify", *TINY, "--length", 6, "--json", "--expert-parallel", 2)
    with mock.patch("blockloom.bench.run.Probes") as probes:
        probes.return_value.measure.return_value = Limits(1e9, 1e9)
        sizes = "--context", 4, "--new-tokens", 2, "--repeats", 1
        timed = command("bench", *TINY, *sizes, "--breakdown", "--json", "--tensor-parallel", 2)
    if launch.rank():
        assert generated == verified == timed == ""
        return
    assert generated == engines(bl.load(folder / "text"))[0].generate("こんにちは\n世界", 5) + "\n"
    assert json.loads(verified)["passed"]
    assert [result["phase"] for result in json.loads(timed)["results"]] == ["prefill", "decode"]


def lose_a_rank():
    """Rank 1 dies between two tokens."""
    if launch.rank() == 1:
        ModelRunner.decode = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
    main(["generate", *TINY, "--tensor-parallel", "2"])


if __name__ == "__main__":
    folder, failures = Path(sys.argv[1]), {}
    launch.join("cpu")
    for name in sys.argv[2:]:
        try:
            failures[name] = CHECKS[name](folder)
        except BaseException:
            failures[name] = traceback.format_exc()
            break  # the ranks are out of step
    (folder / f"{launch.rank()}-of-{launch.world_size()}.json").write_text(json.dumps(failures))
    if launch.world_size() == 2 and not any(failures.values()):
        lose_a_rank()
