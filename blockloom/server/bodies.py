"""The bodies of requests: OpenAI's fields, and a few that vLLM and llama.cpp have made usual. Null means absent."""

import json
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, Field, JsonValue, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from .errors import ApiError
from .settings import MAX_CHOICES, MAX_SCHEMA_BYTES, MAX_STOP_LENGTH, MAX_STOP_STRINGS, MAX_TOP_LOGPROBS

_T = TypeVar("_T")
_List = Annotated[list[_T], Field(fail_fast=True)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Bias = dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], Annotated[float, Field(ge=-100, le=100)]]

_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# Fields that are not implemented, with the values that ask for nothing.
_SWITCHED_OFF: dict[str, list[JsonValue]] = {
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "suffix": [""],
    "best_of": [1],
}
# A client's template variables must not pass for these arguments of `apply_chat_template`. One is a program to run.
_TEMPLATE_ARGUMENTS = {
    *("chat_template", "conversation", "messages", "tools", "documents", "tokenizer", "tokenizer_kwargs"),
    *("add_generation_prompt", "continue_final_message", "truncation", "max_length"),
}


class _Part(BaseModel, strict=True, extra="forbid"):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: object) -> object:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(_Part, extra="ignore"):
    include_usage: bool = False


class NamedSchema(_Part):
    name: str = ""
    description: str = ""
    strict: bool = True  # every schema is enforced
    schema_: dict[str, JsonValue] = Field(alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        if len(json.dumps(self.enforced_schema, separators=(",", ":"))) > MAX_SCHEMA_BYTES:
            raise ValueError(f"a schema may have at most {MAX_SCHEMA_BYTES:,} bytes")
        return self

    @property
    def enforced_schema(self) -> dict[str, JsonValue] | None:
        if self.json_schema is not None:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class Body(_Part):
    """What both routes take."""

    model: str | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    seed: int | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: _Bias | None = None
    stop: Annotated[_List[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOP_STRINGS)] = []
    response_format: ResponseFormat = ResponseFormat()

    # Beyond OpenAI's.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: _Count | None = None
    ignore_eos: bool = False
    cache_prompt: bool = True
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class CompletionBody(Body):
    prompt: Annotated[_List[str | _List[_Count]], Field(min_length=1, max_length=MAX_CHOICES)]
    echo: bool = False
    logprobs: _TopLogprobs | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_batch(cls, value: object) -> object:
        is_ids = isinstance(value, list) and value and isinstance(value[0], int)
        return [value] if is_ids or isinstance(value, str) else value


class ChatMessage(_Part, extra="allow"):
    """Any other fields, such as `name`, go to the chat template."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[dict[str, JsonValue]] | None = None


class ChatBody(Body):
    messages: Annotated[_List[ChatMessage], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0

    # Beyond OpenAI's.
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, JsonValue] = {}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved := variables.keys() & _TEMPLATE_ARGUMENTS:
            raise ValueError(f"{min(reserved)} cannot be set here")
        return variables


_B = TypeVar("_B", bound=Body)


def parse_body(kind: type[_B], content: bytes) -> _B:
    try:
        data = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise ApiError(400, "the body must be a JSON object")
    for name, value in data.items():
        is_known = name in kind.model_fields or name in _WITHOUT_EFFECT
        if not is_known and value is not None and value not in _SWITCHED_OFF.get(name, []):
            message = f"{name:.100} is not implemented on this route, and ignoring it might change the output"
            raise ApiError(400, message, name[:100], "unsupported_parameter")
    try:
        return kind.model_validate({name: data[name] for name in kind.model_fields if name in data})
    except ValidationError as error:
        # Where a field takes a string or a list, each has an error. That of the type which was sent lies deepest.
        problem = max(error.errors(include_url=False, include_input=False), key=lambda each: len(each["loc"]))
        place = ".".join(part for part in map(str, problem["loc"]) if part != "str" and not part.startswith("list["))
        message = f"{place:.200}: {problem['msg'].removeprefix('Value error, ')}"
        raise ApiError(400, message, str(problem["loc"][0])) from None
