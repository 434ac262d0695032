"""Changing the logits before a token is chosen: penalties, bans, biases, a JSON schema and the user's own processors.

Where transformers has the same setting, it gives the same tokens.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from blockloom.common.errors import InputError
from blockloom.specs import GenerationSettings

from .prompts import Ids

if TYPE_CHECKING:
    from .json_schema import SchemaConstraint

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
"""As in transformers: given one sequence's ids so far, [1, T], and its logits, [1, V], it returns the new logits."""


class Processors:
    """All that one call does to its logits. The call's sequences share it, unless it has a `constraint`."""

    def __init__(
        self,
        settings: GenerationSettings,
        vocab_size: int,
        logit_bias: Mapping[int, float],
        custom: Sequence[LogitsProcessor],
    ) -> None:
        self.settings, self.custom = settings, custom
        self.constraint: SchemaConstraint | None = None
        self._bias_ids = np.array(list(logit_bias), dtype=np.int64)
        self._biases = np.array(list(logit_bias.values()), dtype=np.float32)

        def known(tokens: Sequence[int]) -> list[int]:
            return [token for token in tokens if token < vocab_size]

        self._end_tokens, self._banned_first = known(settings.eos_token_id), known(settings.begin_suppress_tokens)
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by the tokens that come before
        for word in settings.bad_words_ids:
            if max(word) >= vocab_size:
                raise InputError(f"bad_words_ids holds {max(word)}, outside 0..{vocab_size - 1}")
            if len(word) > 1 or word[0] not in settings.eos_token_id:  # a reply must be able to end
                self._banned_after[word[:-1]].append(word[-1])
        self._banned = known(settings.suppress_tokens) + self._banned_after.pop((), [])
        self._word_lengths = {len(before) for before in self._banned_after}

    def constrained(self, constraint: "SchemaConstraint") -> Self:
        """A copy for one sequence, whose reply must satisfy `constraint`."""
        own = copy.copy(self)
        own.constraint = constraint
        return own

    @property
    def changes_logits(self) -> bool:
        s = self.settings
        penalises = s.repetition_penalty != 1 or s.presence_penalty or s.frequency_penalty
        bans = self._banned or self._banned_first or self._banned_after or s.no_repeat_ngram_size
        return bool(penalises or bans or s.min_new_tokens or s.min_length or len(self._biases) or self.custom)

    def __call__(self, logits: Tensor, tokens: Ids, prompt_length: int) -> Tensor:
        """New logits [1, V] from the model's [V], for the token that follows `tokens`."""
        settings, scores = self.settings, logits.cpu().numpy().copy()
        scores[self._bias_ids] += self._biases
        if settings.repetition_penalty != 1:
            seen = scores[tokens]
            scores[tokens] = np.where(seen < 0, seen * settings.repetition_penalty, seen / settings.repetition_penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            used, counts = np.unique(tokens[prompt_length:], return_counts=True)
            scores[used] -= settings.presence_penalty + settings.frequency_penalty * counts
        scores[self._banned_now(tokens, prompt_length)] = -np.inf
        if self.constraint is not None:
            scores[~self.constraint.allowed(tokens[prompt_length:])] = -np.inf

        result = torch.from_numpy(scores).unsqueeze(0).to(logits.device)
        for processor in self.custom:
            result = processor(torch.tensor(tokens, device=logits.device).unsqueeze(0), result)
            if not isinstance(result, Tensor) or result.shape != (1, len(scores)):
                got = list(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
                raise InputError(f"a logits processor must return a tensor of shape [1, {len(scores)}], not {got}")
        return result

    def _banned_now(self, tokens: Ids, prompt_length: int) -> list[int]:
        settings, banned = self.settings, list(self._banned)
        new_tokens = len(tokens) - prompt_length
        if new_tokens == 0:
            banned += self._banned_first
        least = settings.min_length - prompt_length if settings.min_new_tokens is None else settings.min_new_tokens
        if new_tokens < least:
            banned += self._end_tokens
        for length in self._word_lengths:
            banned += self._banned_after.get(tuple(tokens[-length:].tolist()), ())
        size = settings.no_repeat_ngram_size
        if 0 < size <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(tokens, size)
            repeats = (ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1)
            banned += ngrams[repeats, -1].tolist()
        return banned
