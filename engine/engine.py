"""The engine's public calls. Each turns its arguments into sequences, has them run, and shapes the results."""

import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Unpack, overload

import numpy as np
import torch
from torch import Tensor

from blockloom.blocks.ops import activation_dtype
from blockloom.common.arguments import Length, as_length, require_count
from blockloom.common.errors import CheckpointError, InputError
from blockloom.common.progress import Progress, silent
from blockloom.compile.quantize import Quantize
from blockloom.compile.regions import Compiler
from blockloom.graphs.devices import require_memory
from blockloom.graphs.inputs import check_room
from blockloom.graphs.model import Model
from blockloom.graphs.tokenizers import Tokenizer

from . import prompts as prompting
from .core import Core
from .driver import Driver, inference_modes
from .options import GenerateOptions, TemplateOptions, template_options
from .prompts import Prompt, Rows, Text, Vectors
from .replies import Completion, ReplyText, completion, whole_text
from .request import Request, make_request
from .scored_texts import TextReader
from .scoring import Scorer, Scores
from .sequence import Forward, Generation
from .speculation import check_speculate
from .weights import require_finite

_STREAMED_TOKENS = 128


class Engine:
    """Runs `model` for any number of callers, `max_batch_size` sequences of up to `max_length` tokens at a time.

    It shares the model's weights, except those that it quantises, and follows changes to them. It changes nothing in
    the model. By default it runs uncompiled until compiling is worth the wait; `backend="inductor"` compiles each graph
    when it is first needed. `progress` is told of each compilation.
    """

    def __init__(
        self,
        model: Model,
        max_batch_size: int = 8,
        max_length: Length = 4096,
        backend: str = "auto",
        quantize: Quantize = None,
        *,
        tokenizer: Tokenizer | None = None,
        prefill_chunk: Length | None = None,
        prefix_cache_bytes: int | None = None,
        speculate: str | None = None,
        progress: Progress = silent,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"an engine takes a model from build or load, not a {type(model).__name__}")
        if prefill_chunk is None:  # enough tokens for each expert that its weights are worth reading
            prefill_chunk = 1024 if model.device.type == "cpu" else 4096
        require_count("max_batch_size", max_batch_size)
        max_length, prefill_chunk = as_length("max_length", max_length), as_length("prefill_chunk", prefill_chunk)
        if max_length >= 2**62:
            raise InputError(f"max_length must be below 2**62, not {max_length}")
        if prefix_cache_bytes is not None:
            require_count("prefix_cache_bytes", prefix_cache_bytes, minimum=0)
        check_speculate(speculate, backend)
        self.max_batch_size, self.prefill_chunk = int(max_batch_size), prefill_chunk
        self.max_length = min(max_length, model.spec.learned_positions or max_length)
        self.backend, self._tokenizer = backend, tokenizer
        sizes = self.max_batch_size, self.max_length, self.prefill_chunk
        with inference_modes():
            self._core = Core(model, quantize, *sizes, prefix_cache_bytes, Compiler(backend, progress), speculate)
        self._driver = Driver(self._core)
        weakref.finalize(self, self._core.close)

    @property
    def model(self) -> Model:
        """What the engine runs: the given model in eval mode, and quantised if that was asked for."""
        return self._core.model

    @property
    def tokenizer(self) -> Tokenizer:
        """The one given to the engine, or else the model's."""
        return self._core.source.own_tokenizer() if self._tokenizer is None else self._tokenizer

    @property
    def _quick_tokenizer(self) -> Tokenizer:
        return self._core.source.quick_tokenizer() if self._tokenizer is None else self._tokenizer

    @property
    def stream_interval(self) -> float:
        """The seconds for which quick steps go on before streams get their tokens. Zero delivers each at once."""
        return self._core.stream_interval

    @stream_interval.setter
    def stream_interval(self, seconds: float) -> None:
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise InputError(f"stream_interval must be a number of seconds, zero or more, not {seconds!r}")
        self._core.stream_interval = seconds

    @property
    def cache_bytes(self) -> int:
        """The size of the static cache."""
        return self._core.runner.cache.nbytes

    @property
    def saved_prefix_bytes(self) -> int:
        """The memory that saved prefixes take at present."""
        return self._core.scheduler.prefixes.nbytes

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling graphs so far, or loading stored ones."""
        return self._core.compiler.seconds

    @property
    def is_compiled(self) -> bool:
        """Whether the latest step ran compiled."""
        return self.backend == "tensorrt" or self._core.compiler.ran_compiled

    def expect_long_job(self) -> None:
        """Have the default backend compile each graph and kernel when first needed, and not wait for that to pay."""
        compiler = self._core.compiler
        compiler.defers_kernels = False
        if compiler.payback is not None:
            compiler.payback.is_long_job = True

    def clear_prefixes(self) -> None:
        """Drop all saved prefixes."""
        with self._driver.exclusive():
            self._core.retire()
            self._core.scheduler.prefixes.clear()

    # Generating.

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, input_ids: Text, max_new_tokens: int = 64, **options: Unpack[GenerateOptions]
    ) -> str: ...
    @overload
    def generate(
        self, input_ids: Sequence[Text], max_new_tokens: int = 64, **options: Unpack[GenerateOptions]
    ) -> list[str]: ...
    @overload
    def generate(self, input_ids: Rows, max_new_tokens: int = 64, **options: Unpack[GenerateOptions]) -> Tensor: ...

    def generate(
        self, input_ids: Text | Sequence[Text] | Rows, max_new_tokens: int = 64, **options: Unpack[GenerateOptions]
    ) -> str | list[str] | Tensor:
        """Continue a text, a conversation, any number of either, or rows of token ids.

        Texts and conversations give the new text. Ids give a tensor of the prompts and their new tokens.
        """
        request = self.new_request(input_ids, max_new_tokens, options, None)
        self._driver.finish(request.generations)
        if request.given_ids is None:
            texts = [whole_text(generation, self._quick_tokenizer) for generation in request.generations]
            return texts[0] if prompting.is_one_text(input_ids) else texts
        replies = [generation.new_tokens for generation in request.generations]
        width = max(map(len, replies))
        padded = np.array([reply + [request.pad] * (width - len(reply)) for reply in replies], dtype=np.int64)
        return torch.from_numpy(np.concatenate([request.given_ids, padded], axis=1)).to(self.model.device)

    @overload
    def stream(  # type: ignore[overload-overlap]
        self, input_ids: Text, max_new_tokens: int = 64, **options: Unpack[GenerateOptions]
    ) -> Iterator[str]: ...
    @overload
    def stream(
        self, input_ids: Sequence[Text], max_new_tokens: int = 64, **options: Unpack[GenerateOptions]
    ) -> Iterator[list[str]]: ...
    @overload
    def stream(
        self, input_ids: Rows, max_new_tokens: int = 64, **options: Unpack[GenerateOptions]
    ) -> Iterator[Tensor]: ...

    def stream(
        self, input_ids: Text | Sequence[Text] | Rows, max_new_tokens: int = 64, **options: Unpack[GenerateOptions]
    ) -> Iterator[str] | Iterator[list[str]] | Iterator[Tensor]:
        """What `generate` adds, as it comes: pieces of text, lists of those, or tensors of one token for each row."""
        request = self.new_request(input_ids, max_new_tokens, options, None)
        if request.given_ids is not None:
            return self._stream_ids(request)
        pieces = (row for row in self.stream_texts(request) if any(row))
        return (row[0] for row in pieces) if prompting.is_one_text(input_ids) else pieces

    def complete(
        self,
        input_ids: Text | Sequence[Text] | Rows,
        max_new_tokens: int = 64,
        *,
        logprobs: int | None = 0,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]:
        """Like `generate`, with one `Completion` for each prompt.

        `logprobs` is how many of the likeliest tokens to report at each position; None skips all log-probabilities.
        """
        if logprobs is not None:
            require_count("logprobs", logprobs, minimum=0)
        request = self.new_request(input_ids, max_new_tokens, options, logprobs)
        self._driver.finish(request.generations)
        tokenizer = self._tokenizer_if_any()
        return [completion(generation, tokenizer) for generation in request.generations]

    def _stream_ids(self, request: Request) -> Iterator[Tensor]:
        device = self._core.source.device
        for tokens in self._driver.stream(request.generations):
            row = np.array([request.pad if token is None else token for token in tokens], dtype=np.int64)
            yield torch.from_numpy(row).to(device)

    def stream_texts(self, request: Request) -> Iterator[list[str]]:
        """Run what `new_request` made. Each step gives a piece of each reply, which may be empty."""
        texts = [ReplyText(generation, self._quick_tokenizer) for generation in request.generations]
        for tokens in self._driver.stream(request.generations):
            yield [text.push(token) for text, token in zip(texts, tokens, strict=True)]
        yield [text.flush() for text in texts]

    def new_request(
        self, prompts: object, max_new_tokens: int, options: Mapping[str, object], logprobs: int | None
    ) -> Request:
        """Check a call's arguments, and make its sequences. Nothing runs yet."""
        self._require_language_model("generates nothing")
        prompts = prompting.as_batch(prompts)
        if isinstance(prompts, list) and not prompts:
            return Request([], None, 0)
        tokenizer = None  # loading one takes seconds, and ids need it only for its end token, stop strings or a schema
        has_stop_strings = options.get("stop_strings") is not None or self._core.source.generation.stop_strings
        if prompting.is_text(prompts):
            tokenizer = self._quick_tokenizer
        elif has_stop_strings or options.get("json_schema") is not None or not options.get("ignore_eos"):
            tokenizer = self._tokenizer_if_any()
        branches = self._core.saves_checkpoints
        request = make_request(self._core.source, tokenizer, prompts, max_new_tokens, options, logprobs, branches)
        self._check_fit([generation.prompt for generation in request.generations], max_new_tokens)
        return request

    def step(self, arrivals: Sequence[Generation | Forward]) -> None:
        """For a caller with a loop of its own, such as the server: add these sequences, and run one step."""
        with self._driver.exclusive():
            self._core.sequences += arrivals
            self._core.step()
            self._core.retire()

    def _tokenizer_if_any(self) -> Tokenizer | None:
        if self._tokenizer is not None or self._core.source.has_tokenizer:
            with suppress(CheckpointError):  # a damaged tokenizer is no reason to refuse token ids
                return self._quick_tokenizer
        return None

    # Reading texts.

    def score(
        self,
        texts: Text | Sequence[Text] | Sequence[int] | Rows,
        contexts: Text | Sequence[Text] | Sequence[int] | Rows | None = None,
        *,
        attention_mask: Rows | None = None,
        stride: int | None = None,
        **options: Unpack[TemplateOptions],
    ) -> Scores:
        """The log-likelihood of each text, after its context or after its first token; of a conversation's last reply.

        There may be any number of texts, and one context for each or one for all. A text that outgrows `max_length`
        is scored in windows, each of which moves on by `stride` tokens: by default, a whole window.
        """
        self._require_language_model("scores no text")
        self._check_fit([], 0)
        stride = self.max_length if stride is None else stride
        require_count("stride", stride)
        if stride > self.max_length:
            raise InputError(f"a stride of {stride} would skip tokens: max_length is {self.max_length}")
        if unknown := options.keys() - TemplateOptions.__annotations__.keys():
            raise InputError(f"{min(unknown)}: unknown option of score")
        reader = TextReader(lambda: self._quick_tokenizer, self.model.spec.vocab_size, template_options(options))
        scorer = Scorer(reader.read(texts, contexts, attention_mask), self._head, self._head_tokens)
        return scorer.run(self._driver, self.max_length, stride)

    def perplexity(
        self,
        texts: Text | Sequence[Text] | Sequence[int] | Rows,
        contexts: Text | Sequence[Text] | Sequence[int] | Rows | None = None,
        *,
        attention_mask: Rows | None = None,
        stride: int | None = None,
        **options: Unpack[TemplateOptions],
    ) -> float:
        """Over all the tokens that `score` scores."""
        return self.score(texts, contexts, attention_mask=attention_mask, stride=stride, **options).perplexity

    def logits(
        self,
        input_ids: Rows,
        attention_mask: Rows | None = None,
        *,
        token_type_ids: Rows | None = None,
        spout: Vectors | None = None,
        decode_last: int = 0,
    ) -> Tensor:
        """The model's logits, with zeros at pads. The last `decode_last` tokens of each row run in decode steps."""
        require_count("decode_last", decode_last, minimum=0)
        model = self._core.source
        rows = prompting.from_ids(model.spec, input_ids, attention_mask, token_type_ids, spout, pad=0)
        self._check_fit(rows.prompts, 0)
        shape = *rows.given.shape, model.spec.head.num_labels or model.spec.vocab_size
        dtype = activation_dtype(model.dtype, model.device)
        require_memory("the logits", math.prod(shape) * dtype.itemsize, model.device, "try `score` or `stream_logits`")
        result = torch.zeros(shape, dtype=dtype, device=model.device)
        real = np.ones(rows.given.shape, dtype=bool) if rows.mask is None else rows.mask
        is_classifier = model.spec.head.num_labels is not None

        forwards = {Forward(prompt, decode_last=decode_last): row for row, prompt in enumerate(rows.prompts)}
        for forward in self._driver.run(forwards, lambda forward: bool(forward.unread)):
            row = forwards[forward]
            columns = torch.from_numpy(np.flatnonzero(real[row]))
            for start, logits in self.read_logits(forward):
                result[row, columns[start : start + len(logits)]] = logits.to(dtype)
        if not is_classifier:
            return result
        pooled = []
        for row, prompt in enumerate(rows.prompts):
            ids = torch.tensor(prompt.ids, device=model.device).unsqueeze(0)
            own = result[row, torch.from_numpy(real[row])].unsqueeze(0)
            pooled.append(model.pool(own, ids, ids.new_tensor([ids.shape[1]])))
        return torch.cat(pooled)

    def stream_logits(self, input_ids: Sequence[int] | Tensor) -> Iterator[Tensor]:
        """The logits of one text, as [128, vocabulary] at a time, so that memory does not follow its length."""
        ids = prompting.as_array("the text", input_ids, (None,))
        prompt = Prompt(prompting.checked_ids("the text", ids, self.model.spec.vocab_size))
        self._check_fit([prompt], 0)
        return self._stream_logits(Forward(prompt))

    def _stream_logits(self, forward: Forward) -> Iterator[Tensor]:
        self._driver.finish([forward])
        outputs = torch.cat([outputs for _, outputs in forward.read()])
        changes = self._core.changes
        for piece in outputs.split(_STREAMED_TOKENS):
            with self._driver.exclusive():
                self._core.require_no_change_since(changes)
            yield self._head(piece)

    def fill_masks(self, text: str, spout: Vectors | None = None) -> str:
        """`text` with the likeliest token in place of each `<|inputmask|>`, judged from both sides."""
        mask = getattr(self._quick_tokenizer, "mask_token_id", None)
        if not self.model.spec.prefix_lm or mask is None:
            raise InputError("filling masks needs a spec with `prefix_lm: true` and a tokenizer with a mask token")
        encoded = prompting.encode(self._quick_tokenizer, "", text, {})
        if mask not in encoded.ids:
            raise InputError(f"the text holds no {self._quick_tokenizer.convert_ids_to_tokens(mask)} to fill")
        types = [encoded.token_types or []]
        guesses = self.logits([encoded.ids], token_type_ids=types, spout=spout)[0].argmax(-1).tolist()
        # As everywhere, a position's logits are for the token after it.
        filled = [guesses[index - 1] if token == mask else token for index, token in enumerate(encoded.ids)]
        return self._quick_tokenizer.decode(filled, skip_special_tokens=True)

    @property
    def _head_tokens(self) -> int:
        """The tokens whose logits exist at once."""
        return max(1, self.prefill_chunk // 8)

    def read_logits(self, forward: Forward) -> Iterator[tuple[int, Tensor]]:
        """The logits that `forward` has ready, a few tokens at a time, each run with its first position."""
        size = self._head_tokens
        for start, outputs in forward.read():
            if start >= forward.prefill_end:
                yield start, require_finite(outputs, self.model)
                continue
            for offset in range(0, len(outputs), size):
                yield start + offset, self._head(outputs[offset : offset + size])

    def _head(self, outputs: Tensor) -> Tensor:
        """Logits from the last layer's outputs [tokens, W]."""
        with inference_modes():
            return require_finite(self._core.runner.logits(outputs.unsqueeze(0))[0], self.model)

    # Checks.

    def _require_language_model(self, lack: str) -> None:
        if self.model.spec.head.num_labels is not None:
            raise InputError(f"{self.model.spec.name} is a classifier, and {lack}: use `logits`")

    def _check_fit(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        if self._core.source.device.type == "meta":
            raise InputError("a model on the meta device has no weights to run")
        for prompt in prompts:
            parts = [f"{len(prompt.ids)} prompt tokens"]
            if prompt.spout is not None:
                parts.append("the spout")
            if new_tokens:
                parts.append(f"{new_tokens} new ones")
            needed = prompt.entries(len(prompt.ids) + new_tokens)
            check_room(needed, " and ".join(parts), self.max_length, self.model.spec.learned_positions)
