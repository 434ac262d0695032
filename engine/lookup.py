"""Prompt lookup: guessing that a text goes on as it did the last time that its latest tokens occurred."""

import sys
from collections.abc import Iterable, Sequence
from itertools import cycle, islice

from .prompts import Ids

_LONGEST_SEARCH = 16  # tokens; a match of this length is followed without looking for a longer one
_FIRST_HIT_RATES = (0.15, 0.3, 0.6, 0.8, 0.9)  # after matches of 1, 2-3, 4-7, 8-15 and more tokens
_LEAST_MEMORY, _MOST_MEMORY = 6, 32  # a hit rate is a running mean over about so many guesses, at first and later
_LEAST_CHANCE = 0.05  # a draft ends before the first token that is less likely than this to be accepted


class PromptLookup:
    """One sequence's drafts. It scores its guess for every new token, drafted or not, so it learns at no cost.

    The tokens are kept as the characters of a string, because Python searches strings very fast.
    """

    def __init__(self, prompt: Ids) -> None:
        self._text = _as_text(prompt.tolist())
        self._prompt_length = len(prompt)
        self._matched = 0  # how many of the latest tokens also occur earlier
        self._source = 0  # where the token after that occurrence stands
        self._hit_rates = list(_FIRST_HIT_RATES)
        self._guesses = [_LEAST_MEMORY] * len(_FIRST_HIT_RATES)
        self._find_longer_match()

    def follow(self, reply: Sequence[int]) -> None:
        """Read the tokens that the reply has gained."""
        for character in _as_text(reply[len(self._text) - self._prompt_length :]):
            if self._matched:
                is_hit, group = self._text[self._source] == character, _group(self._matched)
                self._guesses[group] = min(self._guesses[group] + 1, _MOST_MEMORY)
                self._hit_rates[group] += (is_hit - self._hit_rates[group]) / self._guesses[group]
                self._matched, self._source = (self._matched + 1, self._source + 1) if is_hit else (0, 0)
            self._text += character
            self._find_longer_match()

    def chances(self, limit: int) -> list[float]:
        """For each of up to `limit` draft tokens, the chance that it and all before it are accepted."""
        chances, chance = [], 1.0
        for ahead in range(limit if self._matched else 0):
            chance *= self._hit_rates[_group(self._matched + ahead)]
            if chance < _LEAST_CHANCE:
                break
            chances.append(chance)
        return chances

    def draft(self, count: int) -> list[int]:
        """What followed the match. If that reaches the end of the text, it is taken to repeat."""
        return [ord(character) for character in islice(cycle(self._text[self._source : self._source + count]), count)]

    def _find_longer_match(self) -> None:
        """The latest of the longest matches. A longer match ends no later than a shorter one, so this is one pass."""
        text, end = self._text, len(self._text) - 1
        for length in range(self._matched + 1, _LONGEST_SEARCH + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                return
            self._matched, self._source = length, start + length
            end = self._source


def _group(matched: int) -> int:
    return min(matched.bit_length(), len(_FIRST_HIT_RATES)) - 1


def _as_text(tokens: Iterable[int]) -> str:
    """An id beyond the last character stands for a smaller one, which at worst spoils a guess."""
    return "".join([chr(token % (sys.maxunicode + 1)) for token in tokens])
