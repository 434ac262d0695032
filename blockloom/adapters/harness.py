"""lm-evaluation-harness's model `blockloom`, run by the engine.

`python -m blockloom.adapters.harness` is the harness's own `run` command, with this model as its default.
"""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jinja2
import lm_eval.models  # noqa: F401  (the harness lists its own models only while its registry is empty)
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    Collator,
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
    resolve_max_length,
)

from blockloom.common.arguments import require_count
from blockloom.common.errors import BlockloomError, InputError
from blockloom.common.hub import Source
from blockloom.compile.quantize import Quantize, inference_copy
from blockloom.engine.engine import Engine
from blockloom.graphs.devices import Device, Dtype
from blockloom.graphs.model import Model
from blockloom.graphs.tokenizers import Tokenizer, encode_text, load_tokenizer
from blockloom.models import load

_AUTO_ROWS, _AUTO_TOKENS = 64, 2**14  # `batch_size="auto"` takes as many rows as fit in a cache of this many tokens
# Arguments of the `hf` model that can change no result here. No checkpoint's code ever runs, a long context is always
# cut on the left, shared contexts always run once, and the softmax is never narrower than float32.
_NO_EFFECT = ("trust_remote_code", "use_fast_tokenizer", "truncation", "logits_cache", "softmax_dtype")

_logger = logging.getLogger(__name__)


@register_model("blockloom")
class BlockloomLM(TemplateLM):
    """Scores a model, or a checkpoint. Tokens, windows and stop strings are treated as by the harness's `hf` model."""

    def __init__(
        self,
        pretrained: Model | Source,
        tokenizer: Tokenizer | Source | None = None,
        *,
        revision: str | None = None,
        dtype: Dtype | None = None,
        device: Device | None = None,
        parallelize: bool = False,
        quantize: Quantize = None,
        backend: str = "auto",
        max_length: int | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, object] | None = None,
        **others: object,
    ) -> None:
        super().__init__()
        if unknown := [name for name, value in others.items() if value and name not in _NO_EFFECT]:
            raise InputError(f"the harness's blockloom model does not take {', '.join(unknown)}")
        if enable_thinking and think_end_token is None:
            raise InputError("enable_thinking needs think_end_token, so that the answer can be told from the thinking")
        revision = None if revision is None else str(revision)  # the harness reads `revision=123` as a number
        dtype = None if dtype == "auto" else dtype
        if isinstance(pretrained, Model):
            if dtype is not None or device is not None or revision is not None or parallelize:
                raise InputError(
                    "dtype, device, revision and parallelize go with a checkpoint: move a built model with `.to()`"
                )
            self.model = inference_copy(pretrained, quantize)
        elif parallelize:
            self.model = load(pretrained, dtype, quantize=quantize, revision=revision, device_map="auto")
        else:
            self.model = load(pretrained, dtype, device, quantize, revision=revision)
        self._device = self.model.device
        # `self.backend` is the harness's own attribute, and `causal` is a value that it takes for the `hf` model.
        self.engine_backend = "auto" if backend in ("default", "causal") else backend

        if tokenizer is None:
            tokenizer = self.model.own_tokenizer()
        elif isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer)
        self.tokenizer: Any = tokenizer
        self.add_bos_token = add_bos_token
        starts = (prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id)
        self._prefix_token = next((token for token in starts if token is not None), None)
        if isinstance(think_end_token, str) and think_end_token.isdigit():
            think_end_token = int(think_end_token)
        self.think_end_token = think_end_token
        self.chat_template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self.chat_template_args["enable_thinking"] = enable_thinking

        self.max_length = _max_length(self.model, self.tokenizer, max_length)
        self.is_automatic = str(batch_size).startswith("auto")
        if self.is_automatic:
            batch_size = _AUTO_ROWS if max_batch_size is None else max_batch_size
        elif isinstance(batch_size, str) and batch_size.isdigit():
            batch_size = int(batch_size)
        require_count("batch_size", batch_size)
        self.max_rows = int(batch_size)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        if self._prefix_token is None:
            raise InputError(
                "this task needs a token before each text, but the tokenizer has no start or end token: give"
                " prefix_token_id, such as that of a line end, which is 10 among bytes"
            )
        return self._prefix_token

    @property
    def tokenizer_name(self) -> str:
        return str(getattr(self.tokenizer, "name_or_path", self.model.spec.name)).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: object) -> list[int]:
        if add_special_tokens is None:
            prefix = self._spelling(self._prefix_token)
            has_prefix = bool(prefix and string.startswith(prefix))  # a chat template may have written it
            add_special_tokens = not has_prefix and self.add_bos_token is not False
        ids = encode_text(self.tokenizer, string, add_special_tokens=add_special_tokens).ids
        start = self.tokenizer.bos_token_id
        if add_special_tokens and self.add_bos_token and start is not None and ids[:1] != [start]:
            return [start, *ids]
        return ids

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = {"add_generation_prompt": True} if add_generation_prompt else {"continue_final_message": True}
        try:
            return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending, **self.chat_template_args)
        except jinja2.TemplateError as error:
            others = [message for message in chat_history if message["role"] != "system"]
            if len(others) == len(chat_history):
                raise InputError(f"the tokenizer's chat template did not apply: {error}") from error
        _logger.warning("The chat template failed, so it is tried again without the system message.")
        return self.apply_chat_template(others, add_generation_prompt)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness's own cut between the two, except where that would leave one side with no tokens."""
        context_ids, continuation_ids = super()._encode_pair(context, continuation)
        if continuation and not continuation_ids:  # as for "wat" and "er": the token that spans them is scored
            whole = self.tok_encode(context + continuation)
            shared = 0
            while shared < len(whole) - 1 and whole[shared] == context_ids[shared]:
                shared += 1
            context_ids, continuation_ids = whole[:shared], whole[shared:]
        return context_ids or [self.prefix_token_id], continuation_ids

    def _loglikelihood_tokens(self, requests: Sequence[Any], **options: object) -> list[tuple[float, bool]]:
        scored = [(context, text) for _, context, text in requests if text]
        answers = iter(self._score([text for _, text in scored], [context for context, _ in scored]))
        results = [next(answers) if text else (0.0, True) for _, _, text in requests]  # an empty text is certain
        for (strings, _, _), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", strings, result)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        texts = [[self.prefix_token_id, *self.tok_encode(request.args[0])] for request in requests]
        results = self._engine([len(text) for text in texts]).score(texts).log_likelihoods.tolist()
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, result)
        return results

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        items = [(self.tok_encode(request.args[0]) or [self.prefix_token_id], *request.args) for request in requests]
        groups = Collator(items, lambda item: -len(item[0]), lambda item: item[2], group_by="gen_kwargs")
        results = []
        for group in groups.get_batched(n=len(items)):
            texts = self._generate([ids for ids, _, _ in group], settings=group[0][2])
            for (_, context, settings), text in zip(group, texts, strict=True):
                self.cache_hook.add_partial("generate_until", (context, settings), text)
                results.append(text)
        return groups.get_original(results)

    def _spelling(self, token: int | None) -> str | None:
        return None if token is None else self.tokenizer.decode([token], skip_special_tokens=False)

    def _engine(self, lengths: Sequence[int]) -> Engine:
        """An engine whose cache is no larger than requests of these lengths need. Engines share compiled graphs."""
        length = min(max(lengths, default=1), self.max_length)
        rows = min(self.max_rows, len(lengths))
        if self.is_automatic:
            rows = min(rows, _AUTO_TOKENS // length)
        return Engine(self.model, max(1, rows), length, self.engine_backend, tokenizer=self.tokenizer)

    def _score(self, texts: list[list[int]], contexts: list[list[int]]) -> list[tuple[float, bool]]:
        if not texts:
            return []
        lengths = [len(context) + len(text) for context, text in zip(contexts, texts, strict=True)]
        if (longest := max(lengths)) > self.max_length + 1:  # the last token is predicted, but not read
            _logger.warning(f"Requests of up to {longest} tokens lose their start: max_length is {self.max_length}.")
        scores = self._engine(lengths).score(texts, contexts)
        return list(zip(scores.log_likelihoods.tolist(), scores.is_greedy.tolist(), strict=True))

    def _generate(self, prompts: list[list[int]], settings: dict[str, Any]) -> list[str]:
        options: dict[str, Any] = dict(normalize_gen_kwargs(settings))
        count, end = options.pop("max_gen_toks"), self._spelling(self.eot_token_id)
        stops = [stop for stop in handle_stop_sequences(options.pop("until"), end) if stop]
        if count >= self.max_length:
            raise InputError(f"max_gen_toks of {count} leaves no room for a prompt: max_length is {self.max_length}")
        prompts = [ids[count - self.max_length :] for ids in prompts]
        engine = self._engine([len(ids) + count for ids in prompts])
        results = engine.complete(prompts, max_new_tokens=count, logprobs=None, stop_strings=stops, **options)
        return [self._answer(result.token_ids, stops) for result in results]

    def _answer(self, ids: list[int], stops: list[str]) -> str:
        """The reply's text, after any thinking and before the first stop string."""
        end = self.think_end_token
        if isinstance(end, int):
            start = max((index + 1 for index, token in enumerate(ids) if token == end), default=0)
            text = self.tokenizer.decode(ids[start:], skip_special_tokens=True).lstrip()
            return postprocess_generated_text(text, stops, None)
        return postprocess_generated_text(self.tokenizer.decode(ids, skip_special_tokens=True), stops, end)


def _max_length(model: Model, tokenizer: Any, given: int | None) -> int:
    """By default the checkpoint's context length, or else the tokenizer's limit, or else 2,048, as for `hf`."""
    learned = model.spec.learned_positions
    if given is None:
        config: Any = SimpleNamespace(max_position_embeddings=learned or model.context_length)
        return resolve_max_length(config, tokenizer)
    require_count("max_length", given)
    return min(given, learned) if learned else given


def main() -> None:
    from lm_eval.__main__ import cli_evaluate

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sys.argv[1:1] = ["run", "--model", "blockloom", "--batch_size", "auto", "--device", device]
    try:
        cli_evaluate()
    except BlockloomError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
