"""Replacing emoji and kaomoji with their class tokens."""


class EmojiReplacer:
    """Gives what one `str.replace` per table entry would, in table order, without thousands of passes."""

    def __init__(self, classes: dict[str, str]) -> None:
        self._entries = list(classes.items())
        self._ranks = {emoji: rank for rank, emoji in enumerate(classes)}
        self._stems = {emoji[:size] for emoji in classes for size in range(1, len(emoji) + 1)}

    def __call__(self, text: str) -> str:
        # Where matches overlap, the earlier entry wins, even against a longer match or one further left.
        taken = bytearray(len(text))
        chosen = {}
        for rank, starts in sorted(self._find(text).items()):
            size = len(self._entries[rank][0])
            for start in starts:
                if taken.find(1, start, start + size) < 0:
                    taken[start : start + size] = b"\1" * size
                    chosen[start] = rank

        parts: list[str] = []
        position = 0
        while (start := taken.find(1, position)) >= 0:
            emoji, token = self._entries[chosen[start]]
            parts += (text[position:start], token)
            position = start + len(emoji)
        return "".join(parts) + text[position:]

    def _find(self, text: str) -> dict[int, list[int]]:
        """Where each entry occurs, by rank."""
        stems, ranks, length = self._stems, self._ranks, len(text)
        found: dict[int, list[int]] = {}
        for start in [index for index, char in enumerate(text) if char in stems]:
            end = start + 1
            while end <= length and (stem := text[start:end]) in stems:
                if stem in ranks:
                    found.setdefault(ranks[stem], []).append(start)
                end += 1
        return found
