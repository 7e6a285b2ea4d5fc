"""The task of recipes/pictures.py, against scripted players, and its script on a tiny model."""

import importlib.util
import re
from pathlib import Path
from statistics import fmean

import pytest
from PIL import ImageColor

from tests import vision


@pytest.fixture
def recipe():
    spec = importlib.util.spec_from_file_location("recipe", Path(__file__).parents[1] / "recipes/pictures.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def accuracy(recipe, player, rows):
    completions = [[{"role": "assistant", "content": player(row)}] for row in rows]
    return fmean(recipe.Grader().is_right(completions, *([row[key] for row in rows] for key in ("answer", "number"))))


def test_only_a_player_who_looks_in_the_right_place_wins(recipe):
    names = {ImageColor.getrgb(name): name for name in recipe.COLOURS}

    def looks(row):
        question = row["prompt"][0]["content"]
        centre = 64 + 128 * ("right" in question), 64 + 128 * ("bottom" in question)
        return f"It is {names[row['image'].getpixel(centre)]}."

    rows = recipe.make_rows(0)[0]
    assert accuracy(recipe, looks, rows) == 1
    assert accuracy(recipe, lambda row: names[row["image"].getpixel((64, 64))].title(), rows) == 0.25
    assert accuracy(recipe, lambda _: " or ".join(recipe.COLOURS), rows) == pytest.approx(1 / 6, abs=0.03)
    assert accuracy(recipe, lambda _: "", rows) == 0


def test_rows_follow_the_seed_and_no_held_out_layout_is_trained_on(recipe):
    def layouts(rows):
        return {tuple(row["answer"] for row in rows[first : first + 4]) for first in range(0, len(rows), 4)}

    train, held_out = recipe.make_rows(0)
    assert len(layouts(held_out)) == 50 and not layouts(held_out) & layouts(train)
    assert recipe.make_rows(0)[1] == held_out != recipe.make_rows(1)[1]


def test_the_script_evaluates_trains_and_evaluates(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    vision.saved(recipe.MODEL, "idefics3")
    recipe.STEPS, recipe.PICTURES_PER_STEP, recipe.HELD_OUT, recipe.ONE_SMALL_TILE = 1, 1, 2, None
    recipe.main(seed=3)
    assert re.search(r"accuracy: 0\.000 ± 0\.000 before, 0\.000 ± 0\.000 after, in \d+ s", capsys.readouterr().out)
    assert Path("runs/pictures-3/metrics.jsonl").read_text().count('"eval_reward"') == 2
