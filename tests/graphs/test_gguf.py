"""GGUF files, read back and run by llama.cpp."""

import sys

import pytest
import torch
from hub import load_or_skip

import blockloom as bl
from blockloom.blocks.ops import reference_ops
from blockloom.blocks.weight_formats import INT4
from blockloom.graphs.checkpoints.gguf import write_gguf
from blockloom.graphs.modules import linear_layers
from blockloom.specs import GenerationSettings
from blockloom.testing import assert_close, randomize

gguf = pytest.importorskip("gguf")

SHARED = {"vocab_size": 300, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 4, "rms_norm_eps": 1e-2}
SHARED |= {"num_attention_heads": 6, "num_key_value_heads": 2}
JAMBA = bl.load_spec(SHARED | {"model_type": "jamba", "num_experts": 5, "attn_layer_period": 4, "attn_layer_offset": 2})
LLAMA = bl.load_spec(SHARED | {"model_type": "llama", "rope_theta": 200.0})
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN = SHARED | DELTA | {"rms_norm_eps": 1e-6, "head_dim": 64, "rope_theta": 200.0}
QWEN3_5 = bl.load_spec(QWEN | {"model_type": "qwen3_5_text", "full_attention_interval": 2})
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SPECS = {
    "qwen3.5": QWEN3_5,
    "qwen3.5-moe": bl.load_spec(QWEN | EXPERTS | {"model_type": "qwen3_5_moe_text", "tie_word_embeddings": True}),
    "jamba": JAMBA,
    "jamba-irregular": JAMBA.replace(
        {"schedule.mixer.1": {"use": "attn", "layers": [0, 1, 3]}, "schedule.ffn.1": {"use": "experts", "stop": 2}}
        | {"blocks.ssm.conv_bias": False, "blocks.experts.top_k": 3, "head.tied": True}
    ),
    "jamba-dense": JAMBA.replace({"schedule.ffn": [{"use": "dense"}]}),
    "llama": LLAMA,
    "llama-options": LLAMA.replace({"blocks.attn.bias": True, "blocks.dense.bias": True, "blocks.attn.head_dim": 24}),
    "llama-linear": LLAMA.replace({"blocks.attn.rope.scaling": {"type": "linear", "factor": 3.0}, "head.tied": True}),
    "llama-llama3": LLAMA.replace(
        {"blocks.attn.rope.scaling": {"type": "llama3", "factor": 4.0, "original_length": 64}}
    ),
}
TEXTS = ["Hello, world!", "In 2024,  17 cafés\n\n  sold 3.5 tonnes 🐯", " don't\tstop   123 "]


def peer(path, **options):
    llama_cpp = pytest.importorskip("llama_cpp")
    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    return llama_cpp.Llama(str(path), n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False, **exact, **options)


@pytest.mark.parametrize("name", SPECS)
def test_llama_cpp_gives_our_logits(name, tmp_path):
    model, ids = randomize(bl.build(SPECS[name])), list(range(3, 290, 13))
    bl.save(model, tmp_path / "model.gguf", format="gguf")
    theirs = peer(tmp_path / "model.gguf", logits_all=True)
    theirs.eval(ids)
    assert_close(torch.from_numpy(theirs.scores[: len(ids)]), model(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize(
    ("options", "weights", "encoding", "precision"),
    [
        ({"dtype": "bfloat16"}, None, "BF16", 0),
        ({}, "f16", "F16", 2**-11),
        ({}, "q8_0", "Q8_0", 2**-7),
        ({"quantize": "int8"}, None, "Q8_0", 2**-11),
        ({"quantize": "int4"}, None, "Q4_0", 0),
        ({"quantize": "int4"}, "q8_0", "Q8_0", 2**-7),
    ],
)
def test_large_matrices_are_encoded_and_small_tensors_are_not(options, weights, encoding, precision, tmp_path):
    model = randomize(bl.build(JAMBA, **options))
    write_gguf(model, tmp_path / "model.gguf", weights)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    for name in ("blk.0.ssm_a", "blk.0.ssm_conv1d.weight", "blk.1.ffn_gate_inp.weight", "output_norm.weight"):
        assert stored[name].tensor_type.name == "F32"
    up = stored["blk.1.ffn_up_exps.weight"]
    assert up.tensor_type.name == encoding
    values = torch.from_numpy(gguf.dequantize(up.data, up.tensor_type).copy())
    assert_close(values, model.layers[1].ffn.block.up.values()[:, 64:], precision)


def decoded(model, path, weights=None):
    """Each tensor's encoding and values, as the gguf package reads them."""
    write_gguf(model, path, weights)
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, torch.tensor(gguf.dequantize(t.data, t.tensor_type))) for t in tensors}


@pytest.mark.parametrize("name", ["llama", "jamba", "qwen3.5", "qwen3.5-moe"])
def test_int4_is_written_exactly(name, tmp_path):
    model = randomize(bl.build(SPECS[name], quantize="int4-all"))
    int4 = [linear for linear in linear_layers(model).values() if linear.format is INT4]
    for linear in int4:  # as after calibration, rounding these weights again would choose other scales
        linear.weight.copy_(INT4.quantize(linear.values().div(2), linear.scale))
    exact, written = decoded(model, tmp_path / "f32.gguf", "f32"), decoded(model, tmp_path / "model.gguf")
    four_bit = {name: values for name, (encoding, values) in written.items() if encoding == "Q4_0"}
    assert sum(map(torch.numel, four_bit.values())) == sum(linear.values().numel() for linear in int4)
    assert all(torch.equal(values, exact[name][1]) for name, values in four_bit.items())


@pytest.mark.parametrize("name", ["llama", "qwen3.5", "qwen3.5-moe"])  # Jamba's narrow dt_proj is rounded to F16
def test_llama_cpp_reads_our_int4(name, tmp_path):
    """It would round activations to 8 bits beside Q4_0 weights, so it first turns the weights into float32."""
    llama_cpp = pytest.importorskip("llama_cpp")
    model, ids = randomize(bl.build(SPECS[name], quantize="int4-all")), list(range(3, 290, 13))
    bl.save(model, tmp_path / "int4.gguf", format="gguf")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.allow_requantize, options.nthread = llama_cpp.LLAMA_FTYPE_ALL_F32, True, 1
    assert llama_cpp.llama_model_quantize(bytes(tmp_path / "int4.gguf"), bytes(tmp_path / "f32.gguf"), options) == 0
    theirs = peer(tmp_path / "f32.gguf", logits_all=True)
    theirs.eval(ids)
    with reference_ops():
        assert_close(torch.from_numpy(theirs.scores[: len(ids)]), model(torch.tensor([ids])).logits[0])


def test_what_cannot_be_q4_0_is_q8_0(tmp_path):
    narrow_heads = QWEN3_5.replace({"blocks.delta.head_dim": 16, "blocks.delta.value_dim": 16})
    model = randomize(bl.build(narrow_heads, quantize={"*": "int4-all", "head": "int8", "dense": None}))
    exact, written = decoded(model, tmp_path / "f32.gguf", "f32"), decoded(model, tmp_path / "model.gguf")
    assert written["blk.0.attn_qkv.weight"][0] == "Q4_0"
    for name in ("output.weight", "blk.0.ffn_up.weight", "blk.0.ssm_out.weight"):
        assert written[name][0] == "Q8_0"
        assert_close(written[name][1], exact[name][1], 2**-7)


def test_a_float_model_gets_our_int4_rounding(tmp_path):
    model = randomize(bl.build(LLAMA))
    bl.save(model, tmp_path / "float")
    written = decoded(model, tmp_path / "model.gguf", "q4_0")
    expected = decoded(bl.load(tmp_path / "float", quantize="int4"), tmp_path / "int4.gguf")
    assert written.pop("output.weight")[0] == "Q8_0"
    for name, (encoding, values) in written.items():
        assert encoding == expected[name][0]
        assert torch.equal(values, expected[name][1])


@pytest.mark.parametrize(
    ("spec", "changes"),
    [
        (JAMBA, {"blocks.ssm.expand": 3}),
        (JAMBA, {"blocks.ssm.bias": True}),
        (JAMBA, {"schedule.mixer": [{"use": "ssm"}]}),
        (JAMBA, {"schedule.mixer": [{"use": "attn"}]}),
        (JAMBA, {"blocks.ssm.inner_norms": False}),
        (JAMBA, {"blocks.experts.renormalize": True}),
        (JAMBA, {"blocks.attn.head_dim": 8}),
        (LLAMA, {"blocks.dense.activation": "gelu"}),
        (LLAMA, {"head.num_labels": 2}),
        (QWEN3_5, {"blocks.delta.value_dim": 16}),
        (QWEN3_5, {"blocks.delta.negative_eigenvalues": True}),
        (QWEN3_5, {"norm.eps": 1e-5}),
        (QWEN3_5, {"schedule.mixer": [{"pattern": ["delta", "attn", "attn"]}]}),
        (QWEN3_5, {"schedule.mixer": [{"use": "delta"}]}),
        (LLAMA, {"blocks.attn.rope.scaling": {"type": "yarn", "factor": 4.0}}),
        (LLAMA, {"blocks.attn.rope.fraction": 0.5}),
        (JAMBA, {"blocks.experts.scoring": "sigmoid"}),
        (JAMBA, {"blocks.experts.selection_bias": True}),
        (JAMBA, {"blocks.experts.expert_groups": 5, "blocks.experts.top_groups": 2}),
        (JAMBA, {"blocks.experts.routed_scale": 2.0}),
        (JAMBA, {"blocks.experts.shared_size": 8}),
        (JAMBA, {"blocks.experts.latent_size": 8}),
        *(
            (JAMBA, {"schedule.mixer.0.use": "new", "blocks.new": block})
            for block in (
                {"kind": "mamba2", "num_heads": 2},
                {"kind": "gated_delta", "num_heads": 2},
                {"kind": "short_conv"},
            )
        ),
        *(
            (spec, {path: value})
            for spec in (JAMBA, LLAMA)
            for path, value in {
                "blocks.attn.window": 8,
                "blocks.attn.qk_norm": True,
                "blocks.attn.output_gate": True,
                "blocks.attn.out_bias": True,
                "blocks.attn.scale": 0.5,
                "norm.zero_centered": True,
                "embedding_scale": 2.0,
                "residual_scale": 2.0,
                "head.logit_divisor": 2.0,
            }.items()
        ),
    ],
)
def test_a_misfit_names_its_field(spec, changes, tmp_path):
    with pytest.raises(bl.SpecError, match=next(iter(changes)).removesuffix(".0.use")):
        bl.save(bl.build(spec.replace(changes)), tmp_path / "model.gguf", format="gguf")
    assert not list(tmp_path.iterdir())


def test_without_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(bl.BackendError, match="pip install gguf"):
        bl.save(bl.build(LLAMA), tmp_path / "model.gguf", format="gguf")


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_style_vocabulary(space_prefix, tmp_path):
    from tokenizers import Tokenizer, models, normalizers
    from transformers import PreTrainedTokenizerFast

    merges = [("l", "o"), ("l", "l"), ("H", "e"), ("▁", "w"), ("o", "r"), ("He", "l"), ("▁w", "or")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Helowrd", *map("".join, merges)]
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * space_prefix + [normalizers.Replace(" ", "▁")]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    bl.save(bl.build(JAMBA), tmp_path / "model.gguf", format="gguf", tokenizer=tokenizer)
    theirs = peer(tmp_path / "model.gguf", vocab_only=True)
    assert [theirs.tokenize(text.encode()) for text in TEXTS] == tokenizer(TEXTS)["input_ids"]
    with pytest.raises(bl.CheckpointError, match="vocab_size is 100"):
        bl.save(bl.build(JAMBA.replace({"vocab_size": 100})), tmp_path / "x.gguf", format="gguf", tokenizer=tokenizer)


@pytest.mark.parametrize(("kind", "name"), [("Qwen2Tokenizer", "qwen2"), ("Qwen3_5Tokenizer", "qwen35")])
def test_qwens_vocabulary(kind, name, tmp_path):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    merges = [("l", "o"), ("1", "7"), ("H", "e"), ("Ġ", "w")]
    tokens = [*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    tokenizer = getattr(transformers, kind)(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)
    bl.save(bl.build(QWEN3_5), tmp_path / "model.gguf", format="gguf", tokenizer=tokenizer)
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.ggml.pre"].contents() == name
    theirs = peer(tmp_path / "model.gguf", vocab_only=True)
    assert [theirs.tokenize(text.encode()) for text in TEXTS] == tokenizer(TEXTS)["input_ids"]


def test_smollm2_gives_the_same_ids_and_greedy_tokens(tmp_path):
    pytest.importorskip("llama_cpp")
    model = load_or_skip()
    bl.save(model, tmp_path / "model.gguf", format="gguf")
    tokenizer, theirs = bl.load_tokenizer(model.tokenizer_folder), peer(tmp_path / "model.gguf")
    assert theirs.metadata["tokenizer.chat_template"] == tokenizer.chat_template
    question = [{"role": "user", "content": "What is the capital of France?"}]
    texts = [*TEXTS, tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)]
    encoded = [theirs.tokenize(text.encode(), special=True) for text in texts]
    assert encoded == tokenizer(texts)["input_ids"]
    answer = [token for _, token in zip(range(8), theirs.generate(encoded[-1], temp=0), strict=False)]
    with torch.no_grad():
        ours = model(torch.tensor([encoded[-1] + answer[:-1]]), logits_to_keep=8).logits[0].argmax(-1)
    assert ours.tolist() == answer
    assert "Paris" in tokenizer.decode(answer)
    theirs.close()
    (tmp_path / "model.gguf").unlink()  # half a gigabyte, which pytest would keep


def sampling_of(settings, path):
    model = bl.build(LLAMA)
    model.generation = settings
    bl.save(model, path, format="gguf")
    fields = gguf.GGUFReader(path).fields
    return {name.rpartition(".")[2]: fields[name].contents() for name in fields if name.startswith("general.sampling.")}


def test_sampling_defaults_are_written(tmp_path):
    settings = GenerationSettings(temperature=0.6, top_k=20, top_p=0.95, repetition_penalty=1.1)
    expected = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0, "penalty_repeat": 1.1}
    assert sampling_of(settings, tmp_path / "model.gguf") == pytest.approx(expected)
    assert sampling_of(GenerationSettings(), tmp_path / "model.gguf")["temp"] == 0


@pytest.mark.parametrize(("weights", "value"), [("f16", 1e5), ("q8_0", 1e7), ("q4_0", 1e6)])
def test_an_encoding_that_overflows_is_refused(weights, value, tmp_path):
    model = bl.build(LLAMA)
    model.embedding.weight.data[3, 0] = value
    with pytest.raises(bl.InputError, match=r"token_embd\.weight overflows float16"):
        write_gguf(model, tmp_path / "model.gguf", weights)
    assert not list(tmp_path.iterdir())
