"""Real signals to a real process."""

import os
import signal
import subprocess
import sys
import time

import pytest
from safetensors.torch import load_file

from covey.checkpoint_names import checkpoints_in
from covey.run.checkpoints import verify
from tests.run.test_resume import logs

pytestmark = pytest.mark.slow

SCRIPT = """
import resource, signal, sys
from tests import tiny
if len(sys.argv) > 3:  # no file may grow past this, as on a disk that is full
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
signal.signal(signal.SIGINT, signal.default_int_handler)
options = dict(max_steps=24, num_iterations=2, save_strategy="steps", save_steps=int(sys.argv[2]), save_total_limit=2)
trainer = tiny.trainer("grpo", sys.argv[1], **options)
trainer.train(resume_from_checkpoint=__import__("os").path.exists(sys.argv[1] + "/run.json"))
"""


def start(folder, *arguments):
    command = [sys.executable, "-c", SCRIPT, str(folder), *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def finish(process):
    said = process.communicate(timeout=120)[1]
    return process.returncode, said


def wait_until(process, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.0005)


def logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert finish(start(folder, 100))[0] == 0
    return folder


def assert_ends_as(folder, whole):
    assert finish(start(folder, 100))[0] == 0
    assert logs(folder) == logs(whole)
    ours, theirs = (load_file(path / "model.safetensors") for path in (folder, whole))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


def test_signals_kills_and_a_full_disk_lose_nothing(tmp_path, whole):
    for number, step, code in ((signal.SIGTERM, 2, 143), (signal.SIGINT, 5, -2)):
        process = start(tmp_path, 100)
        wait_until(process, lambda step=step: logged(tmp_path) >= step)
        process.send_signal(number)
        ended, said = finish(process)
        assert ended == code and f"checkpoint-{logged(tmp_path)}. To go on" in said

    in_a_save = lambda: logged(tmp_path) >= 9 and any(tmp_path.glob(".checkpoint-*.partial"))  # noqa: E731
    for moment in (in_a_save, lambda: logged(tmp_path) >= 14):
        process = start(tmp_path, 1)
        wait_until(process, moment)
        process.kill()
        assert finish(process)[0] == -9
        for path in checkpoints_in(tmp_path):
            verify(path)

    before = checkpoints_in(tmp_path)
    ended, said = finish(start(tmp_path, 1, 100_000))
    assert ended == 1 and "Earlier checkpoints are whole" in said and checkpoints_in(tmp_path) == before
    assert_ends_as(tmp_path, whole)
