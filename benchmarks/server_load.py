"""`blockloom serve` under mixed load: `python benchmarks/server_load.py`.

32 clients send 2,000 different requests to a tiny hybrid, and abandon a tenth of them. Every other answer must equal
that of a second engine, which runs each request alone and reuses nothing. It also fails if the server's memory grows,
if the server compiles after it has said that it is ready, or if SIGTERM does not end it cleanly.
"""

import argparse
import asyncio
import json
import random
import re
import string
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
import numpy as np
import psutil

import blockloom as bl
from blockloom.testing import randomize
from blockloom.training.text import byte_tokenizer

SPEC = {
    "vocab_size": 257,
    "hidden_size": 64,
    "num_layers": 2,
    "blocks": {"ssm": {"kind": "mamba"}, "attn": {"kind": "attention", "num_heads": 4, "rope": True}},
    "schedule": {"mixer": [{"pattern": ["ssm", "attn"]}]},
    "head": {"tied": False},
}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: "
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 4}
MAX_LENGTH, PREFIX_BYTES = 512, 2**22
MOST_GROWTH = 2**23  # bytes, from the end of the first quarter of the requests to the end of the last
TOLERANCE = 1e-3  # for log-probabilities


@dataclass
class Case:
    """A request, with the options that ask an engine for the same."""

    kind: str
    prompt: str | list[dict[str, str]]
    body: dict[str, object]
    options: dict[str, object]
    texts: dict[int, str] = field(default_factory=dict)
    logprobs: dict[int, list[float]] = field(default_factory=dict)
    finish_reasons: dict[int, str] = field(default_factory=dict)

    def take(self, choice: dict) -> None:
        """Add a choice of a whole answer or of an event."""
        index, scores = choice["index"], choice["logprobs"] or {}
        text = choice["text"] if "text" in choice else (choice.get("message") or choice["delta"]).get("content", "")
        logprobs = scores.get("token_logprobs") or [entry["logprob"] for entry in scores.get("content", ())]
        self.texts[index] = self.texts.get(index, "") + text
        self.logprobs[index] = self.logprobs.get(index, []) + logprobs
        self.finish_reasons[index] = choice["finish_reason"]


def new_case(number: int) -> Case:
    draw = random.Random(number)
    preamble = f"You are helper number {draw.randrange(5)}."  # for requests to share
    question = "".join(draw.choices(string.ascii_lowercase + " é海", k=draw.randint(1, 120)))
    is_chat = draw.random() < 0.5
    chat = [{"role": "system", "content": preamble}, {"role": "user", "content": question}]
    prompt = chat if is_chat else preamble + question
    options: dict[str, object] = {"temperature": 0}
    if draw.random() < 0.5:
        options = {"temperature": 0.8, "top_k": draw.choice([5, 40]), "seed": number}
    if draw.random() < 0.2:
        options["frequency_penalty"] = 0.5
    body = options | {"messages" if is_chat else "prompt": prompt, "max_tokens": draw.randint(1, 40)}
    body["stream"] = draw.random() < 0.5

    kind = "abandoned" if number % 10 == 0 else draw.choice(["plain", "n", "stop", "schema", "logprobs", "invalid"])
    if kind == "abandoned":
        body |= {"max_tokens": 200, "ignore_eos": True}
    elif kind == "n":
        body["n"] = 3
    elif kind == "stop":
        body["stop"] = options["stop_strings"] = draw.sample(string.ascii_uppercase, 8)
    elif kind == "schema":
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
        options["json_schema"] = SCHEMA
    elif kind == "logprobs":
        body |= {"logprobs": True} if is_chat else {"logprobs": 2, "echo": True}
    elif kind == "invalid":
        body |= draw.choice([{"max_tokens": MAX_LENGTH}, {"best_of": 2}, {"logit_bias": {"999": 1}}])
    return Case(kind, prompt, body, options)


async def send(client: httpx2.AsyncClient, case: Case) -> None:
    path = "/chat/completions" if "messages" in case.body else "/completions"
    if case.kind == "abandoned" and not case.body["stream"]:
        with suppress(httpx2.ReadTimeout):
            await client.post(path, json=case.body, timeout=httpx2.Timeout(None, read=0.02))
        return
    async with client.stream("POST", path, json=case.body) as answer:
        if answer.status_code != (400 if case.kind == "invalid" else 200):
            raise SystemExit(f"status {answer.status_code} for {case.body}")
        async for line in answer.aiter_lines():
            if case.kind == "abandoned":
                return
            if line and line != "data: [DONE]" and case.kind != "invalid":
                for choice in json.loads(line.removeprefix("data: "))["choices"]:
                    case.take(choice)


async def send_all(url: str, cases: list[Case], clients: int, server: psutil.Process) -> list[int]:
    """Returns the server's memory after each eighth of the requests."""
    remaining, memory = iter(enumerate(cases, 1)), []

    async def one_client() -> None:
        async with httpx2.AsyncClient(base_url=url, timeout=None, trust_env=False) as client:
            for number, case in remaining:
                await send(client, case)
                if number % (len(cases) // 8) == 0:
                    memory.append(server.memory_info().rss)

    await asyncio.gather(*(one_client() for _ in range(clients)))
    return memory


def is_right(engine: bl.Engine, case: Case) -> bool:
    results = engine.complete([case.prompt] * case.body.get("n", 1), case.body["max_tokens"], **case.options)
    if len(case.texts) != len(results):
        return False
    for index, result in enumerate(results):
        text, logprobs, got = result.text, result.logprobs if case.kind == "logprobs" else [], case.logprobs[index]
        if case.body.get("echo"):
            text, logprobs, got = case.prompt + text, engine.score(case.prompt).logprobs[0].tolist() + logprobs, got[1:]
        if (case.texts[index], case.finish_reasons[index], len(got)) != (text, result.finish_reason, len(logprobs)):
            return False
        if not np.allclose(got, logprobs, rtol=0, atol=TOLERANCE):
            return False
    return True


def serve_all(folder: Path, cases: list[Case], clients: int, options: list[str]) -> list[int]:
    """Start a server, send it the requests, and stop it. Returns its memory along the way."""
    sizes = f"--port 0 --max-length {MAX_LENGTH} --prefix-cache-bytes {PREFIX_BYTES}".split()
    command, log = [sys.executable, "-m", "blockloom", "serve", folder / "model", *sizes, *options], folder / "log"
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as server:
        try:
            while not (ready := re.search(r"Serving .* at (\S+)\n", log.read_text())):
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.2)
            memory = asyncio.run(send_all(ready[1], cases, clients, psutil.Process(server.pid)))
        finally:
            server.terminate()
    later = log.read_text()[ready.end() :]
    print(f"the server saw {later.count(' abandoned ')} requests abandoned before their end")
    if server.returncode or "Compiling" in later or "Error" in later:
        raise SystemExit(f"the server ended with status {server.returncode}, and wrote:\n{later}")
    return memory


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options, such as --speculate, go to the server."
    )
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    arguments, server_options = parser.parse_known_args()
    model, tokenizer = randomize(bl.build(SPEC)), byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = TEMPLATE
    model.set_tokenizer(tokenizer)
    cases = list(map(new_case, range(arguments.requests)))
    with TemporaryDirectory() as folder:
        bl.save(model, Path(folder, "model"))
        memory = serve_all(Path(folder), cases, arguments.clients, server_options)

    engine = bl.Engine(model, 1, MAX_LENGTH, "inductor", prefix_cache_bytes=0)
    answered = [case for case in cases if case.kind not in ("abandoned", "invalid")]
    wrong = [case for case in answered if not is_right(engine, case)]
    print(f"requests: {dict(Counter(case.kind for case in cases))}")
    print(f"{len(answered) - len(wrong)} of {len(answered)} answers are right")
    print("MiB after each eighth of the requests:", *(f"{size / 2**20:.1f}" for size in memory))
    if wrong:
        raise SystemExit(f"the first wrong answer: {wrong[0]}")
    if memory[-1] - memory[1] > MOST_GROWTH:
        raise SystemExit("the server's memory grew")


if __name__ == "__main__":
    main()
