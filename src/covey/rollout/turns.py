"""A turn's text as a message: its reasoning, its answer and its tool calls. transformers' parser finds the regions."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.rollout.call_formats import Bare, Call, CallFormat
from covey.rollout.tool_arguments import typed
from covey.trace import Message

MAX_TURN_CHARACTERS = 1_000_000
MAX_CALLS = 256
# What reading a model's text may raise.
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
_NAME = re.compile(r"\S{1,256}")


@dataclass(frozen=True)
class ReasoningFormat:
    """How a turn sets its reasoning apart from its answer."""

    opens: str
    closes: str
    lead: str = ""  # for a turn made of several messages: how each starts. The generation prompt has the first's
    is_padded: bool = False  # the template puts white space round it
    field: str = "reasoning_content"  # from which the template takes it

    @property
    def header(self) -> str:
        """A pattern for what comes before the text of each message."""
        return re.escape(self.lead) + r".{0,300}?<\|message\|>"


REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("<|start|>assistant<|channel|>analysis<|message|>", "<|end|>", lead="<|start|>assistant"),
    ReasoningFormat("<|start|>assistant to=self<|message|>", "<|eom|>", lead="<|start|>assistant"),
)


def read_turn(tokenizer: Any, text: str, reasoning: ReasoningFormat | None, calls: CallFormat | None) -> Message:
    """Its `tool_calls`, if it has any, are Calls."""
    if not (reasoning or calls):
        return {"content": text}
    verbatim = {"content_args": {"strip": False}, "repeats": True}
    fields: dict[str, Any] = {"content": verbatim | {"join": ""}}
    if reasoning:
        opens = r"\A\s*+" + re.escape(reasoning.opens)
        fields["reasoning_content"] = verbatim | {"open_pattern": opens, "close": reasoning.closes, "join": ""}
    if calls:
        if len(re.findall(calls.opens, text)) > MAX_CALLS:
            raise ValueError("The turn has too many calls.")
        parts = ["{head}", "{content}"] if "?P<head>" in calls.opens else ["{content}"]
        fields["tool_calls"] = verbatim | {"open_pattern": calls.opens, "transform": parts}
        fields["tool_calls"] |= {"close_pattern": calls.closes} if calls.closes else {}
    message = dict(tokenizer.parse_response(text, {"start_anchor": "\0", "fields": fields}, prefix=""))
    content = message.get("content", "")
    if reasoning and reasoning.lead:
        content = re.sub(reasoning.header, "", content.removesuffix(reasoning.lead))
    if reasoning and reasoning.is_padded and reasoning.opens in text:
        message["reasoning_content"] = message.get("reasoning_content", "").strip()
        content = content.lstrip()
    if calls and "tool_calls" in message:
        regions = [list(calls.read("".join(parts))) for parts in message["tool_calls"]]
        if not all(regions):
            raise ValueError("A region for calls is empty.")
        message["tool_calls"] = [call for region in regions for call in region]
        content = content.rstrip()
    return message | {"content": content}


def read_own_way(tokenizer: Any, text: str, prefix: str) -> Message:
    """The same, by the tokenizer's `response_template`."""
    message = dict(tokenizer.parse_response(text, prefix=prefix))
    field = tokenizer.response_template["fields"].get("tool_calls", {})
    is_bare = field.get("content") in ("xml-inline", "kv-lines") and not any(
        key.startswith("value_parser") for key in field.get("content_args", {})
    )
    calls = []
    for call in message.pop("tool_calls", None) or ():
        function = call["function"]
        arguments = function.get("arguments")
        if is_bare and arguments:
            arguments = {key: Bare(value) if isinstance(value, str) else value for key, value in arguments.items()}
        calls.append(Call(function["name"], arguments))
    return message | {"content": message.get("content") or ""} | ({"tool_calls": calls} if calls else {})


def checked_calls(calls: Sequence[Call], schemas: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """In the shape that chat templates take, with the arguments in their types."""
    if len(calls) > MAX_CALLS:
        raise ValueError("The turn has too many calls.")
    functions = [schema.get("function", schema) for schema in schemas]
    parameters = {function.get("name"): function.get("parameters") for function in functions}
    checked = []
    for call in calls:
        arguments = call.arguments or {}
        if isinstance(arguments, str):  # JSON within JSON, as OpenAI's API has it
            arguments = typed({"": arguments}, {"properties": {"": {"type": "object"}}})[""]
        if not (_NAME.fullmatch(call.name) and isinstance(arguments, dict)):
            raise ValueError("A call must have a name, and named arguments.")
        function = {"name": call.name, "arguments": typed(arguments, parameters.get(call.name))}
        json.dumps(function, ensure_ascii=False, allow_nan=False).encode()  # refuses NaN, and half a character
        checked.append({"type": "function", "function": function})
    return checked
