"""Each process serves its own episodes, and the update is the plain loop's over all of them."""

import copy

import pytest

from tests import tiny
from tests.endpoint.playing import agent_trainer
from tests.endpoint.test_updates import assert_is_grpos_update, wandering
from tests.rollout.two_processes import on_two_processes


def work():
    records, model = [], tiny.model()
    start, reference = copy.deepcopy(model), tiny.nudged(model)
    options = {"model": model, "ref_model": copy.deepcopy(reference), "beta": 0.1, "per_device_train_batch_size": 4}
    trainer = agent_trainer(wandering(records), **options)
    trainer.train()
    shares = trainer._run.world.gather(records)
    assert list(map(len, shares)) == [4, 4]
    assert_is_grpos_update(trainer, start, reference, [*shares[0], *shares[1]])


@pytest.mark.slow
def test_grpo():
    on_two_processes(__name__)


if __name__ == "__main__":
    work()
