"""Each process serves its own episodes, and the update is the plain loop's over all of them."""

import copy
import subprocess
import sys

import pytest

from tests import tiny
from tests.endpoint.playing import agent_trainer
from tests.endpoint.test_updates import assert_is_grpos_update, wandering
from tests.engines.test_engines import ENVIRONMENT, ROOT, finish, free_port, torchrun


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
    command = [sys.executable, "-m", *torchrun(free_port()).split(), "-m", "tests.endpoint.test_two_processes"]
    process = subprocess.Popen(
        command, cwd=ROOT, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    said = finish(process)
    assert process.returncode == 0, said[-6000:]


if __name__ == "__main__":
    work()
