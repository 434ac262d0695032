"""A sequence is one row's work: a prompt, and what is wanted of it. The scheduler sees only the base class."""

import hashlib
from collections import deque
from collections.abc import Iterator
from typing import Literal

import numpy as np
from torch import Tensor

from blockloom.graphs.cache import Snapshot
from blockloom.specs import GenerationSettings

from .lookup import PromptLookup
from .processors import Processors
from .prompts import Ids, Prompt
from .sampling import GREEDY, SamplingRow
from .stopping import StopStrings


class Sequence:
    """The tokens before `prefill_end` run in chunks, and the later ones one at a time, in decode steps."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.prefill_end = len(prompt.ids)
        self.reusable = 0  # how many leading tokens may come from the prefix cache, and so not run at all
        self.worth_saving = 0  # how many leading tokens a later request might begin with
        self.save_points: set[int] = set()  # token counts at which the state goes to the prefix cache

        # The scheduler's record.
        self.slot: int | None = None  # its row of the cache
        self.computed = 0  # the tokens whose state that row holds
        self.cached_tokens = 0  # those of them that came from the prefix cache
        self.saved = 0  # the token count at which its state was last saved or restored
        self.last_prefilled = -1  # the number of that step
        self.last_hidden: Tensor | None = None  # [W], the last layer's output at the end of the latest chunk
        self.swapped_out: tuple[Snapshot, Snapshot] | None = None  # its state, while another sequence has its slot

        self.error: Exception | None = None
        self.cancelled = False

    @property
    def is_complete(self) -> bool:
        """Whether all that was wanted has been computed."""
        raise NotImplementedError

    @property
    def is_done(self) -> bool:
        return self.cancelled or self.error is not None or self.is_complete

    @property
    def is_paused(self) -> bool:
        """Whether it waits for its reader to catch up."""
        return False

    @property
    def has_started(self) -> bool:
        return self.computed > 0

    def tokens(self) -> Ids:
        """All tokens known so far."""
        return self.prompt.ids

    def next_input(self) -> int:
        """The token that its next decode step reads."""
        return int(self.prompt.ids[self.computed])


class Generation(Sequence):
    """Continues its prompt.

    Appending to `new_tokens` is the last thing that a step does to it. So if Ctrl-C strikes in between, the step can be
    run again.
    """

    def __init__(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        settings: GenerationSettings,
        seed: bytes,
        end_tokens: frozenset[int],
        stop_strings: StopStrings | None,
        processors: Processors | None,
        top_logprobs: int | None,
    ) -> None:
        super().__init__(prompt)
        self.reusable = len(prompt.ids) - 1  # the last token's output is needed
        self.worth_saving = len(prompt.ids) + max_new_tokens
        self.max_new_tokens, self.settings, self.seed = max_new_tokens, settings, seed
        self.end_tokens, self.stop_strings, self.processors = end_tokens, stop_strings, processors
        self.wanted_logprobs = top_logprobs  # how many alternatives for each token; None for no log-probabilities

        self.new_tokens: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.stop_length: int | None = None  # the length of the reply, if an end token, stop string or schema ends it
        self.pause_at = max_new_tokens
        self.lookup: PromptLookup | None = None  # if the engine speculates
        self.drafted_tokens = self.accepted_tokens = 0

    @property
    def is_complete(self) -> bool:
        return len(self.new_tokens) in (self.max_new_tokens, self.stop_length)

    @property
    def is_paused(self) -> bool:
        return len(self.new_tokens) >= self.pause_at

    @property
    def has_started(self) -> bool:
        return self.computed > 0 or bool(self.new_tokens)

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        return "length" if self.stop_length is None else "stop"

    @property
    def needs_token(self) -> bool:
        """Whether the cache holds every known token, so that the latest logits choose a new one."""
        return self.computed == self.prefill_end + len(self.new_tokens) and not self.is_done

    @property
    def is_recomputing(self) -> bool:
        """Whether the token after its next input is already known, as after an interrupted step."""
        return self.computed + 1 < self.prefill_end + len(self.new_tokens)

    @property
    def needs_logits(self) -> bool:
        return self.processors is not None or self.wanted_logprobs is not None

    def tokens(self) -> Ids:
        return np.concatenate([self.prompt.ids, np.array(self.new_tokens, dtype=np.int64)])

    def next_input(self) -> int:
        return self.new_tokens[self.computed - self.prefill_end]

    def sampling(self, ahead: int = 0) -> SamplingRow:
        """How to choose the next token, or the one that many after it.

        The noise is a function of the seed and the token's index, so that no other request can change it.
        """
        settings = self.settings
        if not settings.temperature:
            return GREEDY
        index = len(self.new_tokens) + ahead
        bits = hashlib.blake2b(index.to_bytes(8), digest_size=3, key=self.seed).digest()
        return settings.temperature, settings.top_k, settings.top_p, settings.min_p, int.from_bytes(bits) / 2**24

    def append(self, token: int, logits: Tensor | None) -> None:
        """Take the next token. `logits` [V] are the model's own, if `needs_logits`."""
        length = len(self.new_tokens)
        if logits is not None and self.wanted_logprobs is not None:
            logprobs = logits.log_softmax(-1)
            self.logprobs[length:] = [float(logprobs[token])]
            if self.wanted_logprobs:
                values, ids = logprobs.topk(min(self.wanted_logprobs, len(logprobs)))
                self.top_logprobs[length:] = [dict(zip(ids.tolist(), values.tolist(), strict=True))]
        stops = token in self.end_tokens
        if not stops and self.stop_strings is not None:
            stops = self.stop_strings.ends_with(token, self.prompt.ids, self.new_tokens)
        if not stops and self.processors is not None and self.processors.constraint is not None:
            stops = self.processors.constraint.is_finished([*self.new_tokens, token])
        self.stop_length = length + 1 if stops else None
        self.new_tokens.append(token)


class Forward(Sequence):
    """Reads its prompt, and keeps the model's output for each position from `first` on.

    Prefill leaves the last layer's output, so that the reader can put a few tokens at a time through the head. The last
    `decode_last` tokens run in decode steps, which leave logits.
    """

    def __init__(self, prompt: Prompt, first: int = 0, decode_last: int = 0) -> None:
        super().__init__(prompt)
        self.first = self.reusable = self.worth_saving = first
        self.prefill_end = max(len(prompt.ids) - decode_last, prompt.prefix_end)
        self.unread: deque[tuple[int, Tensor]] = deque()  # a position, and the outputs from there on
        self.kept_until = self.read_until = first

    @property
    def is_complete(self) -> bool:
        return self.kept_until == len(self.prompt.ids)

    @property
    def has_started(self) -> bool:
        return self.computed > 0 or self.kept_until > self.first

    def keep(self, start: int, outputs: Tensor) -> None:
        """Copy what is wanted of the outputs [tokens, ...] at the positions from `start` on."""
        stop = start + len(outputs)
        if stop > self.kept_until:
            self.unread.append((self.kept_until, outputs[self.kept_until - start :].clone()))
            self.kept_until = stop

    def read(self) -> Iterator[tuple[int, Tensor]]:
        """Give up the outputs that are ready, each run of them with its first position."""
        while self.unread:
            start, outputs = self.unread.popleft()
            outputs = outputs[self.read_until - start :]  # a step that was interrupted and run again leaves some twice
            if len(outputs):
                start, self.read_until = self.read_until, self.read_until + len(outputs)
                yield start, outputs
