import json

import pytest

from covey.report import folder as reading
from covey.report import page
from covey.report.curves import MAX_POINTS
from covey.report.groups import sample_groups
from covey.report.page import LiveReport
from tests.report.runs import append, drawn, evaluation, group, healthy, page_data, refreshed, write_run


def rewards(*values, start=1):
    return [{"step": step, "reward": value} for step, value in enumerate(values, start)]


def test_the_page_draws_the_logged_values(tmp_path):
    lines = [*rewards(0.1, None, 0.5), evaluation(3, 0.4), {"step": 4, "rewards/a/[b]*/mean": 2, "note": "text"}]
    path = refreshed(write_run(tmp_path / "run", lines))
    assert drawn(path) == {
        "Reward": {
            "training": {"label": "training", "color": 0, "x": [1, 3], "mean": [0.1, 0.5]},
            "held-out": {"label": "held-out", "color": 1, "x": [3], "mean": [0.4], "low": [0.35], "high": [0.45]},
        },
        "Reward per function": {"a/[b]*": {"label": "a/[b]*", "color": 0, "x": [4], "mean": [2]}},
    }
    assert ["Reward", "0.1 → 0.5", "step 1 → steps 2 to 3"] in page_data(path)["figures"]


def test_each_headline_figure_says_which_steps_it_is_from(tmp_path):
    lines = [*rewards(*range(1, 101)), evaluation(10, 6.89), evaluation(100, 8.9)]
    late = page_data(refreshed(write_run(tmp_path / "late", sorted(lines, key=lambda line: line["step"]))))["figures"]
    assert late[1:3] == [
        ["Reward", "1 → 98", "step 1 → steps 96 to 100"],
        ["Held-out reward", "6.89 → 8.9", "step 10 → step 100; not measured before training"],
    ]
    named = [{"step": step, "eval_hard_reward": step / 10, "eval_hard_baseline_reward": 0} for step in (0, 5)]
    figures = page_data(refreshed(write_run(tmp_path / "named", named)))["figures"]
    assert figures[1:] == [["Held-out hard reward", "0 → 0.5", "step 0 → step 5"]]


def test_a_line_stands_for_all_the_steps_since_the_last(tmp_path):
    lines = [{"step": 10 * n, "reward": 1234.4 if n < 10 else 0.5} for n in range(1, 11)]
    figures = page_data(refreshed(write_run(tmp_path / "run", lines)))["figures"]
    assert figures[1] == ["Reward", "1,234 → 0.5", "steps 1 to 10 → steps 91 to 100"]
    assert "lower than at the start" in page_data(refreshed(write_run(tmp_path / "few", lines[-2:])))["allClear"]


def test_a_lower_reward_is_named_even_where_it_is_no_finding(tmp_path):
    short = page_data(refreshed(write_run(tmp_path / "short", rewards(9, 9, 1, 1))))
    assert short["allClear"].startswith("No findings yet, though reward went lower than at the start.")
    lines = [evaluation(0, 0.5, half_width=0.2), *healthy(), evaluation(100, 0.4, half_width=0.2)]
    held_out = page_data(refreshed(write_run(tmp_path / "held-out", lines)))
    assert held_out["allClear"].startswith("No findings, though held-out reward went lower than at the start.")


def test_other_held_out_rows_and_a_new_reward_are_pointed_out(tmp_path):
    lines = [evaluation(s, r) | {"eval_prompts": n} for s, r, n in ((0, 1, 7), (10, 2, 7), (10, 50, 3))]
    changes = {"changes": [{"step": 5, "name": "reward_weights"}, {"step": 6, "name": "learning_rate"}]}
    shown = page_data(refreshed(write_run(tmp_path / "run", lines, described=changes)))
    assert shown["figures"][1][:2] == ["Held-out reward", "1 → 2"]
    rows, reward = shown["cautions"]
    assert "more than one set of prompts" in rows and "changed at step 5." in reward


def test_shading_is_explained(tmp_path):
    lines = [*rewards(*range(1000)), evaluation(1000, 1) | {"eval_prompts": 1280}]
    (chart,) = page_data(refreshed(write_run(tmp_path / "run", lines)))["charts"]
    assert (
        "mean of up to 2 logs" in chart["shading"]
        and "95% interval of its mean, over 1,280 prompts" in chart["shading"]
    )


def test_failures_staleness_and_idleness_have_charts_where_there_are_any(tmp_path):
    waiting = {"episodes/failed": 0.1, "staleness/max": 2, "time/idle": 1.5}
    charts = drawn(refreshed(write_run(tmp_path / "a", [line | waiting for line in healthy(3)])))
    assert charts["Episodes"]["failed"]["mean"] == [0.1] * 3 and charts["Staleness"]["staleness"]["mean"] == [2] * 3
    assert charts["Idle time"]["idle"]["mean"] == [1.5] * 3 and "idle" not in charts["Time by stage"]
    smooth = [line | {"time/idle": 0.001, "episodes/failed": 0} for line in healthy(3)]
    assert not {"Episodes", "Idle time", "Staleness"} & drawn(refreshed(write_run(tmp_path / "b", smooth))).keys()
    held_out = evaluation(3, 1) | {"eval_episodes/failed": 0.5}
    charts = drawn(refreshed(write_run(tmp_path / "c", [*smooth, held_out])))
    assert charts["Episodes"]["failed (held-out)"]["mean"] == [0.5]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ({"scale_rewards": True}, "mean of its group, divided by the group's standard deviation."),
        ({"scale_rewards": "none"}, "less the mean of its group."),
        ({"algorithm": "rloo"}, "the mean of the others"),
        ({"algorithm": "rloo", "reward_clip_range": [0, 1]}, "clipped to reward_clip_range"),
        ({"mask_truncated_completions": True}, "and cut-off completions are not trained on"),
        ({"algorithm": "ppo"}, "than the critic expected"),
        ({"algorithm": "distillation"}, "have no advantage"),
        ({"algorithm": "ppo", "described": {"given": {"advantage_estimator": "f"}}}, "advantage_estimator gave it"),
    ],
)
def test_the_advantage_is_explained_as_this_run_computes_it(tmp_path, run, words):
    assert words in page_data(refreshed(write_run(tmp_path / "run", **run)))["advantages"]


def test_a_run_with_nothing_logged_has_a_page(tmp_path):
    run = write_run(tmp_path / "run")
    assert drawn(refreshed(run)) == {}
    for name in ("metrics.jsonl", "completions.jsonl"):
        (run / name).unlink()
    assert page_data(refreshed(run))["groups"] == []
    assert {path.name for path in run.iterdir()} == {"run.json", "report.html"}


def test_a_torn_line_is_read_once_whole_and_old_lines_never_again(tmp_path, monkeypatch):
    run = write_run(tmp_path / "run", rewards(1, 2))
    report = LiveReport(run)
    with (run / "metrics.jsonl").open("a", buffering=1) as file:
        print('{"step": 3, "rew', end="", file=file, flush=True)
        assert drawn(refreshed(run, report))["Reward"]["training"]["mean"] == [1, 2]
        print('ard": 3}', file=file)
    parsed = []
    monkeypatch.setattr(reading, "parse", lambda text: parsed.append(text) or json.loads(text or "{}"))
    assert drawn(refreshed(run, report))["Reward"]["training"]["mean"] == [1, 2, 3]
    assert [text for text in parsed if b'"step"' in text] == [b'{"step": 3, "reward": 3}\n']


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path, rewritten):
    run = write_run(tmp_path / "run", rewards(1, 2, 3, 4))
    report = LiveReport(run)
    report.refresh()
    if rewritten:
        (run / "metrics.jsonl").write_text('{"step": 1, "reward": 1}\n')
    append(run / "metrics.jsonl", rewards(7, 8, 9, 10, start=2))
    assert drawn(refreshed(run, report))["Reward"]["training"]["mean"] == [1, 7, 8, 9, 10]


def test_a_long_run_is_thinned_and_keeps_its_spikes(tmp_path):
    values = [1.0] * 100_000
    values[31_415], values[77_777] = 50.0, -9.0
    series = drawn(refreshed(write_run(tmp_path / "run", rewards(*values))))["Reward"]["training"]
    assert MAX_POINTS / 2 <= len(series["x"]) <= MAX_POINTS
    assert (max(series["high"]), min(series["low"])) == (50, -9)
    assert series["x"][series["high"].index(50)] == pytest.approx(31_416, abs=128)
    assert max(series["mean"]) == pytest.approx(1 + 49 / 256)


def test_refreshing_waits_in_proportion_to_its_own_cost(tmp_path, monkeypatch):
    clock = [0.0]
    writes = []

    def write(*_, is_live):
        writes.append(clock[0])
        clock[0] += 0.5

    monkeypatch.setattr(page, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(page.RunPage, "write", write)
    report = LiveReport(write_run(tmp_path / "run", rewards(1)))
    while clock[0] < 450:
        report.refresh()
        clock[0] += 0.5
    report.finish()
    assert writes == [0, 200, 400, 450]


def test_a_page_that_cannot_be_written_warns_once_and_leaves_nothing_behind(tmp_path, said):
    run = write_run(tmp_path / "run", rewards(1))
    (run / "report.html").mkdir()
    report = LiveReport(run)
    report.finish()
    report.finish()
    assert len(said.messages) == 1
    assert "Could not write" in said.text
    assert not list(run.glob(".*"))


def test_a_finding_that_has_passed_stays_on_the_page_after_the_current_ones(tmp_path):
    lines = healthy()
    for line in lines[20:30]:
        line["ratio/abs_log_mean"] = 2
    for line in lines[90:]:
        line["kl"] = 20
    findings = page_data(refreshed(write_run(tmp_path / "run", lines)))["findings"]
    assert [(f["key"], f["first"], f["last"], f["current"]) for f in findings] == [
        ("kl_runaway", 92, 100, True),
        ("ratio_far_from_one", 22, 31, False),
    ]


def test_groups_come_from_both_ends_and_evenly_between(tmp_path):
    run = write_run(tmp_path / "run", groups=[group(step) for step in range(1000, 1900)])
    with (run / "completions.jsonl").open("a") as file:
        file.write('{"step": 1900, "spl')
    steps = [sampled["step"] for sampled in sample_groups(run)]
    assert steps == [1000, 1001, 1002, 1003, *range(1100, 1900, 100), 1897, 1898, 1899]


def test_a_long_episode_keeps_its_first_and_last_turns_and_a_failed_one_comes_last(tmp_path):
    logged = group(1, texts=["", "whole", "whole"])
    failed, long, short = logged["completions"]
    failed |= {"reward": None, "failure": "down " * 9000, "prompt": [{"role": "user", "content": "own"}]}
    long["turns"] = [{"role": "assistant", "text": f"{n} " + "x" * 9000, "reward": n} for n in range(50)]
    short["turns"] = [{"role": "assistant", "text": "c", "reward": 2}, {"role": "user", "text": "on", "reward": None}]
    (sampled,) = sample_groups(write_run(tmp_path / "run", groups=[logged]))
    best, second, last = sampled["completions"]
    assert best["turns"] == [turn | {"number": n, "branch": 1} for n, turn in enumerate(short["turns"], 1)]
    assert [turn.get("number") for turn in second["turns"]] == [*range(1, 11), None, *range(41, 51)]
    assert last["prompt"] == "user: own" and last["failure"].startswith("down")
    assert [turn.get("reward") for turn in second["turns"]] == [*range(10), None, *range(40, 50)]
    assert "30 of 50 turns left out" in second["turns"][10]["text"] and len(json.dumps(sampled)) < 15_000


def test_a_large_group_keeps_its_best_and_worst_and_a_long_text_its_ends(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    run = write_run(tmp_path / "run", groups=[group(1, chat, ["start" + "x" * 40_000 + "end"] * 20)])
    (sampled,) = sample_groups(run)
    assert sampled["prompt"] == "system: Be brief.\nuser: Hi"
    assert [c["reward"] for c in sampled["completions"]] == [*range(19, 11, -1), *range(7, -1, -1)]
    text = sampled["completions"][0]["text"]
    assert text.startswith("start") and text.endswith("end") and "37,008 characters left out" in text
