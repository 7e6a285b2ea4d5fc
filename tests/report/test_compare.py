import json

import pytest
from matplotlib.image import imread

from covey.errors import UsageError
from covey.report.compare import write_report
from tests.report.runs import drawn, evaluation, group, page_data, write_run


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
    assert "Another goes on to 8." in page_data(tmp_path / "out" / "page.html")["charts"][0]["shading"]


def test_failures_are_drawn_if_any_run_has_one_or_they_are_asked_for(tmp_path):
    title = "Share of episodes that failed"
    sound, also_sound, failing = (
        write_run(tmp_path / str(beta), [{"step": 1, "episodes/failed": share}], beta=beta)
        for beta, share in enumerate((0, 0, 0.5))
    )
    assert title not in compared(tmp_path, [sound, also_sound])
    assert title in compared(tmp_path, [sound, also_sound], metrics=["episodes/failed"])
    assert [series["mean"] for series in compared(tmp_path, [sound, failing])[title].values()] == [[0], [0.5]]


def page_of(tmp_path, runs):
    compared(tmp_path, runs)
    return page_data(tmp_path / "out" / "page.html")


def made_from(**rewards):
    return {"given": {"tokenizer": "t"} | {f"reward {name}": code for name, code in rewards.items()}}


def test_a_short_seed_is_drawn_apart_and_the_page_says_so(tmp_path, said):
    each = {"a": lines(1, 1, 1, 1), "b": lines(3, 3, 3, 3), "short": lines(9, 9)}
    runs = [write_run(tmp_path / name, each[name], seed=s, described=made_from(f="1")) for s, name in enumerate(each)]
    means = {label: series["mean"] for label, series in compared(tmp_path, runs)["Reward"].items()}
    assert means == {"GRPO (2 runs)": [2, 2, 2, 2], "GRPO (short, to step 2)": [9, 9]}
    (caution,) = page_of(tmp_path, runs)["cautions"]
    assert "short ends at step 2" in caution and caution in said.text


@pytest.mark.parametrize(
    ("rewards", "labels"),
    [
        ([{"f": "1"}, {"g": "1"}], ["reward f", "reward g"]),
        ([{"f": "1"}, {"f": "2"}], ["reward f, version 1", "reward f, version 2"]),
        ([{"f": "1"}, {"f": "1", "g": "1"}], ["run0", "reward g"]),
    ],
)
def test_runs_with_other_rewards_are_no_seeds_of_one_experiment(tmp_path, rewards, labels):
    runs = [write_run(tmp_path / f"run{s}", lines(s), seed=s, described=made_from(**r)) for s, r in enumerate(rewards)]
    assert list(compared(tmp_path, runs)["Reward"]) == labels
    assert ["not all have the same reward" in each for each in page_of(tmp_path, runs)["cautions"]] == [True]


def test_nor_are_those_of_the_first_release_which_recorded_only_the_names(tmp_path):
    logs = [[{"step": 1, "reward": 1, f"rewards/{name}/mean": 1}] for name in "ffg"]
    runs = [write_run(tmp_path / str(seed), each, seed=seed) for seed, each in enumerate(logs)]
    assert list(compared(tmp_path, runs)["Reward"]) == ["reward f (2 runs)", "reward g"]
    unrecorded, unlike = page_of(tmp_path, runs)["cautions"]
    assert "record neither" in unrecorded and "the same reward" in unlike


def test_one_seed_twice_and_other_held_out_prompts_are_pointed_out(tmp_path):
    given = [{"given": {"math_eval_dataset, rows": rows}} for rows in "889"]
    runs = [write_run(tmp_path / str(i), [evaluation(1, 1)], described=each) for i, each in enumerate(given)]
    seeds, prompts = page_of(tmp_path, runs)["cautions"]
    assert "the same seed" in seeds and "the same held-out prompts" in prompts


def test_divergences_from_other_teachers_are_pointed_out(tmp_path):
    logged = [{"step": 1, "divergence": 1}]
    runs = [
        write_run(tmp_path / t, logged, algorithm="distillation", described={"given": {"teacher": t}}) for t in "ab"
    ]
    assert ["the same teacher" in each for each in page_of(tmp_path, runs)["cautions"]] == [True]


def test_the_table_of_results_has_seeds_means_and_ranges(tmp_path):
    def run(seed, beta):
        logged = [evaluation(0, 0.1), *lines(seed, 2 * seed, pace=30), evaluation(2, seed / 10) | {"elapsed": 60}]
        return write_run(tmp_path / f"{seed}-{beta}", logged, seed=seed, beta=beta, described=made_from(f="1"))

    page = page_of(tmp_path, [run(1, 0), run(2, 0), run(6, 0), run(1, 1)])
    assert page["cautions"] == []
    assert dict(zip(page["results"]["head"], page["results"]["rows"][0], strict=True)) == {
        "": "beta=0",
        "Seeds": "1, 2, 6",
        "Reward, first": "3 (1 to 6)\nstep 1",
        "Reward, last": "6 (2 to 12)\nstep 2",
        "Held-out reward, first": "0.1 (0.1)\nstep 0",
        "Held-out reward, last": "0.3 (0.1 to 0.6)\nstep 2",
        "Training time": "0:01:00",
    }
    assert page["results"]["rows"][1][:4] == ["beta=1", "1", "2\nstep 2", "0.1\nstep 2"]


def test_a_comparison_tells_of_a_late_first_evaluation_and_a_figure_of_its_shading(tmp_path):
    runs = [write_run(tmp_path / str(seed), [evaluation(10, 1), evaluation(20, 2)], seed=seed) for seed in (1, 2)]
    assert "1 (1)\nstep 10; not measured before training" in page_of(tmp_path, runs)["results"]["rows"][0]
    write_report(runs, tmp_path / "figure.svg", metrics=["eval_reward"])
    assert "Shading runs from the lowest run to the highest." in (tmp_path / "figure.svg").read_text()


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
