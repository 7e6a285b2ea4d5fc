"""What the first release wrote still resumes, to the weights that it reached, and a seed still gives its samples."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from covey.cli import main
from tests import plain
from tests.report.runs import drawn
from tests.run import released


@pytest.fixture(autouse=True)
def in_a_copy_of_the_stored_files(tmp_path, monkeypatch):
    shutil.copytree(released.STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_it_went_on_as_the_release_did(name):
    folder = Path(name, "run")
    rewards = json.loads(Path(name, "rewards.json").read_text())
    assert max(map(int, rewards)) > released.STOP, "the case never samples after its checkpoint"
    assert released.logged_rewards(folder) == pytest.approx(rewards, abs=1e-5)

    start = released.trained_weights(folder / f"checkpoint-{released.STOP}")
    ours = released.trained_weights(folder / f"checkpoint-{released.END}")
    theirs = load_file(Path(name, "final-weights.safetensors"))
    assert ours.keys() == theirs.keys()
    for part in {key.partition(".")[0] for key in theirs}:  # so that a small value head cannot hide behind the policy
        start_of_part = {key: weight for key, weight in start.items() if key.startswith(part)}
        plain.assert_same_update(start_of_part, ours, theirs, tolerance=2e-4)


@pytest.mark.parametrize("name", released.RUNS)
def test_a_released_run_resumes_on_one_process(name):
    released.train(name, released.END, resume=True)
    assert_it_went_on_as_the_release_did(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, run in released.RUNS.items() if run.processes > 1])
def test_a_released_run_resumes_on_two_processes(name):
    released.train_on_its_processes(name, released.END, resume=True)
    assert_it_went_on_as_the_release_did(name)


@pytest.mark.parametrize("name", released.RUNS)
def test_the_report_opens_a_released_run(name):
    assert main(["report", f"{name}/run", "--output", "report.html"]) == 0
    rewards = list(released.logged_rewards(Path(name, "run")).values())
    assert drawn(Path("report.html"))["Reward"]["training"]["mean"] == pytest.approx(rewards, rel=1e-5)


@pytest.mark.parametrize("name", released.SAMPLINGS)
def test_a_seed_gives_the_released_samples(name):
    assert released.samples(name) == json.loads(Path("samples.json").read_text())[name]
