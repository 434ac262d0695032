"""The server's answers, through OpenAI's own client and lm-eval's, against those of a plain engine."""

import json
from concurrent.futures import ThreadPoolExecutor
from string import ascii_letters
from typing import Literal

import httpx2
import openai
import pydantic
import pytest
import torch
from serving import serving
from texts import text_model

import blockloom as bl

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name the 海."}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has deprecated its own completions route


@pytest.fixture(scope="module")
def engine():
    return bl.Engine(text_model(), 4, 160, "eager", prefix_cache_bytes=0)


@pytest.fixture(scope="module")
def server(engine):
    with serving(bl.Engine(engine.model, 4, 160, "eager", speculate="lookup")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx2.Client(base_url=server.url, timeout=None, trust_env=False) as http:
        yield http


def test_health_and_models(client, http):
    assert http.get("/health").json() == {"status": "ok"}
    (model,) = client.models.list().data
    assert (model.id, model.max_model_len) == ("tiny", 160)
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        client.completions.create(model="other", prompt="a")
    assert http.post("/v1/embeddings").json()["error"]["message"] == "POST /v1/embeddings: Not Found"


def test_prompts_as_texts_and_as_ids(client, engine):
    texts = ["the sea", "a"]
    expected = engine.complete(texts, 12)
    ids = engine.tokenizer(texts)["input_ids"]
    for prompt, count in [(texts, 2), (ids, 2), (texts[0], 1), (ids[0], 1)]:
        answer = client.completions.create(prompt=prompt, **GREEDY)
        assert [(c.index, c.text, c.finish_reason) for c in answer.choices] == [
            (index, e.text, e.finish_reason) for index, e in enumerate(expected[:count])
        ]
        assert answer.usage.prompt_tokens == sum(e.prompt_tokens for e in expected[:count])
        assert answer.usage.completion_tokens == sum(e.completion_tokens for e in expected[:count])


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {"temperature": 1, "top_k": 0}),
        ({"temperature": 0.7, "top_p": 0.8}, {"temperature": 0.7, "top_p": 0.8, "top_k": 0}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"extra_body": {"top_k": 3, "repetition_penalty": 9}}, {"top_k": 3, "repetition_penalty": 9.0}),
        ({"extra_body": {"top_k": -1, "min_p": 0.4}}, {"top_k": 0, "min_p": 0.4}),
        (
            {"temperature": 0, "presence_penalty": 1, "frequency_penalty": -2, "logit_bias": {"70": 3}},
            {"presence_penalty": 1.0, "frequency_penalty": -2.0, "logit_bias": {70: 3}},
        ),
    ],
)
def test_sampling_seeds_penalties_and_n(client, engine, fields, options):
    answer = client.chat.completions.create(model="tiny", messages=CHAT, n=2, seed=5, max_completion_tokens=8, **fields)
    assert [choice.message.content for choice in answer.choices] == engine.generate([CHAT] * 2, 8, seed=5, **options)


@pytest.mark.parametrize("n", [1, 3])
def test_a_stream_adds_up_to_the_whole_answer(client, n):
    fields = {"model": "tiny", "messages": CHAT, "n": n, "seed": 1, "max_tokens": 12, "logprobs": True}
    whole = client.chat.completions.create(**fields)
    *chunks, last = client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[n > 1].delta.content, "clients time the first token by the first chunk"
        assert [c.delta.role for c in own] == ["assistant", *[None] * (len(own) - 1)]
        assert [c.finish_reason for c in own] == [*[None] * (len(own) - 1), choice.finish_reason]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        streamed = [entry.bytes for c in own if c.logprobs for entry in c.logprobs.content]
        assert streamed == [entry.bytes for entry in choice.logprobs.content]


def test_the_clients_stream_helper_puts_several_choices_together(client):
    def summary(choice):
        return choice.index, choice.message.content, [entry.bytes for entry in choice.logprobs.content]

    fields = {"model": "tiny", "messages": CHAT, "n": 6, "seed": 1, "max_tokens": 4, "logprobs": True}
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert list(map(summary, streamed.choices)) == list(map(summary, client.chat.completions.create(**fields).choices))


def test_offsets_allow_for_text_that_a_stream_holds_back(client, engine):
    only_the = {engine.tokenizer.convert_tokens_to_ids("the"): 100}
    fields = GREEDY | {"prompt": "a", "max_tokens": 4, "logit_bias": only_the, "logprobs": 0, "stop": "e!"}
    pieces = [chunk.choices[0] for chunk in client.completions.create(**fields, stream=True)]
    assert [piece.text for piece in pieces[:2]] == ["th", "eth"]
    assert [offset for piece in pieces if piece.logprobs for offset in piece.logprobs.text_offset] == [0, 3, 6, 9]


def test_what_load_generators_send(http, engine):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        CHAT[1] | {"name": None, "tool_calls": None},
    ]
    idle = {"stop": None, "n": None, "tools": [], "tool_choice": "none", "user": "x", "audio": None}
    end = engine.tokenizer.eos_token_id
    fields = {"ignore_eos": True, "logit_bias": {end: 100}, "return_token_ids": True, "stream": True}
    answer = http.post("/v1/chat/completions", json=GREEDY | idle | fields | {"messages": messages})
    assert answer.headers["content-type"].startswith("text/event-stream")
    event, done, nothing = answer.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert json.loads(event.removeprefix("data: "))["choices"][0]["token_ids"] == [end] * 12
    answer = http.post("/v1/chat/completions", json=GREEDY | {"messages": messages})
    assert answer.json()["choices"][0]["message"]["content"] == engine.generate(CHAT, 12)


def test_template_options(client, engine):
    begun = [*CHAT, {"role": "assistant", "content": "It is"}]
    for extra, options in [
        ({}, {"add_generation_prompt": True}),
        ({"continue_final_message": True}, {}),
        (
            {"chat_template_kwargs": {"mood": "!"}},
            {"add_generation_prompt": True, "chat_template_kwargs": {"mood": "!"}},
        ),
    ]:
        answer = client.chat.completions.create(messages=begun, extra_body=extra, **GREEDY)
        (expected,) = engine.complete(begun, 12, **options)
        assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (
            expected.text,
            expected.prompt_tokens,
        )


def test_a_stop_string_counts_only_within_the_reply(client, engine):
    only_b = {"logit_bias": {engine.tokenizer.convert_tokens_to_ids("b"): 100}} | GREEDY
    assert client.completions.create(prompt="a", stop="ab", **only_b).choices[0].text == "b" * 12
    answer = client.completions.create(prompt="ab", stop=["", "bbb"], **only_b)
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("", "stop", 3)


def test_default_lengths(client):
    endless = {"model": "tiny", "extra_body": {"ignore_eos": True}}
    assert client.completions.create(prompt="a", **endless).usage.completion_tokens == 16
    long = [{"role": "user", "content": "x" * 135}]
    assert client.chat.completions.create(messages=long, **endless).usage.total_tokens == 160


def test_a_second_turn_reports_cached_tokens(client):
    first = [{"role": "user", "content": "A question that no other test asks."}]
    answer = client.chat.completions.create(messages=first, n=2, **GREEDY)
    assert answer.usage.prompt_tokens_details.cached_tokens < len("user: A ")
    second = [*first, answer.choices[0].message, {"role": "user", "content": "More."}]
    usage = client.chat.completions.create(messages=second, **GREEDY).usage
    assert answer.usage.prompt_tokens - 2 <= usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens
    usage = client.chat.completions.create(messages=second, extra_body={"cache_prompt": False}, **GREEDY).usage
    assert usage.prompt_tokens_details.cached_tokens == 0


def test_chat_logprobs(client, engine):
    (expected,) = engine.complete(CHAT, 12, logprobs=3)
    (choice,) = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=3, **GREEDY).choices
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs)
    for entry, top in zip(entries, expected.top_logprobs, strict=True):
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(list(top.values()))
    texts = (bytes(entry.bytes) for entry in entries if not entry.token.startswith(("<[", "<end")))
    assert b"".join(texts).decode(errors="replace") == choice.message.content


@pytest.mark.parametrize(("new_tokens", "stream"), [(0, False), (3, False), (0, True), (3, True)])
def test_echo_scores_the_prompt(client, engine, new_tokens, stream):
    prompt, only_b = "the é is long enough to share", {engine.tokenizer.convert_tokens_to_ids("b"): 100}
    fields = GREEDY | {"max_tokens": new_tokens, "logit_bias": only_b, "echo": True, "logprobs": 2, "stream": stream}
    answer = client.completions.create(prompt=prompt, **fields)
    pieces = [chunk.choices[0] for chunk in answer] if stream else answer.choices

    def joined(name):
        return [item for piece in pieces if piece.logprobs for item in getattr(piece.logprobs, name)]

    text = prompt + "b" * new_tokens
    ids = torch.tensor(engine.tokenizer(text)["input_ids"])
    expected = engine.model(ids[None]).logits[0, :-1].detach().log_softmax(-1)
    assert "".join(piece.text for piece in pieces) == text
    assert joined("tokens")[:5] == ["the", " ", "bytes:\\xc3", "bytes:\\xa9", " "]
    assert joined("text_offset")[:3] + joined("text_offset")[4:] == [0, 3, 4, *range(5, len(text))]
    assert joined("token_logprobs")[0] is joined("top_logprobs")[0] is None
    assert joined("token_logprobs")[1:] == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), rel=1e-6)
    best = [list(top.values())[:2] for top in joined("top_logprobs")[1:]]
    assert torch.allclose(torch.tensor(best).double(), expected.topk(2).values)


def test_response_format(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        legs: list[Literal[1, 12]] = pydantic.Field(min_length=5, max_length=6)  # repeats, for speculation to draft

    answer = client.chat.completions.parse(model="tiny", messages=CHAT, response_format=Pet, n=3, seed=0)
    assert all(isinstance(choice.message.parsed, Pet) for choice in answer.choices)
    answer = client.chat.completions.create(messages=CHAT, response_format={"type": "json_object"}, **GREEDY)
    assert answer.choices[0].message.content.startswith("{")


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


REFUSALS = [
    ({"tools": [{"type": "function"}]}, "tools is not implemented"),
    ({"typical_p": 0.5}, "typical_p is not implemented"),
    ({"prompt": "a", "best_of": 3}, "best_of is not implemented"),
    ({"prompt": "a", "suffix": "b"}, "suffix is not implemented"),
    ({"messages": []}, "messages: "),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not of type 'text'"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role: "),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template cannot be set"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs: "),
    ({"temperature": "1"}, "temperature: "),
    ({"n": 129}, "n: "),
    ({"prompt": ["a"] * 65, "n": 2}, "128 choices"),
    ({"stop": ["a"] * 33}, "stop: "),
    ({"logit_bias": {"9999": 1}}, "not a token id"),
    ({"max_tokens": 150}, "maximum context length is 160"),
    ({"prompt": "x" * 160}, "maximum context length is 160"),
    ({"prompt": "x" * 2**20}, "bytes, and may have 5,120"),
    ({"chat_template_kwargs": {"mood": "x" * 2**20}}, "bytes, and may have 5,120"),
    ({"prompt": ""}, "is empty"),
    ({"prompt": [1, 9999]}, "holds 9999"),
    ({"prompt": [1, 2, -1]}, "prompt.0.2: Input should be greater"),
    (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
    (schema_format({"description": "x" * 2**16}), "65,536 bytes"),
    ({"response_format": {"type": "json_schema"}}, "go together"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_refusals_name_their_cause_and_harm_no_other_request(client, http, engine, stream):
    with ThreadPoolExecutor(1) as pool:
        good = pool.submit(client.completions.create, prompt="a", **GREEDY | {"max_tokens": 40})
        for fields, message in REFUSALS:
            path, prompt = ("completions", {}) if "prompt" in fields else ("chat/completions", {"messages": CHAT})
            answer = http.post(f"/v1/{path}", json=prompt | fields | {"stream": stream})
            assert answer.status_code == 400, fields
            assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
            assert message in answer.json()["error"]["message"]
        for content in (b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"temperature": NaN}', b"[" * 5000):
            assert http.post("/v1/completions", content=content).status_code == 400
        assert good.result().choices[0].text == engine.generate("a", 40)


@pytest.mark.slow
def test_lm_eval_gets_the_engines_answers(server, engine, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    engine.tokenizer.save_pretrained(tmp_path)
    address = f"{server.url}/v1/completions"
    remote = LocalCompletionsAPI(address, "huggingface", model="tiny", tokenizer=str(tmp_path), batch_size=2)

    def ask(kind, *arguments):
        return getattr(remote, kind)([Instance(kind, {}, each, 0) for each in arguments])

    context = next(
        text for text in (f"Question {c}" for c in ascii_letters) if engine.generate(text, 1) in list("bcdfg0456789")
    )
    texts = [" the sea", " 海", engine.generate(context, 1)]
    scores = engine.score(texts, context)
    answers = ask("loglikelihood", *((context, text) for text in texts))
    assert [total for total, _ in answers] == pytest.approx(scores.log_likelihoods.tolist(), rel=1e-6)
    assert [is_greedy for _, is_greedy in answers] == scores.is_greedy.tolist() == [False, False, True]
    generated = ask("generate_until", (context, {"until": ["\n\n"], "max_gen_toks": 12}))
    assert generated == [engine.generate(context, 12, stop_strings="\n\n")]
