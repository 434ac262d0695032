"""transformers' `clean_up_tokenization_spaces`, for whole texts and for streams."""

_LOOSE = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class SpaceCleaner:
    """Drops the spaces before punctuation and English contractions. Any split of a text gives the same result."""

    def __init__(self) -> None:
        # Each rule reads the output of the one before, so each holds back its own possible start of a match.
        self._held = dict.fromkeys(_LOOSE, "")

    def feed(self, text: str, *, final: bool = False) -> str:
        for loose, held in self._held.items():
            parts = (held + text).split(loose)
            starts = (loose[:size] for size in range(len(loose) - 1, 0, -1))
            self._held[loose] = held = "" if final else next(filter(parts[-1].endswith, starts), "")
            text = loose.strip().join(parts).removesuffix(held)
        return text
