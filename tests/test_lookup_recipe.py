"""The game of recipes/lookup.py, against scripted players, and its script on a tiny model."""

import importlib.util
import json
import re
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest

from tests import tiny
from tests.rollout.test_turns import TOOL_TEMPLATE

openai = pytest.importorskip("openai")

ROW = {
    "prompt": [{"role": "user", "content": "The chef is Anna. The pilot is Ben. What pet does the pilot have?"}],
    "files": {"Anna": {"city": "Rome", "pet": "cat"}, "Ben": {"city": "Oslo", "pet": "goat"}},
    "person": "Ben",
    "topic": "pet",
}


@pytest.fixture
def lookup():
    spec = importlib.util.spec_from_file_location("lookup", Path(__file__).parents[1] / "recipes/lookup.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with module.connections:
        yield module


@pytest.fixture
def play(lookup, monkeypatch):
    """Gives (success, partial credit) for a player, which is a function from the last message to the next."""

    def play(player, row, finish_reason="stop"):
        completion = []

        def create(messages, **_):
            completion.extend(messages[-1:] if completion else [])
            completion.append({"role": "assistant", "content": player(messages[-1]["content"])})
            choice = SimpleNamespace(message=SimpleNamespace(**completion[-1]), finish_reason=finish_reason)
            return SimpleNamespace(choices=[choice])

        client = SimpleNamespace(chat=SimpleNamespace(completions=SimpleNamespace(create=create)))
        monkeypatch.setattr(openai, "OpenAI", lambda **_: client)
        success = lookup.solve(SimpleNamespace(base_url="", api_key="", model=""), **row)
        return success, lookup.partial_credit(completion, row["files"], row["person"], row["topic"])

    return play


def saying(*turns):
    turns = iter(turns)
    return lambda _: next(turns)


def reader(text):
    if file := re.fullmatch(r"\w+ lives in (?P<city>\w+) and has a (?P<pet>\w+)\. \w+ (\w+)\?", text):
        return file[file[3]]
    job = re.search(r"does the (\w+)", text)[1]
    return re.search(rf"The {job} is (\w+)", text)[1]


def test_a_player_who_reads_wins_every_game(lookup, play):
    assert {play(reader, row) for row in lookup.make_rows(0)[1]} == {(1, 1)}


def test_a_player_who_ignores_the_file_wins_only_by_chance(lookup, play):
    def guess(row):
        return saying(row["person"], {"city": "Oslo", "pet": "cat"}[row["topic"]])

    rate = fmean(play(guess(row), row)[0] for row in lookup.make_rows(0)[0])
    assert rate == pytest.approx((1 / 10 + 1 / 8) / 2, abs=0.03)


@pytest.mark.parametrize(
    ("turns", "success", "credit"),
    [
        (["The pilot is ben.", "He has a GOAT."], 1, 1),
        (["Anna", "A cat"], 0, 0.5),
        (["Anna", "A goat"], 0, 0),
        (["Ben", "Oslo"], 0, 0.5),
        (["Ben", "A cat or a goat"], 0, 0.5),
        (["Ben", "Ben lives in Oslo and has a goat."], 0, 0.5),
        (["Anna or Ben"], 0, 0),
        (["Benjamin's goat"], 0, 0),
        ([""], 0, 0),
    ],
)
def test_success_needs_both_turns_and_credit_goes_to_each(play, turns, success, credit):
    assert play(saying(*turns), ROW) == (success, credit)


def test_an_answer_that_is_cut_off_loses(play):
    assert play(saying("Ben", "A goat, and"), ROW, finish_reason="length")[0] == 0


def test_rows_follow_the_seed_and_the_held_out_people_are_never_trained_on(lookup):
    def casts(rows):
        return {frozenset(re.findall(r"The \w+ is \w+", row["prompt"][-1]["content"])) for row in rows}

    train, held_out = lookup.make_rows(0)
    assert len(casts(held_out)) == 200 and not casts(held_out) & casts(train)
    assert lookup.make_rows(0) == (train, held_out) != lookup.make_rows(1)


def test_the_script_evaluates_trains_and_evaluates(lookup, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = tiny.text_tokenizer()
    words.chat_template = TOOL_TEMPLATE
    tiny.saved(lookup.MODEL, tiny.model(vocab_size=len(words), max_position_embeddings=1024), words)
    lookup.STEPS, lookup.HELD_OUT = 1, 2
    lookup.main(seed=3)
    assert re.search(r"Held-out success: 0\.000 before, 0\.000 after, in \d+ s", capsys.readouterr().out)
    lines = [json.loads(line) for line in Path("runs/lookup-3/metrics.jsonl").read_text().splitlines()]
    (step,) = [line for line in lines if "reward" in line]
    assert (step["step"], step["turns/mean"], step["episodes/failed"]) == (1, 1, 0)
