"""What a client may ask for, and how it is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from covey.data.messages import as_slot, is_slot, slots_in, text_in
from covey.trace import Message

MODEL = "policy"
MOST_BYTES = 4 << 20  # beside its pictures: about a million tokens
MOST_BYTES_WITH_PICTURES = 128 << 20
MOST_DEPTH = 64
# They ask a provider for bookkeeping, and change no answer.
_BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "include_obfuscation"}
_BOOKKEEPING |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}


class Refusal(Exception):
    """A request that gets an error instead of an answer. It does the episode no harm."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class TooLong(Refusal):
    """The messages leave the model no room to answer."""


def wrong_key() -> Refusal:
    return Refusal("This API key belongs to no episode that is under way.", "invalid_api_key", status=401)


def too_large() -> Refusal:
    message = (
        f"A request may have at most {MOST_BYTES >> 20} MiB, or {MOST_BYTES_WITH_PICTURES >> 20} MiB with its "
        "pictures, in a run that takes those."
    )
    return Refusal(message, "request_too_large", status=413)


def _json(text: str | bytes) -> Any:
    value = from_json(text, allow_inf_nan=False)  # it gives up at a depth of 200
    level = [value]
    for _ in range(MOST_DEPTH):
        lists = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in lists for item in items]
    if any(isinstance(each, dict | list) for each in level):
        raise ValueError(f"it is nested more than {MOST_DEPTH} deep")
    return value


def _content(content: Any) -> Any:
    """Text, or parts if there is a picture among them."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("it must be a string, or a list of parts")
    parts = list(map(_part, content))
    return parts if any(map(is_slot, parts)) else text_in(parts)


def _part(part: Any) -> dict[str, Any]:
    match part:
        case {"type": "image_url"}:
            url = (as_slot(part) or {}).get("image")
            options = part.get("image_url")
            if not (isinstance(url, str) and url.startswith("data:") and isinstance(options, dict)):
                raise ValueError('a picture must be {"url": "data:..."}, as Covey fetches no URL and opens no file')
            return {"type": "image", "image": url, "detail": options.get("detail")}
        case {"text": str(text)}:
            return {"type": "text", "text": text}
    raise ValueError("only text and image_url parts are supported")


def _arguments(arguments: Any) -> Any:
    """OpenAI's are JSON text, and chat templates take a dict."""
    return _json(arguments or "{}") if isinstance(arguments, str) else arguments


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None and name not in _BOOKKEEPING}


class _Function(_Object, extra="ignore"):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)] = {}


class _ToolCall(_Object, extra="ignore"):  # clients send back what they have added themselves, such as an index
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(_Object, extra="allow"):  # the chat template may read any other key
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, BeforeValidator(_content)] = ""
    tool_calls: list[_ToolCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "_Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("it has no content")
        return self


class _StreamOptions(_Object):
    include_usage: bool = False


_StopString = Annotated[str, Field(min_length=1, max_length=256)]


class Sampling(_Object):
    """Fields that are taken and not used, as the distribution that is sampled has to be the one that is trained."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None


class ChatRequest(Sampling):
    """The body of a chat completion. A field that is not named here is refused."""

    messages: list[_Message] = Field(min_length=1)
    model: str = MODEL
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[_StopString], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = Field(
        [], max_length=16
    )
    n: int = Field(1, ge=1, le=128)
    logprobs: bool = False
    top_logprobs: Literal[0] = 0
    return_token_ids: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: dict[Literal["type"], Literal["text"]] = {}
    modalities: list[Literal["text"]] = []
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        try:
            request = cls.model_validate(_json(body))
        except ValidationError as errors:
            error = errors.errors()[0]
            param = ".".join(map(str, error["loc"])) or "body"
            reason = "Covey does not support it" if error["type"] == "extra_forbidden" else error["msg"]
            raise Refusal(f"{param:.200} is refused: {reason.removeprefix('Value error, ')}.", param=param) from None
        except ValueError as error:
            raise Refusal(f"The body must be JSON, nested at most {MOST_DEPTH} deep: {error}.") from None
        if len(body) - sum(len(part["image"]) for part in request.pictures) > MOST_BYTES:
            raise too_large()
        for tool in request.tools:
            function = tool.get("function")
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise Refusal("Each tool must be a function with a name.", param="tools")
        return request

    @property
    def pictures(self) -> list[dict[str, Any]]:
        """The parts that hold one."""
        return slots_in(map(vars, self.messages))

    @property
    def template_options(self) -> dict[str, Any]:
        return self.chat_template_kwargs | self.model_dump(include={"reasoning_effort"}, exclude_none=True)

    def chat(self, has_developer_role: bool) -> list[Message]:
        """The messages as a chat template takes them, but with each picture as its URL."""
        chat = []
        names: dict[str | None, str] = {}
        for each in self.messages:
            # Templates test for a key's presence, and clients send empty lists for what is absent.
            message = {key: value for key, value in each.model_dump(exclude_none=True).items() if value != []}
            names |= {call.id: call.function.name for call in each.tool_calls}
            if each.role == "tool" and each.tool_call_id in names:  # some templates name the tool in its result
                message.setdefault("name", names[each.tool_call_id])
            if each.role == "developer" and not has_developer_role:
                message["role"] = "system"
            chat.append(message)
        return chat
