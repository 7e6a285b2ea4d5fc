"""Tools and environments that reply with pictures."""

import base64
import copy
import json
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from covey import UsageError
from covey.rollout import reply_parts
from covey.rollout.reply_parts import BadPicture, parts_of, printed
from tests import plain, tiny, vision
from tests.data.test_images import stored as png
from tests.rollout import scripted, seeing
from tests.rollout.seeing import LOOK, Slides, images_of, pixels
from tests.vision import PLACEHOLDER, picture


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def replying(*replies, opening=None):
    """An environment that gives those, and is then done."""

    class Replying:
        def reset(self):
            self.left = list(replies)
            return opening

        def step(self, text):
            return (self.left.pop(0), 0.0, False) if self.left else (None, 0.0, True)

    return Replying


def tool_of(function):
    def look():
        """Looks."""
        return function()

    return look


def test_the_forms_of_a_picture(tmp_path):
    image = picture(0)
    image.save(path := tmp_path / "a.png")
    pixel_forms = [image, np.array(image), torch.tensor(np.array(image)).permute(2, 0, 1), png(image)]
    in_a_part = [*pixel_forms, path, data_url(image), {"bytes": png(image), "path": None}, np.array(image) / 255]
    parts = [{"type": "image", "image": form} for form in in_a_part]
    parts.append({"type": "image_url", "image_url": {"url": data_url(image)}})
    text = base64.b64encode(png(image)).decode()
    parts += [{"type": "image", key: text} for key in ("base64", "data")]
    parts += [{"type": "image", "url": data_url(image)}, {"type": "input_image", "image_url": data_url(image)}]
    parts.append({"type": "image", "source": {"type": "base64", "data": text}})
    for form in (*pixel_forms, *parts):
        assert parts_of(form, "look", can_see=True) == vision.user(image)["content"]
        among = ("a", form, {"type": "text", "text": "b"})
        assert parts_of(among, "look", can_see=True) == vision.user("a", image, "b")["content"]


def test_what_is_no_picture_stays_text():
    others = ["a.png", b"bytes", np.eye(3, dtype=np.uint8), np.zeros((3, 3, 3)), [1, "a"], [], None, {"image": "a"}]
    for other in (*others, [{"type": "image", "name": "a.png"}]):
        assert parts_of(other, "look", can_see=False) is None and printed(other, "look", can_see=False) == str(other)


def test_no_picture_is_printed_to_a_model_that_sees_and_bytes_and_arrays_are_to_one_that_does_not():
    frame, data = np.zeros((6, 3, 3), np.uint8), png(picture(0))
    for reply in ({"obs": frame}, {"image": data}, {"content": [{"type": "image", "data": "a"}]}):
        with pytest.raises(BadPicture, match="a picture inside"):
            printed(reply, "look", can_see=True)
        assert printed(reply, "look", can_see=False) == str(reply)
    for reply in (frame, data, {"type": "image", "url": "a.png"}):
        assert parts_of(reply, "look", can_see=False, prints_arrays=True) is None
    for part in ({"type": "image", "path": "a.png"}, {"type": "input_image", "file_id": "a"}):
        with pytest.raises(BadPicture, match="opens no path"):
            parts_of(part, "look", can_see=True)


def test_an_environments_picture_is_copied_on_its_own_thread(monkeypatch):
    returned, copied, read = set(), set(), reply_parts.picture
    monkeypatch.setattr(reply_parts, "picture", lambda *args: copied.add(threading.get_ident()) or read(*args))

    class Game:
        def reset(self):
            returned.add(threading.get_ident())
            return picture(0)

        def step(self, text):
            return self.reset(), 0.0, False

    seeing.trainer(environment=Game, max_tool_calling_iterations=1).sample()
    assert copied == returned


def test_a_string_is_never_a_path_or_an_address(tmp_path):
    picture(0).save(path := str(tmp_path / "a.png"))
    for value in (path, f"file://{path}", {"path": path}, {"bytes": path}, "http://127.0.0.1/a.png", None):
        with pytest.raises(BadPicture, match="opens no path that is a string"):
            parts_of([{"type": "image", "image": value}], "look", can_see=True)


@pytest.mark.parametrize("family", seeing.slow_but_for({"gemma3", "qwen3_vl"}, vision.FAMILIES))
def test_the_update_is_that_of_the_models_own_forward(family):
    trainer = seeing.trainer(family, environment=Slides)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    rewards = trainer.score(rollouts)
    trainer.update(rollouts)

    episodes = seeing.rows_of(rollouts)
    assert [len(images) for ((*_, images),) in episodes] == [4] * 8
    expected, logprobs = seeing.after_grpo(start, trainer.processing_class, episodes, rewards)
    for row, own in zip(rollouts.completions, logprobs, strict=True):
        assert np.array(row.logprobs)[row.written] == pytest.approx(own, abs=2e-4)
    plain.assert_same_update(start, trainer.model, expected, tolerance=1e-3)


def test_a_tools_pictures_reach_the_policy_and_the_rewards_in_a_run_whose_prompts_have_none():
    spy, rows = scripted.Spy(), [vision.ask("ab"), vision.ask("cab")]
    look = tool_of(lambda: ["here ", picture(0)])
    trainer = seeing.trainer(**seeing.calling(LOOK), tools=[look], train_dataset=rows, reward_funcs=spy)
    trainer.score(rollouts := trainer.sample())
    assert spy.results == [vision.user("here ", picture(0))["content"]] * 8
    assert spy.raw_completions == [f"{LOOK}<eos><user>here {'<image>' * 16}<eos><assistant>{LOOK}<eos>"] * 8
    assert {row.text for row in rollouts.completions} == {f"{LOOK}here {LOOK}"}


def test_each_call_of_a_turn_shows_the_canvas_as_it_left_it():
    class Painter:
        def reset(self):
            self.canvas, self.strokes = Image.new("RGB", (16, 16)), 0
            return [{"type": "image", "image": self.canvas}, {"type": "text", "text": "paint"}]

        def look(self):
            """Paints."""
            self.strokes += 1
            self.canvas.paste((self.strokes, 0, 0), (0, 0, 16, 16))
            return self.canvas

    trainer = seeing.trainer(**seeing.calling(LOOK * 3), environment_factory=Painter, train_dataset=None)
    for ((ids, _, images),) in seeing.rows_of(trainer.sample()):
        assert [image.getpixel((0, 0))[0] for image in images] == [0, 1, 2, 3] and ids.count(PLACEHOLDER) == 4 * 16


def test_reset_adds_its_picture_to_a_prompt_that_has_one(said):
    messages = [vision.user("and ", picture(6)) | {"role": "system"}, vision.user("so?")]
    trainer = seeing.trainer("qwen3_vl", environment=replying(messages, opening=[" or ", picture(5)]))
    rollouts = trainer.sample(vision.rows()[:1])
    chat = [vision.user(vision.rows()[0]["image"], "how many?", " or ", picture(5))]
    wanted = trainer.processing_class.apply_chat_template([chat], add_generation_prompt=True, tokenize=True)[0]
    for prompt, row in zip(rollouts.prompts, rollouts.completions, strict=True):
        assert prompt.ids == wanted and pixels(images_of(prompt.content)) == pixels(images_of(chat))
        assert row.messages[1:3] == messages
    assert "siblings" not in said.text


def test_a_reply_that_does_not_fit_is_left_out_whole():
    counts = set()
    for limit in (12, 19, 40):
        trainer = seeing.trainer(environment=replying(picture(0)), max_completion_length=limit, max_turn_length=1)
        for row in trainer.sample().completions:
            shown = sum(token == PLACEHOLDER and not own for token, own in zip(row.ids, row.written, strict=True))
            counts.add((limit, shown, row.finished))
    assert counts == {(12, 0, False), (19, 0, False), (40, 16, True)}


BAD = {
    "damaged or cut short": lambda: png(picture(0))[:60],
    "beside a picture": lambda: [picture(0), 7],
    "a picture inside": lambda: {"screen": picture(0)},
    "has no pixels": lambda: Image.new("RGB", (0, 4)),
}


@pytest.mark.parametrize("by", ["tool", "step", "reset"])
def test_a_bad_picture_fails_its_episode_with_its_cause(by):
    makers, lock = list(BAD.values()), threading.Lock()

    def reply():
        with lock:
            return makers.pop()() if makers else picture(0)

    class Game:
        def reset(self):
            return reply() if by == "reset" else None

        def step(self, text):
            return reply() if by == "step" else "", 0.0, False

    given = {"tools": [tool_of(reply)]} if by == "tool" else {"environment": Game}
    trainer = seeing.trainer(**seeing.calling(LOOK), **given)
    causes = [row.failure for row in trainer.sample().completions if row.failure]
    assert len(causes) == len(BAD) and all(("look" if by == "tool" else f"Game.{by}") in cause for cause in causes)
    for words in BAD.keys() - ({"a picture inside"} if by == "reset" else set()):
        assert any(words in cause for cause in causes)


def test_a_run_that_cannot_see_says_so():
    given = [{"tools": [tool_of(picture)]}, {"environment": replying(picture())}]
    given += [{"environment": replying([vision.user(picture())])}, {"environment": replying(opening=picture())}]
    for each in given:
        with pytest.raises(UsageError, match="returned a picture, but this run takes text only"):
            scripted.trained(LOOK, reward_funcs=scripted.Spy(), **each)


@pytest.mark.parametrize("game", [replying(picture()), replying(opening=picture())], ids=["step", "reset"])
def test_a_picture_needs_a_chat(game):
    with pytest.raises(UsageError, match="as_chat=True"):
        seeing.trainer(environment=game, train_dataset=tiny.rows(["ab", "cab"])).train()


@pytest.mark.parametrize("kind", seeing.slow_but_for({"ppo"}, ["grpo", "rloo", "ppo"]))
def test_a_run_logs_its_pictures_by_name_and_as_a_word(kind, tmp_path, capsys):
    options = {"eval_dataset": vision.rows() * 2, "eval_on_start": True, "log_completions": True, "beta": 0.1}
    seeing.trainer("llava", kind, tmp_path, environment=Slides, **options).train()
    text = (tmp_path / "completions.jsonl").read_text()
    stored = [json.loads(line)["name"] for line in (tmp_path / "thumbnails.jsonl").read_text().splitlines()]
    groups = list(map(json.loads, text.splitlines()))
    turns = [turn for group in groups for row in group["completions"] for turn in row["turns"]]
    assert {group["split"] for group in groups} == {"train", "eval"}
    assert sorted(stored) == sorted({name for each in groups + turns for name in each.get("pictures", ())})
    assert [len(turn.get("pictures", ())) for turn in turns[:5]] == [0, 1, 0, 2, 0] and turns[1]["text"] == "[picture]"
    shown = capsys.readouterr().out
    assert "[picture]" in shown and "PIL" not in shown + text
