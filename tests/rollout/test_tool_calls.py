import enum
import json
from typing import Any, Literal

import pytest

from covey import UsageError
from covey.rollout.call_formats import CALL_FORMATS
from covey.rollout.tool_arguments import as_hinted
from covey.rollout.turns import MAX_CALLS, MAX_TURN_CHARACTERS
from covey.trace import Segment
from tests.rollout import chats
from tests.rollout.chats import JSON, VALUE, book, call, chat_format, chatml, each_argument, each_call, look, turn_of
from tests.rollout.scripted import user

END = "<|im_end|>"
ARGUMENTS = "{{ c.arguments | tojson }}"
PYTHON = "{{ c.name }}(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")"
DEEPSEEK = {
    word: f"<\uff5ctool {word}\uff5c>".replace(" ", "\u2581")
    for word in ("calls begin", "calls end", "call begin", "call end", "sep")
}
DSML = "\uff5cDSML\uff5c"


def invocations(prefix, attribute=""):
    parameter = f'<{prefix}parameter name="{{{{ k }}}}"{attribute}>{VALUE}</{prefix}parameter>\n'
    invoke = f'<{prefix}invoke name="{{{{ c.name }}}}">\n{each_argument(parameter)}</{prefix}invoke>\n'
    return f"<{prefix}function_calls>\n{each_call(invoke)}</{prefix}function_calls>"


def deepseek(form):
    one = DEEPSEEK["call begin"] + form + DEEPSEEK["call end"]
    return DEEPSEEK["calls begin"] + each_call(one) + DEEPSEEK["calls end"]


def gemma(opens, closes, quote):
    value = f"{{% if v is string %}}{quote}{{{{ v }}}}{quote}{{% else %}}{{{{ v | tojson }}}}{{% endif %}}"
    return each_call(opens + "call:{{ c.name }}{{ '{' }}" + each_argument("{{ k }}:" + value, ",") + "}" + closes)


XML = each_call(
    "<tool_call>\n<function={{ c.name }}>\n"
    + each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
    + "</function>\n</tool_call>"
)
KEYS = each_call(
    "<tool_call>{{ c.name }}"
    + each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + VALUE + "</arg_value>")
    + "</tool_call>"
)
IN_PYTHON = "<|tool_call_start|>[" + each_call(PYTHON, ", ") + "]<|tool_call_end|>"
BARE_JSON = each_call("{{ {'name': c.name, 'parameters': c.arguments} | tojson }}")
NEEDS_ID = "{{ raise_exception('nine') if call.id | length != 9 }}"
FORMS = [
    ("JSON in tags", chats.TAGGED_JSON),
    ("XML parameters", XML),
    ("key and value tags", KEYS),
    ("a JSON list in tags", "<TOOLCALL>[" + each_call(JSON, ", ") + "]</TOOLCALL>"),
    ("a JSON list after a token", "<|tool_call|>[" + each_call(JSON, ", ") + "]"),
    ("Mistral's names", each_call("[TOOL_CALLS]{{ c.name }}[ARGS]" + ARGUMENTS)),
    ("Mistral's names", each_call(NEEDS_ID + "[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ call.id }}[ARGS]" + ARGUMENTS)),
    ("Mistral's list", "[TOOL_CALLS] [" + each_call(NEEDS_ID + JSON, ", ") + "]"),
    ("Python in tokens", IN_PYTHON),
    ("Python in tags", "<function_calls>" + each_call(PYTHON, "\\n") + "</function_calls>"),
    ("DeepSeek's JSON", deepseek("function" + DEEPSEEK["sep"] + "{{ c.name }}\n```json\n{{ c.arguments + '' }}\n```")),
    ("DeepSeek's JSON", deepseek("{{ c.name }}" + DEEPSEEK["sep"] + "{{ c.arguments }}")),
    ("DSML", invocations(DSML, ' string="{{ (v is string) | tojson }}"')),
    ("ATEM", invocations("atem:")),
    (
        "Kimi's",
        "<|tool_calls_section_begin|>"
        + each_call("<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>" + ARGUMENTS + "<|tool_call_end|>")
        + "<|tool_calls_section_end|>",
    ),
    ("Gemma's", gemma("<|tool_call>", "<tool_call|>", '<|"|>')),
    ("FunctionGemma's", gemma("<start_function_call>", "<end_function_call>", "<escape>")),
    ("bare JSON", BARE_JSON),
    ("bare JSON", "<|python_start|><|python_end|>" + BARE_JSON),
    ("bare Python", "[" + each_call(PYTHON, ", ") + "]"),
]
CHANNELS = (
    "{{ (tools or []) | map(attribute='function.name') | join }}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}"
    + each_call(
        "<|start|>assistant to=functions.{{ c.name }}<|channel|>commentary json<|message|>" + ARGUMENTS + "<|call|>"
    )
    + "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
    "<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> #}"
)
CALLS = [
    call("book", city=' 12, "Tromsø": {x}\n  y=\\n ', seats=-2, refund=False, rows=[3, 4], extras={"a": "1"}),
    call("look"),
    call("book", city="1234", seats=0, refund=True, rows=[], extras=None),
]


def read(form, text, tools=(book, look), end=END):
    chat = chat_format(chatml(form))
    return chat.parse(turn_of(chat, text + end), tools)


@pytest.mark.parametrize(("name", "form"), FORMS, ids=[name for name, _ in FORMS])
def test_calls_are_read_as_the_template_writes_them_and_their_ids_are_kept(name, form):
    chat, tools = chat_format(chatml(form)), [book, look]
    chat.check_reads_tool_calls()
    assert chat.dialect.calls.name == name
    message = {"role": "assistant", "content": "", "tool_calls": CALLS}
    prompt = chat.context([user("Go.")], tools, [])
    whole = chat.context([user("Go."), message], tools, []).path()
    ids = whole[len(prompt.ids) :]
    turn = Segment(ids[: ids.index(*chat.encode(END)) + 1], prompt, by_policy=True)
    assert repr(chat.parse(turn, tools)) == repr(message)
    context = chat.context([user("Go."), message, {"role": "tool", "content": "ok"}], tools, [prompt, turn])
    assert context.parent is turn
    assert chat.tokenizer.decode(context.ids) == f"\n<|im_start|>tool\nok{END}\n<|im_start|>assistant\n"


def test_every_format_is_tested():
    assert {name for name, _ in FORMS} | {"channels"} == {known.name for known in CALL_FORMATS}


def test_channels_are_told_apart():
    chat = chat_format(CHANNELS)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    answer = chat.parse(turn_of(chat, thought + "<|channel|>final<|message|>Yes.<|return|>"), None)
    assert answer == {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes."}
    for header in (
        " to=functions.look<|channel|>commentary json",
        "<|channel|>commentary to=functions.look <|constrain|>json",
    ):
        turn = turn_of(
            chat,
            f"{thought}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{header}<|message|>{{}}<|call|>",
        )
        message = chat.parse(turn, [look])
        assert message == answer | {"content": "Wait.", "tool_calls": [call("look")]}
        assert "<|message|>Hm.\n\nWait.<|end|>" in chat.tokenizer.decode(
            chat.context([user("?"), message], [look], []).ids
        )


@pytest.mark.parametrize(
    ("prompt", "text", "fields"),
    [
        ("", "<think>\nHm.\n</think>\n\nYes. ", {"reasoning_content": "Hm.", "content": "Yes. "}),
        ("<think>\n", "Hm.\n</think>\n\nYes.", {"reasoning_content": "Hm.", "content": "Yes."}),
        ("<think>\n", "So <tool_call>{", {"reasoning_content": "So <tool_call>{", "content": ""}),
        ("<think>\n\n</think>\n\n", " Yes. ", {"content": " Yes. "}),
        ("", "Write <think>so</think>.", {"content": "Write <think>so</think>."}),
    ],
)
def test_reasoning_is_set_apart_also_where_the_prompt_began_it(prompt, text, fields):
    chat = chat_format(chats.thinker("true", prompt))
    turn = turn_of(chat, text + END, after=chat.context([user("?")], [look], []))
    assert chat.parse(turn, [look]) == {"role": "assistant"} | fields


def test_without_tools_or_a_field_for_reasoning_a_turn_is_its_text():
    text = '<think>Hm.</think> <tool_call>{"name": "look"}</tool_call> '
    assert read(chats.TAGGED_JSON, text + "<|im_start|>", None) == {"role": "assistant", "content": text}
    message = read(chats.TAGGED_JSON, text.replace("Hm.", "Use <tool_call>."))
    assert (message["content"], message["tool_calls"]) == ("<think>Use <tool_call>.</think>", [call("look")])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        *[
            (chats.TAGGED_JSON, f"<tool_call>{body}</tool_call>")
            for body in (
                "",
                "{oops",
                "[1]",
                '{"arguments": {}}',
                '{"name": "look", "arguments": [1]}',
                '{"name": "look"} and so',
                '{"name": "look", "arguments": {"a": NaN}}',
                '{"name": "look", "arguments": {"a": "\\ud800"}}',
                '{"name": "look", "arguments": {"a": ' + "[" * 65 + "]" * 65 + "}}",
                "[" * 50_000,
            )
        ],
        (chats.TAGGED_JSON, '<tool_call>{"name": "look"}</tool_call>' * (MAX_CALLS + 1)),
        (XML, "<tool_call><function=book><parameter=city>Oslo</function></tool_call>"),
        (XML, "<tool_call><function=book>" + "<parameter=a>" * 5000 + "</function></tool_call>"),
        (KEYS, "<tool_call>book<arg_key>city</arg_key></tool_call>"),
        *[
            (IN_PYTHON, f"<|tool_call_start|>{body}<|tool_call_end|>")
            for body in (
                "[book('Oslo')]",
                "[book(city=open(file='x'))]",
                "[book(seats=1+1)]",
                "[book(city='",
                "(" * 50_000,
            )
        ],
    ],
    ids=lambda value: str(len(value)),
)
def test_a_malformed_call_is_no_message(form, text):
    assert read(form, text) is None


def test_a_turn_over_the_limit_is_only_text():
    chat = chat_format(chatml())
    turn = Segment(tuple(chat.encode("ab")) * (MAX_TURN_CHARACTERS // 2 + 1), by_policy=True)
    assert chat.parse(turn, [look]) is None and len(chat.parse(turn, None)["content"]) == MAX_TURN_CHARACTERS + 2


def test_a_call_that_was_cut_short_is_not_run():
    text = "<tool_call>book<arg_key>seats</arg_key><arg_value>2</arg_value>"
    assert read(KEYS, text, end="") is None
    assert (
        read(KEYS, text, end="</tool_call>")["tool_calls"] == read(KEYS, text)["tool_calls"] == [call("book", seats=2)]
    )


def test_an_answer_in_json_is_not_a_bare_call():
    assert read(BARE_JSON, '{"name": "Ada", "age": 36}') == {
        "role": "assistant",
        "content": '{"name": "Ada", "age": 36}',
    }


def test_python_calls_are_read_as_models_write_them():
    text = (
        r"""[web.get-page(from='it\'s \d\x41\ud83d\ude00', to=(1, -2.5e3,), o={'a': None, "b": true}, s='''a'b''',)]"""
    )
    (found,) = read(IN_PYTHON, f"<|tool_call_start|>{text}<|tool_call_end|>")["tool_calls"]
    assert found == call("web.get-page", **{"from": "it's \\dA😀"}, to=[1, -2500], o={"a": None, "b": True}, s="a'b")


INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def argument(form, text, schema):
    parameters = {"properties": {"x": schema}, "$defs": {"n": INTEGER, "loop": {"$ref": "#/$defs/loop"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    return read(form, text, tools)["tool_calls"][0]["function"]["arguments"]["x"]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (INTEGER, "007", 7),
        (INTEGER, "3.0", 3),
        (INTEGER, "3.5", "3.5"),
        ({"type": "number"}, "9.5", 9.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "1", True),
        *[(STRING, text, text) for text in ("1.10", "null", '"a"', " [1] ", "", "a\n\n", "[" * 5000)],
        (STRING | {"nullable": True}, "None", None),
        (STRING | {"nullable": True}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "array", "items": STRING}, "[1, 'a']", ["1", "a"]),
        ({"type": "object", "additionalProperties": INTEGER}, '{"a": "1"}', {"a": 1}),
        ({}, "[true]", [True]),
        ({}, "so it is", "so it is"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bare_text_gets_the_schemas_type(schema, text, value):
    found = argument(XML, f"<tool_call><function=f><parameter=x>\n{text}\n</parameter></function></tool_call>", schema)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (INTEGER, "2", 2),
        (INTEGER, 2.0, 2),
        (INTEGER, True, True),
        (INTEGER, "two", "two"),
        (STRING, 1234, "1234"),
        (STRING, {"a": 1}, '{"a": 1}'),
        (STRING, None, None),
        (STRING | {"nullable": True}, "null", "null"),
        ({"type": ["integer", "string"]}, "2", "2"),
        ({"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}, "2", 2),
        ({"$ref": "#/$defs/loop"}, "2", "2"),
        ({"type": "array", "items": INTEGER}, '["1", 2]', [1, 2]),
        ({"type": "array", "prefixItems": [STRING, INTEGER]}, [1, "1", "1"], ["1", 1, "1"]),
        ({"properties": {"a": {"type": "boolean"}}}, {"a": "true", "b": "true"}, {"a": True, "b": "true"}),
        ("no schema", "2", "2"),
    ],
    ids=str,
)
def test_json_of_the_wrong_type_gets_the_schemas(schema, written, value):
    for arguments in ({"x": written}, json.dumps({"x": written})):
        text = f"<tool_call>{json.dumps({'name': 'f', 'arguments': arguments})}</tool_call>"
        assert repr(argument(chats.TAGGED_JSON, text, schema)) == repr(value)


class Colour(enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    ("hint", "given", "value"),
    [
        (float, 2, 2.0),
        (float | None, 2, 2.0),
        (float | int, 2, 2),
        (float, 10**400, 10**400),
        (Colour, "red", Colour.RED),
        (Colour, "blue", "blue"),
        (list[Colour] | None, ["red"], [Colour.RED]),
        (tuple[float, str], [1, "a"], (1.0, "a")),
        (tuple[float, ...], [1, 2], (1.0, 2.0)),
        (dict[int, float], {"1": 2, "a": 3}, {1: 2.0, "a": 3.0}),
        (Literal["a"], "a", "a"),
        (Any, [1], [1]),
        ("Unknown", 2, 2),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_function_gets_the_types_that_json_lacks(hint, given, value):
    def tool(x: hint): ...

    assert repr(as_hinted(tool, {"x": given})) == repr({"x": value})


def test_the_tokenizers_own_response_template_comes_first():
    words = chats.tokenizer(chatml())
    calls = {"open_pattern": r"@(?P<name>\w+)\n", "close": "@@", "repeats": True, "content": "kv-lines"}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    words.response_template = {
        "start_anchor": "assistant\n",
        "fields": {"tool_calls": calls, "content": {"close": END}},
    }
    chat = chat_format(words)
    prompt, text = chat.context([user("@look\n@@")], None, []), "So @book\ncity: 12\nseats: 12\nmore: 12@@"
    message = chat.parse(turn_of(chat, text + END, after=prompt), [book])
    assert message == {"role": "assistant", "content": "So", "tool_calls": [call("book", city="12", seats=12, more=12)]}
    for plain in (text, " So. "):
        assert chat.parse(turn_of(chat, plain + END, after=prompt), None) == {"role": "assistant", "content": plain}


@pytest.mark.parametrize(
    ("hint", "text"),
    [
        ("<tool_call>", 'So <tool_call>{"name":"look"}</tool_call>'),
        ("<|tool_call_start|>", "<|tool_call_start|>[look()]<|tool_call_end|>"),
    ],
)
def test_a_template_that_writes_no_calls_gets_the_turn_as_it_was_written(hint, text):
    words = chats.tokenizer(chatml(""))
    words.add_tokens([hint], special_tokens=True)
    chat = chat_format(words)
    chat.check_reads_tool_calls()
    turn = turn_of(chat, text + END, after=chat.context([user("?")], [look], []))
    message = chat.parse(turn, [look])
    assert message["tool_calls"] == [call("look")]
    assert chat.context([user("?"), message, {"role": "tool", "content": "ok"}], [look], [turn]).parent is turn


def test_a_template_that_cannot_be_used_with_tools_is_refused_or_warned_of(said):
    for unreadable in (chatml(""), chatml(each_call("<tool_call>{{ c.name }} with {{ c.arguments.values() | join }}"))):
        with pytest.raises(UsageError, match="response_template"):
            chat_format(unreadable).check_reads_tool_calls()
    with pytest.raises(UsageError, match="never see a result"):
        chat_format(chatml(content="{{ m.content if m.role != 'tool' }}")).check_reads_tool_calls()
    chat_format(chatml()).check_reads_tool_calls()
    assert not said.text
    chat_format(chatml().replace("if tools", "if false")).check_reads_tool_calls()
    assert "does not show the tools" in said.text
