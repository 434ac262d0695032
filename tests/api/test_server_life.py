"""The server's access rules and limits, clients that go away, faults, and how it starts and stops."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest
import torch
from serving import serving, wait_until
from texts import text_model
from tiny import runner_of

import blockloom as bl
from blockloom.compile import regions
from blockloom.server import Server, Settings, job, preparing, responses

SECRET = "a private prompt"
SHORT = {"prompt": SECRET, "max_tokens": 4, "temperature": 0}
LONG = SHORT | {"max_tokens": 20_000, "ignore_eos": True}
PAGE = {"Origin": "http://localhost:3000"}


@pytest.fixture(scope="module")
def model():
    return text_model(torch.float32)


@pytest.fixture
def engine(model):
    return bl.Engine(model, 1, 20_100, "eager")


@contextmanager
def connected(engine, log=lambda line: None, **settings):
    with serving(engine, log, **settings) as server, client_of(server.url) as client:
        yield server, client


def client_of(url):
    return httpx2.Client(base_url=url, timeout=None, trust_env=False)


def complete(client, fields=SHORT, **headers):
    return client.post("/v1/completions", json=fields, headers=headers)


def send_only(server, fields):
    """A connection with a small buffer, on which a request has been sent and nothing read."""
    url = httpx2.URL(server.url)
    connection = http.client.HTTPConnection(url.host, url.port)
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.sock.connect((url.host, url.port))
    connection.request("POST", "/v1/completions", json.dumps(fields))
    return connection


def running(engine):
    return [sequence for sequence in list(engine._core.sequences) if sequence.has_started]


def test_an_address_beyond_loopback_needs_a_key():
    with pytest.raises(bl.InputError, match="--allow-no-key"), Server(Settings(model_name="m", host="0.0.0.0", port=0)):
        pass
    with pytest.raises(bl.InputError, match="API key must be"):
        Settings(model_name="m", api_key="")


def test_it_answers_503_until_it_is_ready_and_a_taken_port_is_named():
    with Server(Settings(model_name="m", port=0)) as server, client_of(server.url) as client:
        assert server.url.startswith("http://127.0.0.1:")
        assert client.get("/health").status_code == client.get("/v1/models").status_code == 503
        assert complete(client).json()["error"]["code"] == "loading"
        taken = Settings(model_name="m", port=client.base_url.port)
        with pytest.raises(bl.InputError, match="already in use"), Server(taken):
            pass


def test_a_default_engine_stops_putting_off_its_compilation_before_the_server_is_ready(model, monkeypatch):
    class Compiles(Exception):
        pass

    def compile_region(*arguments):
        raise Compiles

    monkeypatch.setattr(regions, "has_compiler", lambda: True)
    monkeypatch.setattr(regions.Region, "_run_traced", compile_region)
    engine = bl.Engine(model, 1, 16)
    engine.generate("a", 2)
    with Server(Settings(model_name="m", port=0)) as server, pytest.raises(Compiles):
        server.run(engine, lambda: pytest.fail("ready, though nothing has compiled"))


def test_web_pages_and_large_bodies_are_refused_and_prompts_are_not_logged(engine):
    lines = []
    with connected(engine, lines.append, max_body_bytes=500) as (_, client):
        assert complete(client, **PAGE).status_code == complete(client, Origin="null").status_code == 403
        preflight = client.options("/v1/completions", headers=PAGE | {"Access-Control-Request-Method": "POST"})
        assert "access-control-allow-origin" not in preflight.headers
        assert client.get("/v1/models", headers={"Host": "rebound.test"}).status_code == 403
        assert client.get("/v1/models", headers={"Host": "[::1]:80"}).status_code == 200
        assert complete(client, {"prompt": SECRET * 40}).status_code == 413
        assert client.post("/v1/completions", content=iter([b" " * 300] * 2)).status_code == 413  # with no length
        assert complete(client, SHORT | {SECRET: 1}).status_code == 400
        assert complete(client).status_code == 200
    wait_until(lambda: len(lines) == 4)
    assert lines[-1].endswith(" prompt tokens (0 cached), 4 new")
    assert SECRET not in "".join(lines)


def test_log_probabilities_are_limited(engine, monkeypatch):
    with connected(engine) as (_, client):
        monkeypatch.setattr(preparing, "MAX_LOGPROBS", 60)
        chat = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True, "n": 2}
        chat |= {"logprobs": True, "top_logprobs": 9}
        assert client.post("/v1/chat/completions", json=chat).json()["usage"]["completion_tokens"] == 6
        assert "not 80" in client.post("/v1/chat/completions", json=chat | {"max_tokens": 4}).text
        fields = {"prompt": [[1, 2], [3]], "max_tokens": 3, "logprobs": 9}
        assert complete(client, fields).status_code == 200
        assert "not 90" in complete(client, fields | {"echo": True}).text


def test_a_key_and_an_allowed_origin(engine):
    with connected(engine, api_key="sesame", allowed_origins=[PAGE["Origin"]]) as (_, client):
        key = {"Authorization": "Bearer sesame"}
        assert client.get("/health").status_code == 200
        assert client.get("/v1/models").status_code == complete(client, Authorization="Bearer x").status_code == 401
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        assert client.options("/v1/completions", headers=PAGE | asked).status_code == 200
        answer = complete(client, **key, **PAGE, Host="proxied.test")
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, PAGE["Origin"])
        assert complete(client, **key, Origin="http://localhost:3001").status_code == 403


def test_a_full_queue_refuses_and_a_disconnection_frees_the_slot(engine):
    with connected(engine, max_queue=0) as (server, client):
        assert complete(client, SHORT | {"n": 2}).status_code == 400  # it could never fit
        for stream in (False, True):
            connection = send_only(server, LONG | {"stream": stream})
            wait_until(lambda: running(engine))
            (generation,) = running(engine)
            refusal = complete(client)
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
            connection.close()
            wait_until(lambda: not running(engine))
            assert len(generation.new_tokens) < LONG["max_tokens"]
            assert complete(client).status_code == 200
            wait_until(lambda: not running(engine))


def test_a_client_that_stops_reading_gives_up_its_slot_and_can_go_on(engine, monkeypatch):
    monkeypatch.setattr(job, "_READ_AHEAD", 4)
    only_b = {"logit_bias": {engine.tokenizer.convert_tokens_to_ids("b"): 100}}
    fields = LONG | only_b | {"stream": True, "logprobs": 20, "max_tokens": 400}
    with connected(engine) as (server, client):
        connection = send_only(server, fields)
        wait_until(lambda: running(engine))
        (generation,) = running(engine)
        wait_until(lambda: complete(client).status_code == 200 and generation.swapped_out is not None)
        *events, done, _ = connection.getresponse().read().decode().split("\n\n")
        assert done == "data: [DONE]"
        assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events) == "b" * 400


def test_quick_tokens_are_written_together_but_the_first_goes_at_once(engine, monkeypatch):
    monkeypatch.setattr(job, "_READ_AHEAD", 16)  # a stream that has paused must not wait for the interval
    only_b = {"logit_bias": {engine.tokenizer.convert_tokens_to_ids("b"): 100}}
    with connected(engine, stream_interval=10) as (server, client):
        complete(client, SHORT | {"stream": True})  # this begins an interval
        go_on, decode = threading.Event(), runner_of(engine).decode
        monkeypatch.setattr(runner_of(engine), "decode", lambda *arguments: go_on.wait() and decode(*arguments))
        writes, events = [], responses.Writer.events
        monkeypatch.setattr(responses.Writer, "events", lambda writer: writes.append(1) or events(writer))
        connection = send_only(server, LONG | only_b | {"stream": True, "max_tokens": 40})
        try:
            wait_until(lambda: writes)
        finally:
            go_on.set()
        assert connection.getresponse().read().count(b'"text":"b"') == 40
        assert len(writes) < 10


def test_clients_that_stall_for_too_long_are_dropped(engine):
    lines = []
    with connected(engine, lines.append, client_timeout=0.1) as (server, client):
        connection = send_only(server, LONG | {"stream": True, "logprobs": 20})
        wait_until(lambda: lines and not running(engine))
        assert "abandoned" in lines[0]
        connection.close()
        connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
        connection.request("POST", "/v1/completions", "{", {"Content-Length": "50"})
        assert connection.getresponse().status == 408
        connection.close()


def test_a_fault_ends_its_request_and_the_server_goes_on(engine, monkeypatch):
    def fail(*arguments):
        raise RuntimeError(SECRET)

    lines = []
    with connected(engine, lines.append) as (_, client):
        expected = complete(client).json()["choices"]
        for owner, name in [(runner_of(engine), "decode"), (engine._core.scheduler, "schedule")]:
            with monkeypatch.context() as patch:
                patch.setattr(owner, name, fail)
                assert complete(client).json()["error"]["type"] == "server_error"
            assert complete(client).json()["choices"] == expected
        with client.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as answer:
            monkeypatch.setattr(runner_of(engine), "decode", fail)
            *_, error, done, _ = answer.read().decode().split("\n\n")
        assert (json.loads(error[6:])["error"]["type"], done) == ("server_error", "data: [DONE]")
    assert "RuntimeError" in "".join(lines)
    assert SECRET not in "".join(lines)


def test_stopping_lets_accepted_requests_end(engine, monkeypatch):
    with connected(engine) as (server, client), ThreadPoolExecutor(2) as pool:
        go_on, decode = threading.Event(), runner_of(engine).decode
        monkeypatch.setattr(runner_of(engine), "decode", lambda *arguments: go_on.wait() and decode(*arguments))
        answers = [pool.submit(complete, client, SHORT | {"ignore_eos": True}) for _ in range(2)]  # one must wait
        wait_until(lambda: server._service.places == 2)
        server.stop()
        try:
            assert client.get("/health").status_code == complete(client).status_code == 503
        finally:
            go_on.set()
        assert [answer.result().json()["usage"]["completion_tokens"] for answer in answers] == [4, 4]


@pytest.mark.slow
def test_the_command_serves_and_sigterm_lets_a_stream_end(model, tmp_path):
    bl.save(model, tmp_path)
    command = [sys.executable, "-m", "blockloom", "serve", tmp_path, "--port", "0", "--backend", "eager"]
    command += ["--prefix-cache-bytes", "1.5MB"]
    environment = os.environ | {"BLOCKLOOM_API_KEY": "sesame", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving")).split()[-1]
            fields, key = LONG | {"max_tokens": 200, "stream": True}, {"Authorization": "Bearer sesame"}
            with client_of(url) as client:
                assert client.get("/models").status_code == 401
                with client.stream("POST", "/completions", json=fields, headers=key) as answer:
                    process.send_signal(signal.SIGTERM)
                    assert answer.read().endswith(b'"finish_reason":"length"}]}\n\ndata: [DONE]\n\n')
            assert process.wait() == 0
            assert SECRET not in process.stderr.read()
        finally:
            process.kill()
