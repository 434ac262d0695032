"""A BPE tokenizer as GGUF metadata. llama.cpp has its own tokenizers, so only the schemes that it knows fit."""

import json
import re
from typing import TYPE_CHECKING, Any

from blockloom.common.errors import CheckpointError
from blockloom.specs import GenerationSettings

if TYPE_CHECKING:
    from gguf import GGUFWriter

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_SPLIT = _LLAMA3_SPLIT.replace("{1,3}", "")  # each digit stands alone
_QWEN3_5_SPLIT = _QWEN2_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def _split_by(pattern: str) -> list[dict[str, Any]]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split, _BYTE_LEVEL | {"use_regex": False}]


# llama.cpp's name for each way of splitting text before byte-level BPE.
_SPLITTERS: dict[str, list[dict[str, Any]]] = {
    "gpt-2": [_BYTE_LEVEL],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL],
    "llama-bpe": _split_by(_LLAMA3_SPLIT),
    "qwen2": [{"type": "NFC"}, *_split_by(_QWEN2_SPLIT)],
    "qwen35": [{"type": "NFC"}, *_split_by(_QWEN3_5_SPLIT)],
}


def add_vocabulary(writer: "GGUFWriter", tokenizer: Any, vocab_size: int, generation: GenerationSettings) -> None:
    """With no tokenizer, llama.cpp takes token ids only."""
    if tokenizer is None:
        writer.add_tokenizer_model("none")
        return
    data = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else None
    if data is None or data["model"]["type"] != "BPE":
        raise _unsupported(f"{type(tokenizer).__name__} is not BPE")
    tokens, types = _tokens(data, vocab_size)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in data["model"]["merges"]]
    steps = _steps(data["normalizer"], "normalizers") + _steps(data["pre_tokenizer"], "pretokenizers")
    if data["model"].get("byte_fallback"):
        _add_sentencepiece(writer, steps, tokens, merges)
    else:
        _add_byte_level(writer, steps, merges)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, tokenizer, generation)
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def _unsupported(reason: str) -> CheckpointError:
    return CheckpointError(
        f"the tokenizer doesn't fit GGUF: {reason}. For a file that takes token ids, set model.tokenizer_folder = None"
    )


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else list(stage.get(key, [stage]))


def _tokens(data: dict[str, Any], vocab_size: int) -> tuple[list[str], list[int]]:
    """The text and type of each row of the embedding, which may have more rows than there are tokens."""
    model = data["model"]
    known = {
        index: (text, _BYTE if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(text) else _NORMAL)
        for text, index in model["vocab"].items()
    }
    for added in data["added_tokens"]:
        special = _UNKNOWN if added["content"] == model.get("unk_token") else _CONTROL
        known[added["id"]] = added["content"], special if added["special"] else _USER_DEFINED
    if max(known) >= vocab_size:
        raise _unsupported(f"its ids reach {max(known)}, but vocab_size is {vocab_size}")
    rows = [known.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(vocab_size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _add_byte_level(writer: "GGUFWriter", steps: list[dict[str, Any]], merges: list[list[str]]) -> None:
    for name, wanted in _SPLITTERS.items():
        if len(steps) == len(wanted) and all(w.items() <= s.items() for w, s in zip(wanted, steps, strict=True)):
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(name)
            writer.add_token_merges([" ".join(merge) for merge in merges])
            return
    raise _unknown_steps(steps)


def _add_sentencepiece(
    writer: "GGUFWriter", steps: list[dict[str, Any]], tokens: list[str], merges: list[list[str]]
) -> None:
    """llama.cpp joins the neighbours whose union scores highest, so an earlier merge gets a higher score."""
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    prepend = {"type": "Prepend", "prepend": "▁"}
    if not all(step in (spaces, prepend) or step["type"] == "Metaspace" for step in steps):
        raise _unknown_steps(steps)
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(
        any(step == prepend or step.get("prepend_scheme", "never") != "never" for step in steps)
    )


def _unknown_steps(steps: list[dict[str, Any]]) -> CheckpointError:
    names = ", ".join(step["type"] for step in steps)
    return _unsupported(
        f"its normalizer and pre_tokenizer ({names}) are not those of GPT-2, SmolLM, Llama, Qwen or Jamba"
    )


def _add_special_tokens(writer: "GGUFWriter", tokenizer: Any, generation: GenerationSettings) -> None:
    ends = list(dict.fromkeys(end for end in (tokenizer.eos_token_id, *generation.eos_token_id) if end is not None))
    for add, index in [
        (writer.add_bos_token_id, tokenizer.bos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
        *zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends, strict=False),
    ]:
        if index is not None:
            add(index)
    added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    writer.add_add_bos_token(bool(added[0]))
    writer.add_add_eos_token(bool(added[-1]))
