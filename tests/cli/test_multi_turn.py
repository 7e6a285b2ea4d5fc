"""Tools and environments, named on the command line."""

import json
from pathlib import Path

import pytest

from covey.cli import main
from tests import tiny
from tests.rollout import scripted

MINE = '''
def look() -> str:
    """Looks."""
    return "seven"

KIT = [look]

def told(completions):
    return [float(turns[1]["content"] == "seven") for turns in completions]

class Game:
    def reset(self):
        return " and more"

    def step(self, text):
        return "", 7.0, True

class Broken(Game):
    def step(self, text):
        raise ConnectionError("the sandbox is down")

class Room:
    def reset(self):
        self.looks = 0
        return "Look."

    def look(self) -> str:
        """Looks."""
        self.looks += 1
        return "seven"

    def get_reward(self):
        return 3 * self.looks

ROOMS = {"room": Room}

def solve(endpoint):
    raise ConnectionError(f"nobody plays at {type(endpoint).__name__}")
'''


@pytest.fixture
def covey(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.saved("model", *scripted.policy({"<assistant>": [scripted.call("look")]}).values())
    Path("mine.py").write_text(MINE)
    Path("rows.jsonl").write_text(json.dumps({"prompt": [scripted.user("ab")]}))
    Path("rooms.csv").write_text("environment\nroom\n")

    def run(line):
        capsys.readouterr()
        code = main(f"{line} --model_name_or_path model".split())
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("command", "recipe", "reward"),
    [
        ("grpo", {"dataset_name": "rows.jsonl", "tools": ["mine.py:KIT"], "reward_funcs": ["mine.py:told"]}, 1),
        ("ppo", {"dataset_name": "rows.jsonl", "environment": "mine.py:Game"}, 7),
        ("rloo", {"dataset_name": "rooms.csv", "environment_factory": "mine.py:ROOMS"}, 3),
    ],
)
def test_one_recipe_trains_and_evaluates(covey, command, recipe, reward):
    Path("r.yaml").write_text(json.dumps(recipe | {"max_tool_calling_iterations": 1}))
    assert covey(f"{command} --config r.yaml --max_steps 1 --logging_steps 1 --output_dir run")[0] == 0
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["reward"] == reward
    assert covey("eval --config r.yaml --output out.json")[0] == 0
    assert json.loads(Path("out.json").read_text())["eval_reward"] == reward


def test_a_dry_run_shows_what_reset_wrote_and_needs_no_dataset(covey):
    code, said = covey(
        "grpo --environment_factory mine.py:Room --max_steps 1 --max_tool_calling_iterations 1 --dry_run"
    )
    assert code == 0 and "[look]<user>Look.<eos><assistant>" in said and "rewards/Room/mean: 3" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset_name rows.jsonl --environment mine.py:Broken --dry_run", "the sandbox is down"),
        ("--dataset_name rows.jsonl --agent mine.py:solve --dry_run", "nobody plays at Endpoint"),
        ("--dataset_name rows.jsonl --environment mine.py:Gane", "Did you mean Game?"),
        ("--dataset_name rows.jsonl --agent mine.py", "--agent is 'mine.py'. Give file.py:name"),
        ("--dataset_name rows.jsonl --tools mine.py:look", "Give --reward_funcs"),
        ("--environment mine.py:Game", "Give --dataset_name"),
        ("--environment_factory mine.py:ROOMS --max_steps 1", "Give --dataset_name, with an `environment` column"),
        ("--environment_factory mine.py:Room --max_steps 1 --eval_on_start", "Give --eval_dataset_name"),
        ("--environment_factory mine.py:Room --max_steps 1 --dataset_train_split a", "--dataset_train_split"),
    ],
)
def test_a_mistake_gets_one_message(covey, flags, message):
    code, said = covey(f"grpo {flags}")
    assert code != 0 and message in said and "Traceback" not in said and "The checks passed" not in said
