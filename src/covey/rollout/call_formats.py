"""The ways in which models write tool calls. A reader raises ValueError for text that is not in its format."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

_JSON = json.JSONDecoder(strict=False)  # models write line breaks inside strings
_NAME = r"[^\s<>\[\]{}()\"]{1,256}+"
_KEY = r'[^<>"\n]{1,256}+'
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"\\": "\\", "'": "'", '"': '"', "/": "/", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_PYTHON_TOKENS = (
    r"(?P<quotes>'{3}|\"{3}|'|\")(?P<string>(?:(?!(?P=quotes))[^\\]|\\.)*+)(?P=quotes)",
    r"(?P<word>[\w.+-]++)\s*+(?P<role>[(=])?",
    r"(?P<last_comma>,)(?=\s*+[)\]}])",
    r"(?P<mark>[,:()\[\]{}])",
)


class Bare(str):
    """An argument that was written with nothing to show its type."""


@dataclass(frozen=True)
class Call:
    """As it was written, and not yet checked."""

    name: Any
    arguments: Any


@dataclass(frozen=True)
class CallFormat:
    """A turn's calls are in regions, each from `opens` to `closes`. All the strings but `name` are patterns."""

    name: str
    opens: str  # a group named `head` is put before the region's text
    closes: str | None  # None: the region lasts to the end of the turn
    read: Callable[[str], Iterator[Call]]
    call_id: str | None = None  # for a template that must have ids: a str.format of `name` and `number`


def _pieces(text: str, *patterns: str) -> Iterator[re.Match[str]]:
    """Matches that follow each other, with only white space between. None is searched for, so the time is linear."""
    pattern = re.compile(r"\s*+(?:" + "|".join(patterns) + ")", re.DOTALL)
    at = 0
    while match := pattern.match(text, at):
        yield match
        at = match.end()
    if text[at:].strip():
        raise ValueError(f"Unreadable from character {at}.")


def _json_values(text: str) -> Iterator[Any]:
    at = 0
    while start := re.compile(r"[^\s;,]").search(text, at):
        value, at = _JSON.raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]


def _json_objects(text: str) -> Iterator[Call]:
    for value in _json_values(text):
        if not isinstance(value, dict):
            raise ValueError("A call must be an object.")
        yield Call(value.get("name"), value.get("arguments", value.get("parameters")))


def _named_json(pattern: str, text: str) -> Iterator[Call]:
    for match in _pieces(text, pattern):
        yield Call(match["name"], _JSON.decode(match["json"].strip() or "{}"))


def _tagged(call_pattern: str, argument_pattern: str, text: str) -> Iterator[Call]:
    for call in _pieces(text, call_pattern):
        yield Call(call["name"], {match["key"]: _value_in(match) for match in _pieces(call["body"], argument_pattern)})


def _value_in(match: re.Match[str]) -> str:
    return match["value"] if match.groupdict().get("quoted") else Bare(match["value"])


def _python_calls(text: str) -> Iterator[Call]:
    return _json_objects(python_as_json(text))


def python_as_json(text: str) -> str:
    """Calls with named arguments, and literals. Python's own parser would refuse an argument named `from`."""
    written = []
    closers: list[str] = []  # one for each open parenthesis
    for token in _pieces(text, *_PYTHON_TOKENS):
        word, mark = token["word"], token["mark"]
        if token["quotes"]:
            written.append(json.dumps(re.sub(r"\\(x\w\w|u\w{4}|U\w{8}|.)", _unescaped, token["string"])))
        elif token["role"] == "(":
            if closers:
                raise ValueError("An argument is itself a call.")
            written.append(f'{{"name": "{word}", "arguments": {{')
            closers.append("}}")
        elif word:
            written.append(f'"{word}":' if token["role"] else _CONSTANTS.get(word, word))
        elif mark == "(":
            written.append("[")
            closers.append("]")
        elif mark:
            written.append(closers.pop() if mark == ")" and closers else mark)
    return " ".join(written)


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if escape[1][1:] else _ESCAPES.get(escape[1], escape[0])


def _gemma(quote: str, text: str) -> Iterator[Call]:
    """JSON with bare keys, in which a token of its own stands for the quotation mark, and nothing is escaped."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    parts = (brace + rest).split(quote)
    parts[0::2] = [re.sub(r"(?<=[{,])\s*+([^\s\"{}\[\],:]++)\s*+:", r'"\1":', part) for part in parts[0::2]]
    parts[0::2] = [re.sub(r"(?<=[:,\[])None\b", "null", part) for part in parts[0::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    yield Call(name, _JSON.decode("".join(parts)))


_XML = partial(
    _tagged,
    rf"<function=(?P<name>{_NAME})>(?P<body>.*?)</function>",
    rf"<parameter=(?P<key>{_KEY})>\n?+(?P<value>.*?)\n?</parameter>",
)
_KEYS_AND_VALUES = partial(
    _tagged,
    rf"(?P<name>{_NAME})(?P<body>.*)",
    rf"<arg_key>(?P<key>{_KEY})</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>",
)
_BAR = "\uff5c"  # DeepSeek's tokens have wide bars, and low blocks for spaces
_DSML = f"{_BAR}DSML{_BAR} ?"


def _invocations(prefix: str) -> Callable[[str], Iterator[Call]]:
    return partial(
        _tagged,
        rf'<{prefix}invoke name="(?P<name>{_NAME})">(?P<body>.*?)</{prefix}invoke>',
        rf'<{prefix}parameter name="(?P<key>{_KEY})"(?: string="(?:(?P<quoted>true)|false)")?>'
        rf"(?P<value>.*?)</{prefix}parameter>",
    )


def _deepseek(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', chr(0x2581))}{_BAR}>"


_DEEPSEEK = partial(
    _named_json,
    rf"{_deepseek('tool call begin')}(?:function{_deepseek('tool sep')})?(?P<name>{_NAME})"
    rf"(?:{_deepseek('tool sep')}|\s*+```json)(?P<json>.*?)(?:```\s*+)?{_deepseek('tool call end')}",
)
_KIMI = partial(
    _named_json,
    r"<\|tool_call_begin\|>\s*+functions\.(?P<name>[^\s:<]++):\d++\s*+"
    r"<\|tool_call_argument_begin\|>(?P<json>.*?)<\|tool_call_end\|>",
)
_MISTRAL = partial(_named_json, rf"(?P<name>{_NAME})(?:\[CALL_ID\]\w*+)?\[ARGS\](?P<json>.*?)(?:\[TOOL_CALLS\]|\Z)")
_CHANNELS = partial(_named_json, rf"(?:functions\.)?(?P<name>{_NAME})[^{{]*?<\|message\|>(?P<json>.*)")
_LLAMA_TAGS = r"(?:<\|python_tag\|>|<\|python_start\|>(?:<\|python_end\|>)?)"
_CALL = r'\{\s*+(?:"type":\s*+"function",\s*+)?"name":\s*+"[^"]{1,256}+",\s*+"(?:parameters|arguments)"'
NINE_DIGITS = "{number:09d}"  # Mistral's templates take no other length

CALL_FORMATS = (
    CallFormat("JSON in tags", "<tool_call>", "</tool_call>", _json_objects),
    CallFormat("XML parameters", "<tool_call>", "</tool_call>", _XML),
    CallFormat("key and value tags", "<tool_call>", "</tool_call>", _KEYS_AND_VALUES),
    CallFormat("a JSON list in tags", "<tool_calls>|<TOOLCALL>", "</tool_calls>|</TOOLCALL>", _json_objects),
    CallFormat("a JSON list after a token", r"<\|tool_call\|>", r"<\|/tool_call\|>|\Z", _json_objects),
    CallFormat("Mistral's names", r"\[TOOL_CALLS\]", None, _MISTRAL),
    CallFormat("Mistral's list", r"\[TOOL_CALLS\]", None, _json_objects),
    CallFormat("Python in tokens", r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python_calls),
    CallFormat("Python in tags", "<function_calls>", "</function_calls>", _python_calls),
    CallFormat("DeepSeek's JSON", _deepseek("tool calls begin"), _deepseek("tool calls end"), _DEEPSEEK),
    CallFormat("DSML", rf"<{_DSML}\w{{0,9}}calls>", rf"</{_DSML}\w{{0,9}}calls>", _invocations(_DSML)),
    CallFormat("ATEM", "<atem:function_calls>", "</atem:function_calls>", _invocations("atem:")),
    CallFormat(
        "Kimi's",
        r"<\|tool_calls_section_begin\|>",
        r"<\|tool_calls_section_end\|>",
        _KIMI,
        call_id="functions.{name}:{number}",
    ),
    # Without ids, its template gives every result the name of the last call.
    CallFormat("Gemma's", r"<\|tool_call>", r"<tool_call\|>", partial(_gemma, '<|"|>'), call_id=NINE_DIGITS),
    CallFormat("FunctionGemma's", "<start_function_call>", "<end_function_call>", partial(_gemma, "<escape>")),
    CallFormat("channels", r"<\|start\|>assistant(?:<\|channel\|>\w{1,16})? to=", r"<\|call\|>|<\|end\|>", _CHANNELS),
    CallFormat("bare JSON", rf"(?:\A\s*+{_LLAMA_TAGS}?|<\|python_end\|>)\s*+(?P<head>{_CALL})", None, _json_objects),
    CallFormat("bare Python", rf"\A\s*+{_LLAMA_TAGS}?(?P<head>\[[\w.-]{{1,256}}\()", None, _python_calls),
)
