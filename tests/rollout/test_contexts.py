import gc
import pickle

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from covey.concurrency import run_all
from covey.data.encoding import PromptEncoder
from covey.errors import EpisodeError
from covey.rollout.agents import Episode, Rules, single_turn
from covey.trace import Prompt, Segment
from tests.rollout import chats
from tests.rollout.chats import call, chat_format, chatml, each_call, look, thinker, turn_of
from tests.rollout.scripted import user

END = "<|im_end|>"
REPLY = "\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n"
NO_THOUGHT = "<think>\n\n</think>\n\n"
CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
NEXT_ROLE = (
    "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>\n{{ m.content }}"
    "{% if m.tool_calls %}" + chats.TAGGED_JSON + "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
PLAIN_TEXT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


class Game:
    """An episode as the agents play it, with turns that are given."""

    def __init__(self, chat, messages=None, tools=None, max_tokens=10**6, cap=None, **encoding):
        self.chat, self.tools = chat, tools
        encoder = PromptEncoder(chat.tokenizer, context=None, tools=tools, **encoding)
        prompt = encoder.encode({"prompt": messages or [user("Play.")]}, "")
        self.episode = Episode(prompt, (0,), self, Rules(chat.tokenizer, list(chat.stop_ids), max_tokens, cap))
        self.messages = list(prompt.content)

    async def generate(self, request):
        ids = turn_of(self.chat, *self.pieces).ids[: request.max_tokens]
        return Segment(ids, request.context, by_policy=True)

    def play(self, *pieces, reply=None):
        """Returns the turn, and the context after its reply."""
        self.pieces, episode = pieces, self.episode
        (turn,) = run_all([episode.write()])
        self.messages += [self.chat.parse(turn, self.tools), reply or user("Go on.")]
        context = self.chat.context(self.messages, self.tools, [episode.root, *episode.segments], episode.prompt)
        self.has_room = episode.follow(context)
        return turn, context

    def text(self, ids):
        return self.chat.tokenizer.decode(ids)

    def templates_ids(self):
        ids = self.chat.tokenizer.apply_chat_template(self.messages, self.tools, add_generation_prompt=True)
        return tuple(ids["input_ids"])


@pytest.mark.parametrize("bos", [False, True])
def test_sampled_ids_are_kept_where_the_text_would_encode_to_others(bos):
    game = Game(chat_format(chatml(), bos=bos))
    for _ in range(3):
        turn, context = game.play("\n", "a", "b", " é", END)
        assert context.parent is turn and game.text(context.ids) == REPLY
    assert game.text(context.path()) == "<s>" * bos + game.text(game.templates_ids())
    assert len(game.episode.trace().branches()) == 1


@pytest.mark.parametrize("bos", [False, True])
def test_a_chat_needs_no_prompt_to_go_on_from_a_root_made_elsewhere(bos):
    game = Game(chat := chat_format(chatml(), bos=bos))
    assert chat.context(game.messages, None, []).path() == game.episode.root.ids
    turn = turn_of(chat, "a", "b", END, after=game.episode.root)
    assert chat.context([*game.messages, chat.parse(turn, None), user("Go on.")], None, [turn]).parent is turn


@pytest.mark.parametrize(
    ("pieces", "options"),
    [(["so</answer>"], {}), (["so on and on"], {"cap": 4}), (["so o", "ok"], {"stops": [END, "ok"]})],
    ids=["stop string", "cap", "ordinary stop token"],
)
def test_the_templates_end_marker_follows_a_turn_that_has_none(pieces, options):
    game = Game(chat_format(chatml(), options.get("stops", [END])), cap=options.get("cap"))
    turn, context = game.play(*pieces)
    assert game.messages[1]["content"] == game.text(turn.ids) == "".join(pieces)[: options.get("cap")]
    assert context.parent is turn and game.text(context.ids) == END + REPLY


def test_an_end_marker_that_is_an_ordinary_token_is_not_written_twice():
    game = Game(chat_format(chatml().replace(END, "ok"), ["ok"]))
    turn, context = game.play("so", "ok")
    assert context.parent is turn and context.path() == game.templates_ids() and game.messages[1]["content"] == "so"


@pytest.mark.parametrize("stop", ["<|observation|>", "<|user|>"])
def test_a_turn_that_the_next_roles_token_ends_is_followed_by_the_right_role_once(stop):
    game = Game(chat_format(NEXT_ROLE), tools=[look])
    turn, context = game.play(CALL, stop, reply={"role": "tool", "content": "5"})
    assert context.path() == game.templates_ids() and (context.parent is turn) == (stop == "<|observation|>")
    assert game.text(context.ids) == "\n5<|assistant|>\n"


RESPELLED = {
    "white space": (chatml(content="{{ m.content | trim }}"), "\n so \n" + END, None),
    "JSON": (
        chatml(content="{{ '@' if m.role == 'tool' and loop.previtem.tool_calls }}{{ m.content }}"),
        '<tool_call>{"name":"look"}</tool_call>' + END,
        [look],
    ),
    "another stop token": (chatml(), "so</s>", None),
    "dropped reasoning": (thinker("loop.last"), "<think>\nHm.\n</think>\n\nso" + END, None),
    "begun reasoning": (thinker("loop.last", "<think>\n"), "Hm.\n</think>\n\nso" + END, None),
    "the latest reasoning": (thinker("loop.revindex <= 2"), "<think>\nHm.\n</think>\n\nso" + END, None),
    "empty reasoning": (thinker("loop.last", NO_THOUGHT), "so" + END, None),
}


@pytest.mark.parametrize(("template", "text", "tools"), RESPELLED.values(), ids=RESPELLED)
def test_a_respelled_turn_is_the_templates_and_is_charged_shown_and_tokenised_about_once(template, text, tools):
    game = Game(chat_format(template), tools=tools)
    encode, lengths = game.chat.contexts.encode, []
    game.chat.contexts.encode = lambda text: lengths.append(len(text)) or encode(text)
    reply = REPLY + game.text(game.episode.root.ids).rpartition("assistant\n")[2]
    costs = []
    for _ in range(12):
        lengths.clear()
        _, context = game.play(text)
        costs.append(sum(lengths))
        assert context.path() == game.templates_ids() and game.text(context.ids) == reply
    assert costs[-1] == costs[4]
    trace = game.episode.trace()
    assert game.text(trace.ids) == (text + reply) * 12 and trace.text.count("Go on.") == 12
    assert len(trace.branches()) > 10 and pickle.loads(pickle.dumps(trace)).branches() == trace.branches()


def test_a_token_that_would_merge_with_the_generation_prompt_does():
    game = Game(chat_format(chatml()))
    for _ in range(2):
        _, context = game.play("\nso</s>")
        assert context.path() == game.templates_ids()


def test_a_template_with_no_special_tokens_is_followed_too():
    game = Game(chat_format(PLAIN_TEXT))
    for _ in range(3):
        _, context = game.play("a so</s>")
        assert context.path() == game.templates_ids() and game.text(context.ids) == "\n\nuser: Go on.\n\nassistant: "


def test_a_rewritten_history_branches_from_the_last_segment_that_fits():
    chat = chat_format(chatml())
    messages, sampled = [user("Play.")], []
    for word in ("one", "two", "three"):
        sampled.append(turn_of(chat, word, END, after=chat.context(messages, None, sampled)))
        messages += [chat.parse(sampled[-1], None), user("Go on.")]
    edited = [*messages[:3], {"role": "assistant", "content": "2"}, *messages[4:]]
    for history, kept in ((edited, sampled[1].parent), (messages[2:], None)):
        context = chat.context(history, None, sampled)
        assert (
            list(context.path()) == chat.tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
        )
        assert chat.tokenizer.decode(context.ids) == REPLY
        while context and context not in [*sampled, *(turn.parent for turn in sampled)]:
            context = context.parent
        assert context is kept
    again = chat.context(messages[:3], None, sampled)
    assert (again.ids, again.parent) == ((), sampled[1].parent)
    assert chat.context(messages[:1], [look], sampled).path() == chat.context(messages[:1], [look], []).path()


@pytest.mark.parametrize("prompt", ["", NO_THOUGHT])
@pytest.mark.parametrize("text", ["so" + END, "so</s>"])
def test_a_prompt_that_was_cut_stays_cut(prompt, text):
    game = Game(chat_format(chatml(prompt=prompt)), [user("x" * 99 + "yz")], max_prompt_length=60, system_prompt="Be.")
    start = game.text(game.episode.root.ids).removesuffix(prompt)
    assert "Be." in start and 0 < start.count("x") < 60
    for count in (1, 2, 3):
        assert game.text(game.play(text)[1].path()) == start + ("so" + END + REPLY) * count + prompt


def test_the_date_of_a_prompt_lasts_through_its_episode():
    chat = chat_format("{{ today }}" + chatml(), today="Monday")
    game = Game(chat, chat_template_kwargs={"today": "Sunday"})
    for day in ("Monday", "Tuesday", "Tuesday"):
        chat.template_options["today"] = day
        turn, context = game.play("so", END)
        assert context.parent is turn and game.text(context.ids) == REPLY


def test_a_turn_that_went_on_with_the_prompts_last_message_stays_in_it():
    game = Game(chat_format(chatml()), [user("Play."), {"role": "assistant", "content": "I say"}])
    for text in (" so", "I say no"):
        turn, context = game.play(text, END)
        assert context.parent is turn and game.text(context.ids) == REPLY
    game = Game(game.chat, [user("Play."), {"role": "assistant", "content": "ha"}])
    turn, context = game.play("ha", END)
    assert context.parent is turn and game.text(context.ids) == REPLY


def test_special_tokens_stay_in_a_games_turn_and_are_read_in_a_reply_as_in_a_prompt():
    game = Game(chat_format(chatml()))
    for pieces in (["s", "<|im_start|>", "o"], ["so"], ["<s>so"]):
        turn, context = game.play(*pieces, END, reply=user(f"a{END}\ud800"))
        assert game.messages[-2]["content"] == "so" and context.parent is turn
        assert list(context.ids) == game.chat.encode(REPLY.replace("Go on.", f"a{END}?"))
    sent = game.chat.context(game.messages, None, game.episode.segments)  # as an agent would
    assert game.text(sent.path()).count("assistant\nso" + END) == 3


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize("end", [END, ""])
def test_a_tokenizer_that_adds_a_leading_space_adds_none_at_a_seam(scheme, swallows, end):
    pieces = ["\u2581", "\n", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    core.decoder = decoders.Metaspace(prepend_scheme=scheme)
    core.add_special_tokens([AddedToken(token, rstrip=swallows, special=True) for token in (END, "<|im_start|>")])
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chatml())
    game = Game(chat_format(words, [END]))
    episode = game.episode
    for _ in range(3):
        turn = Segment(tuple(words.convert_tokens_to_ids([*"so", end][: 2 + bool(end)])), episode.last, by_policy=True)
        episode.follow(turn)
        game.messages += [game.chat.parse(turn, None), user("Go on.")]
        context = game.chat.context(game.messages, None, episode.segments, episode.prompt)
        assert episode.follow(context) and context.parent is turn and context.path() == game.templates_ids()


@pytest.mark.parametrize("content", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_openais_messages_reach_the_template_in_the_form_that_it_reads(content):
    calls = each_call("[TOOL_CALLS]{{ c.name }}[CALL_ID]{{ call.id[8] }}[ARGS]{{ c.arguments | tojson }}")
    calls = "{{ raise_exception('nine') if m.tool_calls[0].id | length != 9 }}" + calls
    chat = chat_format(chatml(calls, "{{ m.tool_call_id }}" + content))
    sent = [{"id": f"call_{name}", "function": {"name": name, "arguments": '{"x":1}'}} for name in "fg"]
    blocks = [{"type": "text", "text": word} for word in ("se", "ven")]
    messages = [
        user("?"),
        {"role": "assistant", "content": None, "tool_calls": sent},
        {"role": "tool", "tool_call_id": "call_g", "content": blocks},
        {"role": "tool", "content": "eight", "tool_calls": []},
    ]
    before = repr(messages)
    text = chat.tokenizer.decode(chat.context(messages, [look], []).ids)
    assert 'assistant\n[TOOL_CALLS]f[CALL_ID]0[ARGS]{"x": 1}[TOOL_CALLS]g[CALL_ID]1[ARGS]{"x": 1}' + END in text
    assert f"tool\n000000001seven{END}\n<|im_start|>tool\n000000000eight" in text and repr(messages) == before


def test_a_chat_that_the_template_refuses_costs_one_episode():
    chat = chat_format(chatml("{{ raise_exception('one at a time') if m.tool_calls[1:] }}"))
    with pytest.raises(EpisodeError, match="one at a time"):
        chat.context([user("?"), {"role": "assistant", "tool_calls": [call("look")] * 2}], None, [])


def test_nothing_is_kept_of_an_episode_that_is_over():
    chat = chat_format(thinker("loop.last", NO_THOUGHT))
    game = Game(chat)
    for _ in range(3):
        game.play("so", END)
    assert chat.contexts._spellings
    del game
    gc.collect()
    assert not chat.contexts._spellings and not chat._parsed


@pytest.mark.parametrize("template", [chatml(), chatml(prompt=NO_THOUGHT)])
def test_a_reply_is_followed_only_if_a_token_fits_after_it(template):
    game = Game(chat := chat_format(template))
    game.play("so", END)
    for spare in (0, 1):
        tight = Game(chat, max_tokens=game.episode.length + spare)
        tight.play("so", END)
        assert (tight.has_room, tight.episode.finished, len(tight.episode.segments)) == (spare, spare, 1 + spare)


def test_no_branch_is_longer_than_the_prompt_and_a_whole_completion():
    episode = Episode(Prompt([1, 2], "p"), (0,), None, Rules(None, [0], max_tokens=10))
    assert not episode.follow(Segment((1,), Segment((1,) * 11)))
    assert episode.follow(Segment((), repeated := Segment((1,) * 9)))
    assert (episode.last, episode.segments, episode.room) == (repeated, [], 3)


@pytest.mark.parametrize(
    ("text", "max_tokens", "length", "finished", "was_capped"),
    [("sssss", 9, 3, False, True), ("ss" + END, 9, 3, True, False), ("sssss", 2, 2, False, False)],
)
def test_a_single_turn_ends_at_the_cap_unfinished(text, max_tokens, length, finished, was_capped):
    game = Game(chat_format(chatml()), max_tokens=max_tokens, cap=3)
    game.pieces = [text]
    (trace,) = run_all([single_turn(game.episode)])
    assert (trace.length, trace.finished, game.episode.was_capped) == (length, finished, was_capped)


def test_special_tokens_that_the_template_puts_round_a_turn_are_not_written_twice():
    game = Game(chat_format(chatml(content="<|text|>{{ m.content }}<|/text|>")))
    turn, context = game.play("<|text|>so<|/text|>", END)
    assert context.parent is turn and context.path() == game.templates_ids()


@pytest.mark.parametrize("template", [chatml(), thinker("true"), thinker("true", "<think>\n")])
def test_a_turn_with_calls_stays_as_it_was_written_unless_an_agent_sends_it(template):
    game = Game(chat_format(template), tools=[look])
    begun = "<think>\n" * (not game.text(game.episode.root.ids).endswith("<think>\n"))
    for text in (f"So {CALL} and<s> {CALL}\n", '<tool_call>{"name":"look"}</tool_call>', CALL):
        turn, context = game.play(f"{begun}Hm.\n</think>\n\n{text}{END}", reply={"role": "tool", "content": "5"})
        assert game.messages[-2]["tool_calls"][0] == call("look") and context.parent is turn
    assert game.chat.context(game.messages, [look], game.episode.segments).path() == game.templates_ids()


def test_an_end_marker_that_is_no_stop_token_stays_inside_a_turn():
    game = Game(chat_format(chatml(), ["ok"]))
    turn, context = game.play("s", END, "o ", "ok")
    assert context.parent is turn and game.text(context.ids) == END + REPLY
