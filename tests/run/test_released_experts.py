"""A run from before the routers' balance loss goes on without it, unless it is asked for."""

import shutil

import pytest
from safetensors.torch import load_file

from tests import plain, tiny
from tests.run.released_experts import END, STORED, trainer


@pytest.fixture(autouse=True)
def in_a_copy_of_the_stored_files(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def resumed(until, **options):
    going = trainer(until, **options)
    going.train(resume_from_checkpoint=True)
    return going


def steps_with_the_loss(going):
    return [line["step"] for line in going.state.log_history if "aux_loss" in line]


def test_it_reaches_the_weights_of_its_release_through_later_checkpoints_and_edits(said):
    start = tiny.weights(trainer(END).model)
    going = resumed(until=2)
    going.args.logging_first_step = True
    going.callback_handler.callbacks[:] = trainer(until=3).callback_handler.callbacks
    going.train()
    assert going.state.global_step == 3
    plain.assert_same_update(start, resumed(END).model, load_file("final-weights.safetensors"))
    assert "the run differs" not in said.text


def test_a_coefficient_that_is_asked_for_is_a_change_like_any_other(said):
    assert steps_with_the_loss(resumed(2, router_aux_loss_coef=None)) == [2]
    assert "From step 1 on, the run differs: router_aux_loss_coef was 0 and is 0.5" in said.text
    assert steps_with_the_loss(resumed(3, router_aux_loss_coef=0.0)) == [2]
    assert "From step 2 on, the run differs: router_aux_loss_coef was None and is 0" in said.text
