"""Where the server listens, who may call it, and its limits."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from blockloom.common.arguments import require_count
from blockloom.common.errors import InputError

MAX_CHOICES = 128  # prompts times `n`, in one request
MAX_PROMPT_BYTES_PER_TOKEN = 32  # of `max_length`; a larger text is refused unread, since tokenising it takes seconds
MAX_TOP_LOGPROBS = 20
MAX_LOGPROBS = 2**20  # over all choices, with echoed prompts and alternatives
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 32, 256
MAX_SCHEMA_BYTES = 2**16


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str
    """What clients call the model."""
    host: str = "127.0.0.1"
    port: int = 8000
    """0 takes any free one."""
    api_key: str | None = field(default=None, repr=False)
    allow_no_key: bool = False
    """Listen beyond loopback with no API key."""
    allowed_origins: Sequence[str] = ()
    """The web origins whose pages may call the server, or `*` for all."""
    max_queue: int = 256
    """The choices that may wait for a slot."""
    max_body_bytes: int = 2 * 2**20
    client_timeout: float = 60.0
    """The seconds that a client may take to send its body, or may leave a stream unread."""
    stream_interval: float = 0.04
    """The least seconds between two writes to a stream. Tokens that come faster are sent together."""

    def __post_init__(self) -> None:
        require_count("port", self.port, minimum=0)
        require_count("max_queue", self.max_queue, minimum=0)
        require_count("max_body_bytes", self.max_body_bytes)
        if self.port > 65535:
            raise InputError(f"port must be at most 65535, not {self.port}")
        if not 0 < self.client_timeout <= 86400:
            raise InputError(f"client_timeout must be above 0 and at most 86,400 seconds, not {self.client_timeout}")
        if not 0 <= self.stream_interval <= 10:
            raise InputError(f"stream_interval must be from 0 to 10 seconds, not {self.stream_interval}")
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("the API key must be one or more printable ASCII characters, with no spaces")
        if isinstance(self.allowed_origins, str):
            raise InputError("allowed_origins must be a list of origins, not one string")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise InputError(f"{origin!r} is not an origin; write one as http://localhost:3000, with no path")
