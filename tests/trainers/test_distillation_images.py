"""A student and a teacher that each see a row's pictures with their own tower."""

import copy

import pytest
import torch

from covey import UsageError
from tests import plain, plain_distillation, tiny, vision
from tests.run.released import ThreeTurns


def distiller(family, **options):
    given = {
        "model": vision.model(family),
        "processing_class": vision.processor(family),
        "train_dataset": vision.rows(),
    }
    return tiny.distiller(**given | {"prompts_per_step": 3, "max_completion_length": 5} | options)


def own_logits(model, processor, prompt, ids):
    """By the processor and the model's own forward."""
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processor.apply_chat_template(prompt.content, **options))
    for name, filler in {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0, "input_ids": None}.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.tensor([ids if filler is None else [filler] * len(ids)])], 1)
    return model(**inputs, use_cache=False).logits[0, -len(ids) - 1 : -1]


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_the_update_is_the_plain_one(family, tmp_path):
    teacher, processor = vision.model(family, seed=3), vision.processor(family)
    given = vision.saved(tmp_path, family, seed=3) if family == "idefics3" else teacher
    without_placeholders = {"generation_kwargs": {"suppress_tokens": [4, 5, 6, 7]}}  # which its own forward would count
    trainer = distiller(family, teacher_model=given, num_generations=2, beta=0.5, **without_placeholders)
    start, expected, rollouts = copy.deepcopy(trainer.model), copy.deepcopy(trainer.model), trainer.sample()
    trainer.update(rollouts)
    terms = [
        plain_distillation.divergence(*(own_logits(x, processor, prompt, row.ids) for x in (expected, teacher)), 0.5)
        for prompt, row in zip(rollouts.prompts, rollouts.completions, strict=True)
    ]
    plain.sgd_step(torch.cat(terms).mean(), expected)
    plain.assert_same_update(start, trainer.model, expected)


def test_a_teacher_that_would_see_otherwise_is_refused(tmp_path):
    model, processor = vision.built("llava")
    processor.image_processor.image_mean = [0.0] * 3
    tiny.saved(tmp_path, model, processor)
    with pytest.raises(UsageError, match="teacher has a processor that makes other tokens or tensors"):
        distiller("llava", teacher_model=tmp_path)
    with pytest.raises(UsageError, match="teacher reads text only"):
        distiller("llava", teacher_model=tiny.teacher(vocab_size=40))


def test_a_change_to_the_students_processor_holds_for_a_teacher_that_was_stored_alike(tmp_path):
    processor = vision.processor("idefics3")
    processor.image_processor.do_image_splitting = False
    student, teacher = (vision.saved(tmp_path / str(seed), "idefics3", seed=seed) for seed in (0, 1))
    trainer = distiller("idefics3", model=student, teacher_model=teacher, processing_class=processor)
    assert trainer.update(trainer.sample())["divergence"] > 0


def test_a_teacher_of_text_serves_where_only_a_reply_might_have_had_a_picture(said):
    prompts = [vision.ask("how many?")]
    trainer = distiller(
        "llava", teacher_model=tiny.teacher(vocab_size=40), train_dataset=prompts, environment=ThreeTurns
    )
    assert trainer.update(trainer.sample())["divergence"] > 0
    assert "on text only, as the teacher reads text only" in said.text
