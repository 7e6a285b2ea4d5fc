"""The context after a reply with pictures is the processor's, and tells one picture from another."""

import gc
import string
import weakref

import pytest

from covey.data.picture_ids import PictureEncoder
from covey.errors import EpisodeError
from covey.models.processors import tokenizer_of
from covey.pictures import PictureToken, pictures_in, plain_ids
from covey.rollout.chat import ChatFormat
from tests import tiny, vision
from tests.rollout.chats import call, turn_of
from tests.rollout.seeing import images_of, pixels
from tests.vision import PLACEHOLDER, picture, user


def format_of(processor):
    return ChatFormat(tokenizer_of(processor), [tiny.EOS], {}, PictureEncoder(processor, [PLACEHOLDER]))


def processors_ids(processor, messages):
    return list(processor.apply_chat_template([messages], add_generation_prompt=True, tokenize=True)[0])


def shown_in(context):
    return pixels(image for pictures in pictures_in(context.path()) for image in pictures.images)


def played(chat, first, *replies, turn="ab"):
    """The messages, and the contexts and turns in order."""
    messages, sampled = [first], []
    for reply in replies:
        sampled.append(chat.context(messages, None, sampled[1::2]))
        sampled.append(turn_of(chat, *turn, "<eos>", after=sampled[-1]))
        messages += [chat.parse(sampled[-1], None), reply]
    return messages, [*sampled, chat.context(messages, None, sampled[1::2])]


@pytest.mark.parametrize("family", vision.FAMILIES[:4])
def test_a_growing_chat_has_the_processors_ids_and_processes_each_picture_once(family, monkeypatch):
    processor, runs = vision.processor(family), []
    replies = [user(picture(1, 16, 40)), user("is ", picture(1, 16, 40), picture(2), " it?"), user("so?")]
    with monkeypatch.context() as patch:
        process = type(processor).__call__
        patch.setattr(type(processor), "__call__", lambda *args, **named: runs.append(1) or process(*args, **named))
        messages, segments = played(format_of(processor), user("what ", picture(0)), *replies)
    assert plain_ids(segments[-1].path()) == processors_ids(processor, messages)
    assert shown_in(segments[-1]) == pixels(images_of(messages))
    assert [segment.parent for segment in segments[1:]] == segments[:-1]
    assert len(runs) == 3


def test_what_the_processor_puts_round_a_picture_merges_with_the_words_beside_it():
    processor = vision.processor("gemma3")
    processor.tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])
    messages, segments = played(format_of(processor), user("a"), user("see\n", picture(0), picture(1), "\nso"))
    ids = plain_ids(segments[-1].path())
    assert ids == processors_ids(processor, messages)
    assert {"\n\n\n", "\n\n\n\n"} <= set(processor.tokenizer.convert_ids_to_tokens(ids))


def test_a_history_with_another_picture_branches_there():
    chat = format_of(processor := vision.processor("llava"))
    messages, segments = played(chat, user("what ", picture(0)), user("and ", picture(1)), user("so?"))
    for place, swapped in ((2, user("and ", picture(2))), (0, user("what ", picture(3)))):
        edited = [*messages[:place], swapped, *messages[place + 1 :]]
        context = chat.context(edited, None, segments[1::2])
        assert plain_ids(context.path()) == processors_ids(processor, edited)
        assert shown_in(context) == pixels(images_of(edited))
        assert list(context.ids) == chat.encode("<user>so?<eos><assistant>")


def test_a_text_that_spells_a_pictures_ids_is_not_that_picture():
    chat = format_of(vision.processor("llava"))
    messages, segments = played(chat, user("a"), user(picture(0)), user("b"), user("c"), user("d"), user("e"))
    for _ in range(2):  # the second time, the first's pieces are known
        segments.append(chat.context([user("b"), *messages[1:]], None, segments))
    spelt = [user("b"), messages[1], user("<image>" * 16), *messages[3:]]
    assert not pictures_in(chat.context(spelt, None, segments).path())


@pytest.mark.parametrize("family", vision.FAMILIES[:4])
def test_a_placeholder_that_a_reply_or_the_policy_spells_is_a_plain_token(family):
    processor = vision.processor(family, string.printable)
    chat, spelling = format_of(processor), processor.tokenizer.convert_ids_to_tokens(PLACEHOLDER)
    reply = user(spelling, picture(1), f"{processor.image_token} and {spelling}")
    messages, segments = played(chat, user(picture(0)), reply, turn=spelling)
    ids = segments[-1].path()
    alone = processors_ids(processor, [user(picture(0), picture(1))])
    assert sum(isinstance(token, PictureToken) for token in ids) == alone.count(PLACEHOLDER)
    assert ids.count(PLACEHOLDER) == 2 + (processor.image_token == spelling)
    assert shown_in(segments[-1]) == pixels(images_of(messages)) and segments[-1].parent is segments[-2]


def test_results_that_the_template_puts_in_the_order_of_their_calls_keep_their_pictures():
    processor = vision.processor("llava")
    processor.chat_template = processor.chat_template.replace("in messages", "in messages[:2] + messages[:1:-1]")
    turn = {"role": "assistant", "content": "", "tool_calls": [call("a"), call("b")]}
    results = [user(name, picture(seed)) | {"role": "tool"} for seed, name in enumerate("ba")]
    context = format_of(processor).context([user("a"), turn, *results], None, [])
    assert shown_in(context) == pixels([picture(1), picture(0)])


def test_a_template_that_leaves_a_picture_out_is_an_error():
    processor = vision.processor("llava")
    processor.chat_template = processor.chat_template.replace("<image>", "{{ '<image>' if m.role == 'user' }}")
    with pytest.raises(EpisodeError, match=r"shows 1 of a chat's 2 pictures.*'user' or 'tool'"):
        played(format_of(processor), user(picture(0)), user(picture(1)) | {"role": "tool"})


def test_a_picture_that_the_processor_refuses_is_an_error():
    with pytest.raises(EpisodeError, match="1000 x 2, which the processor refuses"):
        played(format_of(vision.processor("qwen3_vl")), user("a"), user(picture(0, 1000, 2)))


def test_the_chat_format_keeps_no_picture_of_an_episode_that_is_over():
    chat, image = format_of(vision.processor("llava")), picture(0)
    played(chat, user("a"), user(image), user("b"))
    left = weakref.ref(image)
    del image
    for _ in range(5):  # each frees the segments that the last one's spellings held
        gc.collect()
    assert left() is None
