"""`serve`: a model behind OpenAI's HTTP API."""

import gc
import signal
from contextlib import suppress
from types import FrameType
from typing import Annotated

from typer import Option

from blockloom.specs import load_spec

from . import options
from .loading import drop_unimplemented, fitting_tokenizer, load_model
from .output import note


def serve(
    source: options.Source,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free one.")] = 8000,
    model_name: Annotated[str | None, Option(help="What clients call the model; SOURCE by default.")] = None,
    api_key: Annotated[
        str | None,
        Option(envvar="BLOCKLOOM_API_KEY", help="The key that clients must send. The variable keeps it out of `ps`."),
    ] = None,
    allow_no_key: Annotated[
        bool, Option("--allow-no-key", help="Let anyone who can reach the address use the model.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None, Option(help="Let web pages from this origin, or * for all, call the server. Repeatable.")
    ] = None,
    max_batch_size: Annotated[int, Option(min=1, help="The slots: how many replies are computed at once.")] = 8,
    max_length: options.MaxLength = 4096,
    max_queue: Annotated[int, Option(help="How many replies may wait for a slot.")] = 256,
    max_body_bytes: Annotated[int, Option(help="The size of the largest request.")] = 2 * 2**20,
    client_timeout: Annotated[float, Option(help="The seconds that a client may take to send or to read.")] = 60,
    stream_interval: Annotated[
        float, Option(help="The least seconds between two writes to a stream; 0 sends each token at once.")
    ] = 0.04,
    prefix_cache_bytes: Annotated[
        int | None, Option(parser=options.size, help="Memory for saved prefixes, such as 2GB; 0 for no reuse.")
    ] = None,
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
    """Serve a model through OpenAI's API: completions and chat completions, whole and streamed."""
    load_spec(source, revision=revision)  # a bad source fails here, before torch is imported
    where = options.placement(device, 1, 1, device_map, max_memory)

    from blockloom.engine import Engine
    from blockloom.server import Server, Settings

    settings = Settings(
        model_name=model_name or source,
        host=host,
        port=port,
        api_key=api_key,
        allow_no_key=allow_no_key,
        allowed_origins=allow_origin or (),
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        client_timeout=client_timeout,
        stream_interval=stream_interval,
    )
    with Server(settings, note) as server:

        def stop(number: int, frame: FrameType | None) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            server.stop()
            with suppress(RuntimeError):  # the signal came in the middle of another write to stderr
                note("Stopping when the running requests have ended. Ctrl-C stops at once.")

        def on_ready() -> None:
            gc.collect()
            gc.freeze()  # or each full collection would hold up every stream while it visits torch's objects
            signal.signal(signal.SIGTERM, stop)
            signal.signal(signal.SIGINT, stop)
            note(f"Serving {settings.model_name} at {server.url}/v1")

        note(f"Listening at {server.url}; loading {source}")
        backend = options.set_up(backend, device, threads)
        model = load_model(source, sets, dtype, quantize, revision, **where)
        drop_unimplemented(model, plain_decoding, may_sample=True)
        engine = Engine(
            model,
            max_batch_size,
            max_length,
            backend,
            tokenizer=fitting_tokenizer(model, tokenizer),
            prefix_cache_bytes=prefix_cache_bytes,
            speculate=speculate,
            progress=note,
        )
        server.run(engine, on_ready)
