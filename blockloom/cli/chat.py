"""`chat`: a conversation in the terminal."""

import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from blockloom.common.errors import InputError
from blockloom.specs import load_spec

from . import options
from .loading import drop_unimplemented, fitting_tokenizer, load_model
from .output import note, plain

if TYPE_CHECKING:
    from blockloom.engine import Engine, GenerateOptions
    from blockloom.graphs.tokenizers import Message

_HELP = "/reset begins again, and /exit or Ctrl-D ends. Ctrl-C stops a reply. End a line with \\ to go on in the next."


def chat(
    source: options.Source,
    system: Annotated[str | None, Option(help="A system message, which opens the conversation.")] = None,
    max_new_tokens: Annotated[
        int, Option("--max-new-tokens", "-n", parser=options.length, min=1, help="The longest reply.")
    ] = 1024,
    max_length: options.MaxLength = 4096,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.SamplingSeed = None,
    tokenizer: options.TokenizerSource = None,
    plain_decoding: options.Plain = False,
    dtype: options.Dtype = None,
    device: options.Device = "cpu",
    device_map: options.DeviceMap = None,
    max_memory: options.MaxMemory = None,
    backend: options.Backend = None,
    quantize: options.Quantise = None,
    speculate: options.Speculate = None,
    threads: options.Threads = None,
    revision: options.Revision = None,
    sets: options.Sets = None,
) -> None:
    """Talk to a model, through its chat template."""
    load_spec(source, revision=revision)  # a bad source fails here, before torch is imported
    where = options.placement(device, 1, 1, device_map, max_memory)
    backend = options.set_up(backend, device, threads, default="auto")

    from blockloom.engine import Engine, GenerateOptions

    model = load_model(source, sets, dtype, quantize, revision, **where)
    drop_unimplemented(model, plain_decoding)
    reader = model.quick_tokenizer() if model.has_tokenizer and not tokenizer else fitting_tokenizer(model, tokenizer)
    engine = Engine(model, 1, max_length, backend, tokenizer=reader, speculate=speculate, progress=note)
    settings = GenerateOptions(
        temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty, seed=seed
    )
    conversation = Conversation(engine, system, max_new_tokens, settings)
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # it gives `input` line editing and a history

            readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
        note(_HELP)
    while (text := _read_message()) not in (None, "/exit"):
        if text == "/reset":
            conversation.turns.clear()
        elif text and re.fullmatch(r"/[a-z?]+", text) and sys.stdin.isatty():  # most likely a mistyped command
            note(_HELP)
        elif text:
            try:
                conversation.answer(text)
            except InputError as error:  # such as a message that is too long; the conversation stays as it was
                if not sys.stdin.isatty():
                    raise
                note(f"error: {error}")


class Conversation:
    def __init__(self, engine: "Engine", system: str | None, max_new_tokens: int, settings: "GenerateOptions") -> None:
        self._engine, self._max_new_tokens, self._settings = engine, max_new_tokens, settings
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.turns: list[Message] = []  # the user's and the assistant's, by turns
        # Bad settings, or a tokenizer with no chat template, are refused before the user has typed anything.
        engine.generate([*self._opening, {"role": "user", "content": "?"}], 0, **settings)

    def answer(self, text: str) -> None:
        """Print the reply as it comes. What was printed before a Ctrl-C stays in the conversation."""
        turns, room = self._fitted([*self.turns, {"role": "user", "content": text}])
        request = self._engine.new_request(self._opening + turns, min(self._max_new_tokens, room), self._settings, None)
        if forgotten := len(self.turns) + 1 - len(turns):
            note(f"(The oldest {forgotten} messages no longer fit in --max-length, and are forgotten.)")
        reply = ""
        with suppress(KeyboardInterrupt):
            for (piece,) in self._engine.stream_texts(request):
                print(plain(piece) if sys.stdout.isatty() else piece, end="", flush=True)
                reply += piece
        print("\n" if sys.stdin.isatty() else "", flush=True)
        if request.generations[0].is_complete and request.generations[0].finish_reason == "length":
            note(f"(The reply was cut off at {'--max-length' if room < self._max_new_tokens else '--max-new-tokens'}.)")
        self.turns = [*turns, {"role": "assistant", "content": reply}]

    def _fitted(self, turns: "list[Message]") -> "tuple[list[Message], int]":
        """The latest turns that leave room for a reply, and that room."""
        from blockloom.graphs.tokenizers import encode_chat

        engine = self._engine
        while True:
            room = engine.max_length - len(encode_chat(engine.tokenizer, self._opening + turns).ids)
            if len(turns) == 1 or room >= min(self._max_new_tokens, engine.max_length // 4):
                return turns, max(room, 1)
            turns = turns[2:]


def _read_message() -> str | None:
    """None at the end of the input. Ctrl-C drops what has been typed."""
    is_terminal, lines = sys.stdin.isatty(), list[str]()
    try:
        while (line := input(("... " if lines else ">>> ") if is_terminal else "")).endswith("\\"):
            lines.append(line[:-1])
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not {error.encoding} ({error.reason})") from None
    except (EOFError, KeyboardInterrupt) as end:
        if is_terminal:
            print()
        elif isinstance(end, KeyboardInterrupt):
            raise
        return "" if isinstance(end, KeyboardInterrupt) else "\n".join(lines) or None
    return "\n".join([*lines, line]).strip()
