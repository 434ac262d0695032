"""Making an engine speculate on a random model, whose replies quote nothing."""

import contextlib
import itertools
from unittest import mock

from blockloom.engine import speculation
from blockloom.engine.verifier import MAX_TOKENS


@contextlib.contextmanager
def forced_drafts(prompts, replies, widths=(4, 16, 2, 1, 8), wrong_every=5):
    """Steps take the `widths` in turn. Drafts are the known `replies`, with every so-manyth draft token made wrong.

    Yields the counter, from 1, of the draft tokens.
    """
    known = {tuple(prompt): reply for prompt, reply in zip(prompts, replies, strict=True)}
    turns, drafted = itertools.cycle(widths), itertools.count(1)

    class Oracle:
        def __init__(self, prompt):
            self.reply = known[tuple(prompt.tolist())]

        def follow(self, reply):
            self.rest = self.reply[len(reply) :]

        def chances(self, limit):
            return [1.0] * limit

        def draft(self, count):
            right = (self.rest + [0] * count)[:count]
            return [token if next(drafted) % wrong_every else int(token == 0) for token in right]

    def next_width(self, rows, chances):
        width = next(turns)
        return width if any(chances) and width <= min(MAX_TOKENS // rows, self.runner.cache.max_length) else 1

    with (
        mock.patch.object(speculation, "PromptLookup", Oracle),
        mock.patch.object(speculation.Speculator, "_best_width", next_width),
    ):
        yield drafted


def assert_drafts_change_nothing(plain, speculating, prompts, count, **forcing):
    """Both engines sample the same replies, although some draft tokens were accepted and some rejected."""
    options = {"temperature": 2.0, "seed": 0}
    expected = [result.token_ids for result in plain.complete(prompts, count, **options)]
    with forced_drafts(prompts, expected, **forcing):
        results = speculating.complete(prompts, count, **options)
    assert [result.token_ids for result in results] == expected
    assert_some_rejected(results)


def assert_some_rejected(results):
    assert 0 < sum(result.accepted_tokens for result in results) < sum(result.drafted_tokens for result in results)
