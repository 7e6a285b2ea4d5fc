"""A loop by hand gets the processor's ids, and its edits keep their pictures or are refused."""

import copy
import json
import pickle

import pytest
import torch

from covey import UsageError
from tests import plain, tiny, vision
from tests.rollout import seeing
from tests.vision import PLACEHOLDER


@pytest.fixture(scope="module")
def sampled():
    trainer = seeing.trainer("idefics3", environment=seeing.Slides)
    return trainer, trainer.sample()


def first_picture(row):
    return next(place for place, token in enumerate(row.ids) if token == PLACEHOLDER and not row.written[place])


def test_the_ids_are_the_processors(sampled):
    trainer, rollouts = sampled
    processor = trainer.processing_class
    for prompt, row in zip(rollouts.prompts, rollouts.completions, strict=True):
        assert (
            prompt.ids == processor.apply_chat_template([prompt.content], add_generation_prompt=True, tokenize=True)[0]
        )
        assert json.loads(json.dumps(row.ids)) == torch.tensor(row.ids).tolist() == row.ids
        assert "<global-img><image><image>" in processor.decode(row.ids)


def test_edited_rollouts_are_trained_on_with_their_own_pictures():
    trainer = seeing.trainer(environment=seeing.Slides)
    start, rollouts = copy.deepcopy(trainer.model), pickle.loads(pickle.dumps(copy.deepcopy(trainer.sample())))
    first, second = (group.prompt for group in rollouts.groups)
    first.ids, second.ids = [20, *second.ids], first.ids[:-1]
    first.content, second.content = second.content, first.content
    row = rollouts.completions[0]
    end = first_picture(row) + 16
    rollouts.groups[0].completions[0] = row = type(row)(row.ids[:end], row.written[:end], messages=row.messages[:2])
    row.add_turn([21, PLACEHOLDER, tiny.EOS])
    rewards = vision.varied([each.ids for each in rollouts.completions])
    for each in rollouts.completions:
        each.logprobs = each.entropy = []
    trainer.update(rollouts, rewards)

    expected, _ = seeing.after_grpo(start, trainer.processing_class, seeing.rows_of(rollouts), rewards)
    plain.assert_same_update(start, trainer.model, expected, tolerance=1e-3)


def test_drawing_on_a_messages_picture_leaves_the_one_that_is_trained_on(sampled):
    (row,) = sampled[0].sample(num_generations=1).groups[0].completions
    shown, trained = seeing.images_of(row.messages)[0], row.ids[first_picture(row)].token.pictures.images[0]
    before = trained.tobytes()
    shown.paste("red", (0, 0, 8, 8))
    assert trained.tobytes() == before != shown.tobytes()


def cut_inside(prompt, row):
    end = first_picture(row) + 2
    row.ids, row.written = row.ids[:end], row.written[:end]


def mark_as_written(prompt, row):
    row.written[first_picture(row)] = True


EDITS = [
    (cut_inside, "A completion of group 1 has been edited inside a picture"),
    (mark_as_written, "as `written`"),
    (lambda prompt, row: prompt.ids.remove(PLACEHOLDER), "The prompt of group 1 has been edited inside a picture"),
    (lambda prompt, row: prompt.ids.insert(prompt.ids.index(PLACEHOLDER) + 1, 20), "edited inside a picture"),
    (lambda prompt, row: setattr(prompt, "ids", torch.tensor(prompt.ids).tolist()), "did not come from sample"),
    (lambda prompt, row: row.add_reply([PLACEHOLDER]), "did not come from sample"),
]


@pytest.mark.parametrize(("edit", "words"), EDITS)
def test_an_edit_that_loses_a_picture_is_refused(sampled, edit, words):
    trainer, rollouts = sampled[0], copy.deepcopy(sampled[1])
    edit(rollouts.groups[1].prompt, rollouts.groups[1].completions[2])
    with pytest.raises(UsageError, match=words):
        trainer.update(rollouts, [0.0] * 8)


def test_a_trainer_on_text_refuses_them(sampled):
    with pytest.raises(UsageError, match="has a picture, but this trainer takes text only"):
        tiny.trainer().update(copy.deepcopy(sampled[1]), [0.0] * 8)
