"""Prompts as users give them, checked and turned into rows of ids with no pads."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blockloom.common.errors import InputError
from blockloom.graphs import inputs
from blockloom.graphs.tokenizers import Encoded, Message, Tokenizer, encode_chat, encode_text
from blockloom.specs import ModelSpec

Ids: TypeAlias = NDArray[np.int64]
Text: TypeAlias = str | Sequence[Message]
"""A string, or a conversation."""
Rows: TypeAlias = Tensor | np.ndarray | Sequence[Sequence[int]] | Sequence[Tensor]
"""Token ids, a mask or token types: one row for each prompt."""
Vectors: TypeAlias = Tensor | np.ndarray | Sequence[float] | Sequence[Sequence[float]]

CPU = torch.device("cpu")


@dataclass(eq=False)
class Prompt:
    ids: Ids
    prefix: NDArray[np.bool_] | None = None  # marks a bidirectional prefix's tokens, and ends with the last of them
    spout: Tensor | None = None

    def __post_init__(self) -> None:
        self.prefix_end = 0 if self.prefix is None else len(self.prefix)
        # All besides the earlier tokens that a token's state depends on. Prompts share state only if this is equal.
        self.conditioning = (
            None if self.spout is None else self.spout.double().numpy().tobytes(),
            None if self.prefix is None else (self.prefix.tobytes(), self.ids[: self.prefix_end].tobytes()),
        )

    def entries(self, tokens: int) -> int:
        """The cache entries that this many tokens take. A spout takes one more."""
        return tokens + (self.spout is not None)


@dataclass
class IdRows:
    """Prompts that were given as ids, with what is needed to answer in the same layout."""

    prompts: list[Prompt]
    given: Ids  # [B, T], as the caller padded them
    mask: NDArray[np.bool_] | None


def common_length(a: Ids, b: Ids) -> int:
    """How many tokens both begin with."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    first = int(differs.argmax()) if length else 0
    return first if length and differs[first] else length


def shared_tokens(a: Prompt, b: Prompt) -> int:
    """For how many tokens both have the same state."""
    return common_length(a.ids, b.ids) if a.conditioning == b.conditioning else 0


def is_conversation(value: object) -> TypeGuard[Sequence[Message]]:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


def is_one_text(value: object) -> TypeGuard[Text]:
    return isinstance(value, str) or is_conversation(value)


def is_text(value: object) -> bool:
    """Whether this is a string or a conversation, or a list of them."""
    return is_one_text(value) or (isinstance(value, Sequence) and len(value) > 0 and is_one_text(value[0]))


def as_batch(value: object) -> object:
    """A generator, or an array or column of strings, as a list. Anything else stays as it is."""
    if isinstance(value, Mapping):
        raise InputError("a prompt cannot be a dict: put a message in a list, and pass a tokenizer's output with **")
    if isinstance(value, Tensor | Sequence) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OU"):
        return value
    return list(value) if isinstance(value, Iterable) else value


def checked_ids(name: str, ids: Ids, vocab_size: int) -> Ids:
    if not len(ids):
        raise InputError(f"{name} is empty")
    for extreme in (ids.min(), ids.max()):
        if not 0 <= extreme < vocab_size:
            raise InputError(f"{name} holds {extreme}, outside 0..{vocab_size - 1}")
    return ids


def as_array(name: str, value: object, *shapes: tuple[int | None, ...]) -> Ids:
    """Whole numbers, copied to the host."""
    tensor = inputs.as_tensor(name, value, CPU, *shapes)
    inputs.require_integers(name, tensor)
    return tensor.numpy().astype(np.int64)


def from_ids(spec: ModelSpec, ids: object, mask: object, token_type_ids: object, spout: object, pad: int) -> IdRows:
    """Rows of unequal length are padded on the left, with `pad`."""
    if _is_ragged(ids):
        lengths = np.array([len(row) for row in ids])
        real = np.arange(lengths.max()) >= lengths.max() - lengths[:, None]
        given = _left_padded("the prompt", ids, real, pad)
        if token_type_ids is not None:
            token_type_ids = _left_padded("token_type_ids", token_type_ids, real, 0)
        if mask is not None:
            real = inputs.as_flags("attention_mask", _left_padded("attention_mask", mask, real, 0), CPU).numpy()
    else:
        given = as_array("the prompt", ids, (None, None))
        real = None if mask is None else inputs.as_flags("attention_mask", mask, CPU, given.shape).numpy()
    prefixes = inputs.as_prefix(spec, token_type_ids, CPU, (given.shape[0], given.shape[1]))
    prompts = []
    for index, vector in enumerate(_spouts(spec, spout, len(given))):
        columns = slice(None) if real is None else real[index]
        row = checked_ids(f"row {index} of the prompt", given[index, columns], spec.vocab_size)
        prompts.append(Prompt(row, None if prefixes is None else _trimmed(prefixes[index].numpy()[columns]), vector))
    return IdRows(prompts, given, real)


def as_texts(value: object, chat: bool) -> list[Text]:
    """One text or a list of them, as a list. With `chat`, each string becomes a user's message."""
    texts = [value] if is_one_text(value) else value
    assert isinstance(texts, Sequence)
    for text in texts:
        if not is_one_text(text):
            raise InputError(f"a batch of texts holds a {type(text).__name__}")
    return [[{"role": "user", "content": text}] if chat and isinstance(text, str) else text for text in texts]


def from_texts(
    spec: ModelSpec,
    tokenizer: Tokenizer,
    texts: Sequence[Text],
    prefix_text: object,
    spout: object,
    template_options: Mapping[str, object],
) -> list[Prompt]:
    prefixes = [prefix_text] * len(texts) if prefix_text is None or isinstance(prefix_text, str) else prefix_text
    if not isinstance(prefixes, Sequence) or len(prefixes) != len(texts):
        raise InputError(f"prefix_text must be one text, or one for each of the {len(texts)} prompts")
    prompts = []
    for index, (text, prefix, vector) in enumerate(zip(texts, prefixes, _spouts(spec, spout, len(texts)), strict=True)):
        if index == 0 or text is not texts[index - 1] or prefix != prefixes[index - 1]:  # copies are tokenised once
            encoded = encode(tokenizer, text, prefix, template_options)
        ids = checked_ids(f"prompt {index}", np.array(encoded.ids, dtype=np.int64), spec.vocab_size)
        types = [encoded.token_types] if encoded.token_types and (spec.prefix_lm or prefix) else None
        flags = inputs.as_prefix(spec, types, CPU, (1, len(ids)))
        prompts.append(Prompt(ids, None if flags is None else _trimmed(flags[0].numpy()), vector))
    return prompts


def encode(
    tokenizer: Tokenizer, text: Text, prefix_text: str | None, template_options: Mapping[str, object]
) -> Encoded:
    if isinstance(text, str):
        if template_options:
            raise InputError(f"{next(iter(template_options))} goes to a chat template: give messages, or chat=True")
        return encode_text(tokenizer, text, prefix_text=prefix_text)
    if prefix_text is not None:
        raise InputError("prefix_text cannot be combined with a chat template")
    return encode_chat(tokenizer, text, **template_options)  # type: ignore[arg-type]


def branch_points(
    tokenizer: Tokenizer, messages: Sequence[Message], prompt: Prompt, template_options: Mapping[str, object]
) -> set[int]:
    """Where later prompts are likely to diverge from this one: another user's question, and this chat's next turn.

    Templates differ in what they rewrite from one turn to the next, so both are rendered and compared.
    """
    system = [message for message in messages[:1] if message.get("role") == "system"]
    question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "."}
    points = set()
    for later in ([*system, question], [*messages, answer, question]):
        with suppress(InputError):  # a template may insist on its own order of roles
            points.add(common_length(prompt.ids, np.array(encode(tokenizer, later, None, template_options).ids)))
    return points


def _is_ragged(rows: object) -> TypeGuard[Sequence[Sequence[int]]]:
    """Whether these are rows of ids, not all of one length."""
    if not isinstance(rows, list | tuple):
        return False
    all_rows = all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in rows)
    return all_rows and (len({len(row) for row in rows}) > 1 or any(isinstance(row, Tensor) for row in rows))


def _left_padded(name: str, rows: object, real: NDArray[np.bool_], pad: int) -> Ids:
    """Rows of unequal length, at the places that `real` [B, T] marks."""
    if not isinstance(rows, Iterable):
        raise InputError(f"{name} must have a row for each prompt")
    arrays = [as_array(f"row {index} of {name}", row, (None,)) for index, row in enumerate(rows)]
    if list(map(len, arrays)) != real.sum(axis=1).tolist():
        raise InputError(f"the rows of {name} must be as long as those of the prompt")
    padded = np.full(real.shape, pad, dtype=np.int64)
    padded[real] = np.concatenate(arrays)
    return padded


def _spouts(spec: ModelSpec, spout: object, rows: int) -> Sequence[Tensor | None]:
    vectors = inputs.as_spout(spec, spout, CPU, rows)
    return [None] * rows if vectors is None else vectors.detach().clone().unbind()


def _trimmed(prefix: NDArray[np.bool_]) -> NDArray[np.bool_] | None:
    return np.trim_zeros(prefix, "b").copy() if prefix.any() else None
