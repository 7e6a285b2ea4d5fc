"""An answer, and how it is written for an OpenAI client."""

import json
import time
import uuid
from dataclasses import dataclass
from typing import Any

from covey.pictures import plain_ids
from covey.rollout.endpoint.request import MODEL, ChatRequest
from covey.trace import Message, Segment

Json = dict[str, Any]


@dataclass(frozen=True)
class Choice:
    """One turn that the policy wrote."""

    segment: Segment
    message: Message  # as a chat template takes it
    finish_reason: str
    is_cut_off: bool  # by the episode's length limit or the model's context, and not by a limit on one turn
    tokens: list[str] | None  # the text of each, if log-probs were asked for


@dataclass(frozen=True)
class Answer:
    """What one call gave the policy to read, and what it wrote."""

    messages: list[Message]
    context: Segment  # its own ids are those that are new to the episode
    choices: list[Choice]

    @property
    def sampled(self) -> int:
        return sum(len(choice.segment.ids) for choice in self.choices)


def completion(answer: Answer, request: ChatRequest) -> Json:
    choices = [
        {"index": index, "message": _message(choice), "finish_reason": choice.finish_reason} | _tokens(choice, request)
        for index, choice in enumerate(answer.choices)
    ]
    return _head("chat.completion") | {"choices": choices, "usage": _usage(answer)} | _prompt(answer, request)


def events(answer: Answer, request: ChatRequest) -> str:
    """The server-sent events of a stream. The turn is finished already, so its text is one delta."""
    chunks: list[Json] = []
    for index, choice in enumerate(answer.choices):
        said = _message(choice)
        calls = said.pop("tool_calls", ())
        parts: list[Json] = [
            {"delta": {"role": said.pop("role"), "content": ""}},
            {"delta": said} | _tokens(choice, request),
            *({"delta": {"tool_calls": [{"index": place} | call]}} for place, call in enumerate(calls)),
            {"delta": {}, "finish_reason": choice.finish_reason},
        ]
        chunks += [{"choices": [{"index": index, "logprobs": None, "finish_reason": None} | part]} for part in parts]
    chunks[0] |= _prompt(answer, request)
    if request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": _usage(answer)})
    head = _head("chat.completion.chunk")
    return "".join(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


def _head(kind: str) -> Json:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": MODEL}


def _message(choice: Choice) -> Json:
    message = dict(choice.message)
    if calls := message.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [call | {"function": _function(**call["function"])} for call in calls]
    return message


def _function(name: str, arguments: Json) -> Json:
    return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}


def _tokens(choice: Choice, request: ChatRequest) -> Json:
    fields: Json = {"logprobs": None}
    if choice.tokens is not None:
        content = [
            {"token": token, "logprob": logprob, "bytes": list(token.encode()), "top_logprobs": []}
            for token, logprob in zip(choice.tokens, choice.segment.logprobs or (), strict=True)
        ]
        fields["logprobs"] = {"content": content}
    return fields | ({"token_ids": choice.segment.ids} if request.return_token_ids else {})


def _prompt(answer: Answer, request: ChatRequest) -> Json:
    return {"prompt_token_ids": plain_ids(answer.context.path())} if request.return_token_ids else {}


def _usage(answer: Answer) -> Json:
    read = len(answer.context.path())
    return {"prompt_tokens": read, "completion_tokens": answer.sampled, "total_tokens": read + answer.sampled}
