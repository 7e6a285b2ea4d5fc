"""An agent that is given pictures, and sends them."""

import copy

import numpy as np
import pytest
from PIL import Image

from covey.pictures import pictures_in
from covey.rollout.endpoint import album
from covey.rollout.endpoint.request import MOST_BYTES
from tests import plain, vision
from tests.endpoint.playing import IDS, ask, refusal, user
from tests.rollout import seeing
from tests.rollout.test_picture_replies import data_url
from tests.vision import picture


def part(url, **options):
    return {"type": "image_url", "image_url": {"url": url if isinstance(url, str) else data_url(url), **options}}


def played(solve, **options):
    """One episode's trace. What the function raises is its failure."""
    trainer = seeing.trainer(agent=solve, reward_funcs=None, **options)
    (group,) = trainer._run.sampler.sample(trainer._run.next_prompts(1), 1, key=(0, 0, 0))
    assert group.traces[0].failure is None, group.traces[0].failure
    return group.traces[0]


@pytest.mark.parametrize("family", seeing.slow_but_for({"idefics3"}, vision.FAMILIES))
def test_the_update_is_that_of_the_models_own_forward_on_each_call(family):
    episodes = []

    def solve(endpoint, prompt, image):
        calls, logprobs = [], []

        def say(messages, *images):
            response = ask(endpoint, messages, **IDS)
            context, (choice,) = response.prompt_token_ids, response.choices
            written = [False] * len(context) + [True] * len(choice.token_ids)
            calls.append((context + choice.token_ids, written, list(images)))
            logprobs.extend(token.logprob for token in choice.logprobs.content)
            return choice.message.to_dict()

        first = say(prompt, image)
        shot = picture(len(first["content"]), 16, 24)
        second = say([*prompt, first, user([part(shot)])], image, shot)
        say([user([part(shot), {"type": "text", "text": "so?"}]), second, user("and?")], shot)
        reward = vision.varied([[token for ids, _, _ in calls for token in ids]])[0]
        episodes.append((image.size, calls, logprobs, reward))
        return reward

    trainer = seeing.trainer(family, agent=solve, reward_funcs=None)
    start = copy.deepcopy(trainer.model)
    trainer.train()
    _, calls, sampled, rewards = zip(*sorted(episodes, key=lambda episode: episode[0]), strict=True)
    expected, logprobs = seeing.after_grpo(start, trainer.processing_class, calls, rewards)
    assert len(calls) == 8 and np.concatenate(sampled) == pytest.approx(np.concatenate(logprobs), abs=2e-4)
    plain.assert_same_update(start, trainer.model, expected, tolerance=1e-3)


def test_a_history_that_is_sent_again_is_one_branch_and_is_decoded_once(monkeypatch):
    decoded, decode = [], album.picture_part
    monkeypatch.setattr(album, "picture_part", lambda *args: decoded.append(1) or decode(*args))

    def solve(endpoint, prompt):
        for seed in range(3):
            prompt += [ask(endpoint, prompt).choices[0].message, user([part(picture(seed + 5))])]

    trace = played(solve, **seeing.calling("ok") | {"max_tool_calling_iterations": None})
    (branch,) = trace.branches()
    shown = [image for pictures in pictures_in(branch.ids) for image in pictures.images]
    assert seeing.pixels(shown) == seeing.pixels([vision.rows()[0]["image"], picture(5), picture(6)])
    assert len(decoded) == 3
    assert trace.messages()[1] == vision.user(picture(5)) and trace.content == [vision.user(shown[0], "how many?")]


def test_a_picture_that_cannot_be_had_is_refused_and_harms_nothing(tmp_path, monkeypatch, said):
    picture(0).save(path := tmp_path / "a.png")
    monkeypatch.setattr(album, "MOST_PIXELS", 1000)
    refused = {
        "fetches no URL": [part(str(path))],
        "opens no file": [part(path.as_uri())],
        "a picture must be": [{"type": "image_url", "image_url": data_url(picture(0))}],
        "only text and image_url": [{"type": "image", "image": str(path)}],
        "not in base64": [part(f"data:,{path}")],
        "cut short": [part(data_url(picture(0))[:102])],
        "at most 256 pictures": [part(picture(0))] * 257,
        "at most 1,000 pixels": [part(picture(0)), part(picture(1))],
    }

    def solve(endpoint, prompt):
        for words, content in (refused | {"no URL": [part(f"{endpoint.base_url}/models")]}).items():
            error = refusal(endpoint, [user(content)])
            assert error.status_code == 400 and words in error.message, error.message
        ask(endpoint, [user([part(picture(0), detail="low")])])

    assert played(solve).counts == {"turns/mean": 1} and "picture's detail" in said.text


def test_pictures_may_make_a_request_larger_than_text_may():
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(1100, 1100, 3), dtype=np.uint8))

    def solve(endpoint):
        sent = part(noise)
        assert len(sent["image_url"]["url"]) > MOST_BYTES
        ask(endpoint, [user([sent])])
        assert refusal(endpoint, [user([sent, {"type": "text", "text": "a" * MOST_BYTES}])]).status_code == 413

    assert seeing.images_of(played(solve).content) == [noise]
