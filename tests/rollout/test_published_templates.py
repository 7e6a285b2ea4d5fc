"""Real chat templates, read where TRL's package has them, on a tokenizer of bytes."""

import importlib.util
import re
from pathlib import Path

import pytest

from covey import UsageError
from tests.rollout import chats
from tests.rollout.chats import book, call, chat_format, look
from tests.rollout.scripted import user
from tests.rollout.test_contexts import Game

pytestmark = pytest.mark.slow

_TRL = importlib.util.find_spec("trl")
_PATHS = sorted(Path(_TRL.origin).parent.glob("chat_templates/*.jinja")) if _TRL else []
TEMPLATES = {path.stem: path.read_text() for path in _PATHS if "training" not in path.stem}
STOPS = [
    *chats.STOPS,
    "</assistant>",
    *("<|eot_id|>", "<turn|>", "<|tool_response>", "<end_of_turn>", "<|END_OF_TURN_TOKEN|>", "<end_of_utterance>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
]
NO_TOOLS = (
    "cohere|gemma3?$|idefics|inkling|llama3(_1_v2)?$|llava|mistral(_v.)?$|olmo3_think|phi|qwen2(_5_vl|_base)?$|smol"
)
WRITES_NO_CALLS = "deepseek_r1|deepseekv3_v3|lfm2(_v3)?$"
WITH_TOOLS = [name for name in TEMPLATES if not re.match(f"{NO_TOOLS}|{WRITES_NO_CALLS}", name)]
CALLS = [call("book", city="1234", seats=2, refund=False, rows=[3, 4], extras={"a": "b c"}), call("look")]


def format_of(name, **options):
    words = chats.tokenizer(TEMPLATES[name])
    words.add_tokens([*STOPS, "<|tool_call_start|>"] if name.startswith("lfm") else STOPS, special_tokens=True)
    return chat_format(words, STOPS + ["<|end|>"] * name.startswith("phi"), **options)


def as_sampled(game, message):
    """What the template writes for the chat's next message, from the end of the generation prompt to a stop token."""
    dialect = game.chat.dialect
    chat = dialect.fitted([*game.messages[:1], message])
    before, whole = dialect.render(chat[:1], game.tools, add_generation_prompt=True), dialect.render(chat, game.tools)
    while not whole.startswith(before):  # it begins the reasoning in a way of its own
        before = before[:-1]
    text = whole[len(re.sub(r"<[^<>]*\Z", "", before)) :]
    stop = re.search("|".join(map(re.escape, dialect.stop_texts)), text)
    return text[: stop.end()] if stop else text.rstrip() + "<|observation|>"


def assert_follows_the_template(game, context):
    dialect = game.chat.dialect
    # The space that some templates put before a turn is sampled with it, and is not to be written twice.
    messages = [message | {"content": message["content"].removeprefix(" ")} for message in game.messages]
    text = dialect.render(dialect.fitted(messages), game.tools, add_generation_prompt=True)
    assert game.text(context.path()) == text
    assert list(context.ids) == game.chat.encode(text)[-len(context.ids) :]


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_calls_come_back_as_they_were_written_and_the_context_is_the_templates(name, thinks):
    options = {"enable_thinking": thinks}
    game = Game(format_of(name, **options), tools=[book, look], chat_template_kwargs=options)
    game.chat.check_reads_tool_calls()
    for number, made in enumerate(CALLS * 2):
        message = {"role": "assistant", "content": "", "tool_calls": [made]}
        reply = {"role": "tool", "name": made["function"]["name"], "content": f"Result {number}"}
        is_begun = game.text(game.episode.last.path()).rstrip().endswith(("<think>", "<|channel>thought"))
        text = as_sampled(game, message | ({"reasoning_content": "Ponder"} if thinks else {}))
        if is_begun:
            closes = game.chat.dialect.reasoning.closes if game.chat.dialect.reasoning else "</think>"
            text = "Ponder" + closes + text.rpartition(closes)[2]
        _, context = game.play(text, reply=reply)
        assert game.messages[-2]["tool_calls"] == [made]
        assert_follows_the_template(game, context)
        assert reply["content"] in game.text(context.ids) and "1234" not in game.text(context.ids)
    assert game.episode.trace().text.count("Result 0") == 1


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_game_is_followed_under_any_template(name):
    game = Game(format_of(name))
    for number in range(3):
        text = as_sampled(game, {"role": "assistant", "content": f"Move {number}"})
        _, context = game.play(text, reply=user(f"Reply {number}"))
        assert_follows_the_template(game, context)
        assert f"Reply {number}" in game.text(context.ids) and "Move" not in game.text(context.ids)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in WITH_TOOLS])
def test_a_template_that_writes_no_calls_is_refused_unless_its_format_is_known(name):
    if re.match(WRITES_NO_CALLS, name):
        format_of(name).check_reads_tool_calls()
    else:
        with pytest.raises(UsageError):
            format_of(name).check_reads_tool_calls()
