"""Stop strings: finding the token that completes one, and keeping it out of the text that is given out."""

from collections.abc import Sequence

from blockloom.graphs.tokenizers import Tokenizer

from .prompts import Ids


class StopStrings:
    """It decodes the last few tokens afresh each time, special ones included, and so keeps no state."""

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer) -> None:
        self.strings, self._tokenizer = strings, tokenizer
        self.may_begin_in_prompt = True  # as in transformers; OpenAI's API looks only at the reply
        # A token holds at least one byte. The extra ones absorb what decoding does to the beginning of a text.
        self._window = max(len(string.encode(errors="replace")) for string in strings) + 2

    def ends_with(self, token: int, prompt: Ids, reply: list[int]) -> bool:
        """Whether `token` completes a stop string, which may have begun earlier in the reply or in the prompt."""
        earlier = (prompt[-self._window :].tolist() + reply[-self._window :])[-self._window :]
        text = self._decode([*earlier, token])
        start = 0
        if not self.may_begin_in_prompt and len(reply) < len(earlier):
            start = len(self._decode(earlier[: len(earlier) - len(reply)]).rstrip("\ufffd"))
        found = [string for string in self.strings if string in text[start:]]
        if not found:
            return False
        before = self._decode(earlier).rstrip("\ufffd")  # an unfinished character, which the new token may complete
        old = len(before) if text.startswith(before) else 0
        return any(text.rfind(string) + len(string) > old for string in found)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


class StopFilter:
    """Passes text on as it comes, up to the first stop string. What might be the start of one is held back."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held, self._stopped = strings, "", False

    def feed(self, text: str, final: bool = False) -> str:
        if self._stopped:
            return ""
        text, self._held = self._held + text, ""
        if starts := [text.find(string) for string in self._strings if string in text]:
            self._stopped = True
            return text[: min(starts)]
        if final or not self._strings:
            return text
        for start in range(max(0, len(text) - max(map(len, self._strings)) + 1), len(text)):
            if any(string.startswith(text[start:]) for string in self._strings):
                self._held = text[start:]
                return text[:start]
        return text
