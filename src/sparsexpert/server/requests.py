"""The bodies of requests and the errors, as OpenAI's published specification has them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from sparsexpert.data.records import Chat, Message

#: Parameters that are not implemented, with the values at which they ask for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "store": [False],
    "include_obfuscation": [False],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    """A refusal, with its HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, kind = status, _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _text_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _text_as_list(value)


def _parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class _Object(BaseModel):
    """A JSON object in which null is the same as leaving a field out, and unknown fields are errors."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value not in (None, *_NEUTRAL.get(name, ()))}


class _StreamOptions(_Object):
    include_usage: bool = False


class _Part(_Object):
    type: Literal["text"]
    text: str


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], BeforeValidator(_parts)]


class Body(_Object):
    """What both endpoints take."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=128)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=4), BeforeValidator(_text_as_list)
    ] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    #: These only name the caller.
    user: str = ""
    safety_identifier: str = ""


class CompletionBody(Body):
    """The body of /v1/completions."""

    prompt: Annotated[list[str | list[int]], Field(min_length=1), BeforeValidator(_prompts)]
    max_tokens: int = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)
    #: Not OpenAI's: continue the prompt as it is, without the expert's prompt format.
    raw: bool = False


class ChatBody(Body):
    """The body of /v1/chat/completions."""

    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @model_validator(mode="after")
    def _is_consistent(self) -> ChatBody:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        if self.messages[-1].role != "user":
            raise ValueError("the last message must be the user's")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self

    @property
    def chat(self) -> Chat:
        """The messages."""
        turns = ((m.role.replace("developer", "system"), "\n".join(p.text for p in m.content)) for m in self.messages)
        return Chat(tuple(Message(*turn) for turn in turns))


def parse_body[B: Body](kind: type[B], content: bytes) -> B:
    """Return a request's body, or raise its first fault."""
    try:
        return kind.model_validate(from_json(content, allow_inf_nan=False))
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON in UTF-8 ({error}).") from None
    param = ".".join(map(str, fault["loc"]))[:200] or None
    if fault["type"] == "extra_forbidden":
        raise ApiError(400, f"This server does not support {param}; leave it out.", "unsupported_parameter", param)
    raise ApiError(400, f"{param or 'The body'}: {fault['msg'].removeprefix('Value error, ')}.", "invalid_value", param)
