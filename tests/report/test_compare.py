import json

import pytest
from matplotlib.image import imread

from covey.errors import UsageError
from covey.report.compare import write_report
from tests.report.runs import drawn, group, page_data, write_run


def lines(*rewards, pace=1.0):
    return [{"step": s, "elapsed": pace * s, "reward": r, "kl": 0.1} for s, r in enumerate(rewards, 1)]


def compared(tmp_path, runs, **options):
    write_report(runs, tmp_path / "out" / "page.html", **options)
    return drawn(tmp_path / "out" / "page.html")


def test_seeds_become_a_mean_and_a_range(tmp_path):
    runs = [write_run(tmp_path / str(s), lines(s, 2 * s), seed=s, run_name=f"seed {s}") for s in (1, 2, 6)]
    (series,) = compared(tmp_path, [*runs, runs[0]])["Reward"].values()
    assert series == {"label": "GRPO (3 runs)", "color": 0, "x": [1, 2], "mean": [3, 6], "low": [1, 2], "high": [6, 12]}


def test_by_time_runs_are_interpolated_where_all_have_data(tmp_path):
    runs = [write_run(tmp_path / "a", lines(0, 2, 4, 6)), write_run(tmp_path / "b", lines(0, 2, 4, 6, pace=2), seed=1)]
    (series,) = compared(tmp_path, runs, x="time")["Reward"].values()
    assert (series["x"], series["low"], series["high"]) == ([2, 3, 4], [0, 1, 2], [2, 4, 6])


def test_a_short_seed_ends_its_band_with_a_warning(tmp_path, said):
    runs = [write_run(tmp_path / "long", lines(1, 1, 1, 1)), write_run(tmp_path / "short", lines(3, 3), seed=1)]
    assert compared(tmp_path, runs)["Reward"]["GRPO (2 runs)"]["mean"] == [2, 2]
    assert "stops at step 2" in said.text


@pytest.mark.parametrize(
    ("configs", "labels"),
    [
        ([{"beta": 0}, {"beta": 0.0, "logging_steps": 1}, {"beta": 1e-5}], ["beta=0 (2 runs)", "beta=1e-05"]),
        ([{"model": "org/small"}, {"model": "org/large"}], ["small", "large"]),
        ([{"model": "a/final"}, {"model": "b/final"}], ["a/final", "b/final"]),
        ([{"algorithm": "rloo", "beta": 0.05}, {"algorithm": "TRL grpo"}], ["RLOO", "TRL GRPO"]),
        (
            [{}, {"algorithm": "ppo", "beta": 1, "whiten": True}, {"algorithm": "ppo", "beta": 1, "whiten": False}],
            ["GRPO", "PPO, whiten=True", "PPO, whiten=False"],
        ),
        ([{"run_name": "mine"}, {"run_name": "mine", "seed": 1}, {"beta": 1}], ["mine (2 runs)", "beta=1"]),
        ([{"run_name": "same"}, {"run_name": "same", "beta": 1}], ["beta=0.04", "beta=1"]),
        ([{"run_name": "x", "output_dir": "x"}, {"beta": 1}], ["beta=0.04", "beta=1"]),
        ([{"template": "a" * 60}, {"template": "b" * 60}], ["run0", "run1"]),
    ],
)
def test_labels_say_what_differs(tmp_path, configs, labels):
    runs = [write_run(tmp_path / f"run{i}", lines(1), **config) for i, config in enumerate(configs)]
    assert list(compared(tmp_path, runs)["Reward"]) == labels


def test_one_run_gives_its_own_page_with_the_metrics_asked_for(tmp_path):
    run = write_run(tmp_path / "run", lines(1, 2, pace=5), [group(1)])
    assert compared(tmp_path, [run], x="time")["Reward"]["training"]["x"] == [5, 10]
    assert list(compared(tmp_path, [run], metrics=["kl"])) == ["KL per token"]
    assert page_data(tmp_path / "out" / "page.html")["groups"][0]["prompt"] == "What is 2 + 2?"


def test_figures_have_a_panel_per_metric_and_literal_labels(tmp_path):
    runs = [write_run(tmp_path / str(i), lines(1, 2), beta=i, run_name=n) for i, n in enumerate(["_a", r"$\bad$"])]
    write_report(runs, tmp_path / "one.png")
    assert imread(tmp_path / "one.png").shape[:2] == (990, 1500)
    write_report(runs, tmp_path / "two.svg", metrics=["reward", "kl"], x="time")
    svg = (tmp_path / "two.svg").read_text()
    assert svg.count('id="axes_') == 2
    assert all(text in svg for text in ("_a", r"$\bad$", "KL per token", "Wall time (s)"))


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("a.pdf", {}, r"\.html, \.png or \.svg"),
        ("a.png", {"metrics": ["rewrad"]}, "No run has logged 'rewrad'. Did you mean 'reward'"),
        ("a.html", {"x": "epoch"}, "'step' or 'time'"),
        ("a.html", {"x": "time"}, "no 'elapsed'"),
        ("run/run.json/a.html", {}, "Could not write"),
    ],
)
def test_a_wrong_argument_is_explained(tmp_path, output, options, message):
    with pytest.raises(UsageError, match=message):
        write_report([write_run(tmp_path / "run", [{"step": 1, "reward": 1}])], tmp_path / output, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "not a run folder"), ("{", "damaged"), (json.dumps({"format_version": 2}), "format version 2.*Upgrade")],
)
def test_a_wrong_folder_is_explained(tmp_path, content, message):
    if content:
        (tmp_path / "run.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        write_report([tmp_path], tmp_path / "a.html")
