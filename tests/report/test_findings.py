import random
import subprocess
import sys

import pytest

from covey.report import findings
from covey.report.findings.history import History
from covey.report.findings.trend import MOST_POINTS
from tests.report.runs import evaluation, healthy, page_data, refreshed, save_checkpoints, with_evaluations, write_run


def diagnose(lines, config, folder=None):
    return findings.diagnose(History(lines), config, folder=folder)


def changed(lines, changes):
    """The lines with some metrics replaced, by a constant or by a function of the step."""
    return [line | {k: v(line["step"]) if callable(v) else v for k, v in changes.items()} for line in lines]


def stuck(changes, steps=100):
    rng = random.Random(0)
    return changed(healthy(steps), {"reward": lambda _: rng.gauss(0.3, 0.03)} | changes)


def ever(lines, has_teacher=False, **config):
    history, keys = History(), set()
    for line in lines:
        history.add(line)
        found = findings.diagnose(history, config, has_teacher)
        keys |= {each.key for cause in found for each in (cause, *cause.consequences)}
    return keys


def every_tenth(lines):
    windows = [lines[i : i + 10] for i in range(0, len(lines), 10)]
    return [{k: sum(line[k] for line in w) / len(w) for k in w[0]} | {"step": w[-1]["step"]} for w in windows]


def solved_in_15_steps(seed, steps=150, size=8):
    rng, lines = random.Random(seed), []
    for step in range(1, steps + 1):
        p = min(1, 0.1 + 0.9 * ((step - 1) / 14) ** 2)
        groups = [[rng.random() < p for _ in range(size)] for _ in range(32 // size)]
        mean = sum(map(sum, groups)) / 32
        std = (mean * (1 - mean)) ** 0.5
        lines.append(
            {"step": step, "reward": mean, "reward_std": std, "rewards/f/mean": mean, "rewards/f/std": std}
            | {"frac_reward_zero_std": sum(len(set(g)) == 1 for g in groups) / len(groups)}
            | {"entropy": 3 * (1 - p) + 0.001, "kl": 3 * (p - 0.1)}
        )
    return lines


@pytest.mark.parametrize("logged", [list, every_tenth])
@pytest.mark.parametrize("seed", range(8))
def test_healthy_runs_have_no_findings(seed, logged):
    assert ever(logged(healthy(seed=seed))) == set()
    assert ever(logged(solved_in_15_steps(seed))) == set()
    assert ever(logged(solved_in_15_steps(seed, size=2))) == set()


def test_fixed_length_continuations_are_healthy_until_cut_off_rows_are_masked_or_penalised():
    rng = random.Random(0)
    steering = {"reward": lambda s: min(0.9, 0.5 + 0.006 * s) + rng.gauss(0, 0.07), "kl": lambda s: 0.015 * s}
    lines = changed(healthy(), steering | {"completions/clipped_ratio": 1.0})
    assert ever(lines) == set()
    assert ever(lines, mask_truncated_completions=True) == {"completions_cut_off"}
    assert ever(lines, missing_eos_penalty=1.0) == {"completions_cut_off"}


def test_learning_to_stop_under_a_penalty_is_healthy():
    lines = changed(healthy(), {"completions/clipped_ratio": lambda s: 0.97**s})
    assert ever(lines, non_eos_penalty=True) == set()


@pytest.mark.parametrize("logged", [list, every_tenth])
@pytest.mark.parametrize(
    ("key", "changes", "figure", "setting"),
    [
        ("episodes_fail", {"episodes/failed": 0.25}, "25%", "retries"),
        ("cut_off_preferred", {"episodes/cut_off_preferred": 0.01}, "cut off", "max_completion_length (now 64)"),
        ("groups_tie", {"frac_reward_zero_std": 0.93}, "93%", "dynamic_sampling"),
        (
            "one_reward_constant",
            {"rewards/a/b/mean": 0, "rewards/a/b/std": 0},
            "'a/b' gave every completion 0",
            "funcs",
        ),
        ("completions_cut_off", {"completions/clipped_ratio": 0.85}, "85%", "max_completion_length (now 64)"),
        ("entropy_collapsed", {"entropy": lambda s: 2 if s < 30 else 0.02}, "from 2 to 0.02", "learning_rate"),
        ("kl_runaway", {"kl": lambda s: 0.01 if s < 30 else 4}, "4 nats", "beta"),
        ("ratio_far_from_one", {"ratio/abs_log_mean": 0.9}, "0.9", "num_iterations"),
        ("too_stale", {"staleness/max": 2, "clip_ratio/region_mean": 0.3}, "30%", "max_staleness"),
        ("idle", {"time/idle": 1.5}, "75%", "max_staleness=1"),
        ("updates_skipped", {"skipped_steps": lambda s: s // 4}, "so far", "learning_rate"),
        ("sampler_mismatch", {"sampling/sampling_logp_difference/mean": 0.4}, "0.4", "use_vllm"),
    ],
)
def test_each_fault_gives_its_finding_alone(key, changes, figure, setting, logged):
    lines = logged(stuck(changes))
    (finding,) = diagnose(lines, {"max_completion_length": 64, "use_vllm": True})
    assert finding.key == key
    assert figure in finding.message
    assert setting in finding.advice
    assert ever(lines) == {key}


def test_stalling_part_way_does_not_pass_for_solving():
    stalled = {"reward": lambda s: min(0.45, 0.1 + 0.02 * s), "reward_std": 0.5, "frac_reward_zero_std": 0.95}
    lines = changed(healthy(120), stalled | {"entropy": lambda s: 2 * 0.9**s})
    (finding,) = diagnose(lines, {})
    assert [each.key for each in (finding, *finding.consequences)] == ["entropy_collapsed", "groups_tie"]


@pytest.mark.parametrize("every", [1, 3])
def test_a_constant_reward_is_told_before_the_ties_that_it_causes(every):
    """With several steps to a rollout, only the first has a reward."""
    constant = {"reward": 1, "rewards/f/mean": 1, "rewards/f/std": 0, "frac_reward_zero_std": 1}
    lines = [{"step": step + 1} | (constant if step % every == 0 else {}) for step in range(30)]
    for end in range(10, 30):
        (finding,) = diagnose(lines[:end], {})
        assert [each.key for each in (finding, *finding.consequences)] == ["reward_constant", "groups_tie"]
        assert "num_generations" not in str(finding)


def test_one_constant_reward_of_two_does_not_explain_ties():
    lines = stuck({"rewards/f/mean": 1, "rewards/f/std": 0, "frac_reward_zero_std": 0.9})
    assert [finding.key for finding in diagnose(lines, {})] == ["one_reward_constant", "groups_tie"]


def test_staleness_is_the_cause_of_a_far_ratio_and_harmless_by_itself():
    (finding,) = diagnose(stuck({"staleness/max": 4, "ratio/abs_log_mean": 0.9}), {"max_staleness": 4})
    assert [each.key for each in (finding, *finding.consequences)] == ["too_stale", "ratio_far_from_one"]
    assert ever(changed(healthy(), {"staleness/max": 4, "time/idle": 0.2})) == set()


def course(reward, steps, noise=0.3, seed=0):
    rng = random.Random(seed)
    return [
        {"step": s, "reward": reward(s) + rng.gauss(0, noise), "reward_std": 3 * noise} for s in range(1, steps + 1)
    ]


@pytest.mark.parametrize("logged", [list, every_tenth])
@pytest.mark.parametrize(
    ("reward", "steps", "onset", "slack"),
    [
        pytest.param(lambda s: min(9, 2 + 0.2 * s) if s <= 70 else 0.5, 120, 70, 0, id="a cliff"),
        pytest.param(lambda s: max(0.5, min(9, 2 + 0.2 * s, 9 - 0.2 * (s - 70))), 150, 70, 12, id="a slide"),
        pytest.param(lambda s: 9 - 0.085 * s, 100, 1, 25, id="from the start"),
        pytest.param(lambda s: -1 if s <= 70 else -9.5, 120, 70, 0, id="below zero"),
        pytest.param(lambda s: 9 if s <= 7000 else 0.5, 9000, 7000, 70, id="long ago in a long run"),
    ],
)
def test_a_fall_in_reward_is_told_with_its_step(reward, steps, onset, slack, logged):
    lines = logged(course(reward, steps))
    (finding,) = diagnose(lines, {})
    assert finding.key == "reward_fell"
    assert abs(History(lines).trends["reward"].fall().last_good_step - onset) <= slack


def test_a_fall_names_the_last_checkpoint_whose_weights_were_seen_to_be_good(tmp_path):
    lines = course(lambda s: 9 if s <= 70 else 0.5, 100, noise=0)
    assert "no checkpoint from when it was good" in diagnose(lines, {}, save_checkpoints(tmp_path, 70, 80))[0].advice
    (finding,) = diagnose(lines, {"save_total_limit": 4}, save_checkpoints(tmp_path, 50, 60))
    assert finding.message == "Reward has fallen, from 9 to 0.5. The fall began after step 70."
    assert finding.advice.startswith("Go back to checkpoint-60, near which it was 9. Copy it")


@pytest.mark.parametrize(("onset", "checkpoint"), [(3, 2), (17, 15)])
def test_a_cliff_near_either_end_is_told_with_the_levels_on_its_two_sides(tmp_path, onset, checkpoint):
    lines = changed(
        course(lambda s: 9 if s <= onset else 0.5, 20, noise=0), {"reward_std": 0.5, "episode": lambda s: 16 * s}
    )
    (finding,) = diagnose(lines, {"num_generations": 4}, save_checkpoints(tmp_path, 2, 10, 15))
    assert finding.message == f"Reward has fallen, from 9 to 0.5. The fall began after step {onset}."
    assert finding.advice.startswith(f"Go back to checkpoint-{checkpoint}, near which it was 9.")


@pytest.mark.parametrize(
    ("rewards", "onset"),
    [([9, 9, 0.5, 0.5], 20), ([3, 7, 9, 4, 0.5], 30), ([2, 5, 8, 9, 8.5, 5, 2, 0.5], 50), ([9] * 9 + [0.5], 90)],
)
@pytest.mark.parametrize(("prompts", "spread"), [(4, 3), (1, 1.5)])
def test_a_few_lines_of_ten_steps_each_show_a_fall(rewards, onset, prompts, spread):
    lines = [
        {"step": 10 * n, "reward": r, "reward_std": spread, "episode": 80 * prompts * n}
        for n, r in enumerate(rewards, 1)
    ]
    (finding,) = diagnose(lines, {"num_generations": 8})
    assert finding.message.endswith(f"to 0.5. The fall began after step {onset}.")


def test_no_checkpoint_is_named_that_is_worse_than_the_model_or_than_another_on_held_out_prompts(tmp_path):
    lines = course(lambda s: 1 if s <= 60 else 9 if s <= 95 else 5, 120)
    assert "no checkpoint" in diagnose(lines, {}, save_checkpoints(tmp_path, 50, 100))[0].advice
    assert "checkpoint-80," in diagnose(lines, {}, save_checkpoints(tmp_path, 65, 80))[0].advice
    assert "checkpoint-50." in diagnose(with_evaluations(lines, [1, 5, 3, 2, 1]), {}, tmp_path)[0].advice


@pytest.mark.parametrize(("name", "is_a_fall"), [("reward f", False), ("train_dataset, rows", False), ("beta", True)])
def test_scores_are_not_compared_across_a_change_of_reward_or_data(tmp_path, name, is_a_fall):
    lines = with_evaluations(course(lambda s: 60 if s <= 40 else 8, 80), [60, 60, 8, 8])
    folder = write_run(tmp_path / "run", lines, described={"changes": [{"step": 40, "name": name}]})
    assert bool(page_data(refreshed(folder))["findings"]) == is_a_fall


def test_failed_held_out_episodes_do_not_pass_for_learning():
    lines = [evaluation(0, 0.2), *healthy(), evaluation(100, 1) | {"eval_episodes/failed": 0.75}]
    assert diagnose(lines, {})[0].message.startswith("75% of the held-out episodes failed at step 100.")


def test_episodes_that_never_end_are_told_even_while_reward_rises():
    (finding,) = diagnose(changed(healthy(12), {"completions/clipped_ratio": 1, "turns/mean": 3}), {})
    assert "100% meet a limit" in finding.message and "max_tool_calling_iterations" in finding.advice


def test_idleness_counts_where_a_rollout_feeds_several_steps():
    waits = {"time/idle": lambda s: 9 * (s % 4 == 1), "step_time": lambda s: 1 + 9 * (s % 4 == 1)}
    assert [finding.key for finding in diagnose(changed(healthy(12), waits), {})] == ["idle"]


def test_a_fall_that_has_been_made_good_no_longer_holds():
    lines = course(lambda s: 0.5 if 40 < s <= 60 else 9, 100)
    assert ever(lines) == {"reward_fell"} and diagnose(lines, {}) == []


@pytest.mark.parametrize("prompts", [1, 2, 8])
@pytest.mark.parametrize("solved", [0.03, 0.5, 0.97])
def test_the_luck_of_the_prompts_is_no_fall(prompts, solved):
    """A prompt is either solved or not, so with few in a step the reward leaps about."""
    for seed in range(3):
        rng = random.Random(seed)
        rewards = [sum(rng.random() < solved for _ in range(prompts)) / prompts for _ in range(300)]
        lines = [
            {"step": s, "reward": r, "reward_std": (r - r * r) ** 0.5, "episode": 4 * prompts * s}
            for s, r in enumerate(rewards, 1)
        ]
        assert ever(lines, num_generations=4) == set()


def test_an_exploding_kl_is_reported_even_while_reward_rises():
    assert ever(changed(healthy(), {"kl": lambda s: 0.01 * 1.1**s})) == {"kl_runaway"}


def test_a_rare_failure_is_not_a_finding():
    assert ever(changed(healthy(), {"episodes/failed": lambda s: 0.25 * (s % 7 == 0)})) == set()


def test_one_spike_is_not_a_finding():
    lines = healthy()
    lines[50] |= {"kl": 1e4, "ratio/abs_log_mean": 5, "sampling/sampling_logp_difference/mean": 2}
    assert ever(lines) == set()


def test_held_out_reward_falling_names_the_best_step(tmp_path):
    lines = with_evaluations(healthy(), [0.4, 0.7, 0.6, 0.5, 0.45])
    assert "checkpoint-50." in diagnose(lines, {}, save_checkpoints(tmp_path, 20, 50, 100))[0].advice
    (finding,) = diagnose(lines, {})
    assert finding.key == "held_out_falls"
    assert "from 0.7 at step 40 to 0.45" in finding.message
    assert "no checkpoint" in finding.advice


def test_a_fall_within_the_intervals_or_shared_by_training_is_not_overfitting():
    scores = [0.4, 0.7, 0.6, 0.5, 0.45]
    assert ever(with_evaluations(healthy(), scores, half_width=0.15)) == set()
    both_fall = changed(healthy(), {"reward": lambda s: min(0.2 + 0.015 * s, 1 - 0.005 * s)})
    (finding,) = diagnose(with_evaluations(both_fall, scores), {})
    assert [each.key for each in (finding, *finding.consequences)] == ["reward_fell", "held_out_fell"]


@pytest.mark.parametrize(("half_width", "found"), [(0.2, ["held_out_falls"]), (0.3, [])])
def test_two_evaluations_show_a_fall_once_their_intervals_part(half_width, found):
    lines = [evaluation(0, 0.8, half_width), *healthy(), evaluation(100, 0.3, half_width)]
    assert [finding.key for finding in diagnose(lines, {})] == found


def test_any_held_out_set_may_fall_even_between_two_evaluations_and_while_training_is_flat():
    def named(line):
        return {name.replace("eval_", "eval_hard_"): value for name, value in line.items()}

    (finding,) = diagnose([named(evaluation(0, 0.8)), *stuck({}), named(evaluation(100, 0.4))], {})
    assert finding.message == "The held-out hard reward fell from 0.8 at step 0 to 0.4."
    other_rows = [evaluation(0, 0.8) | {"eval_prompts": 9}, *stuck({}), evaluation(100, 0.4) | {"eval_prompts": 7}]
    assert diagnose(other_rows, {}) == []


@pytest.mark.parametrize("seed", range(30))
def test_noise_in_held_out_reward_is_not_a_fall(seed):
    rng = random.Random(seed)
    lines = with_evaluations(healthy(), [rng.gauss(0.6, 0.05) for _ in range(50)], half_width=1.96 * 0.05)
    assert ever(lines) == set()


def test_absent_and_null_metrics_say_only_that_there_is_no_reward():
    assert ever([{"step": step} for step in range(60)]) == set()
    lines = with_evaluations(healthy(), [0.5] * 5)
    for hole in (None, float("nan")):
        assert ever([dict.fromkeys(line, hole) | {"step": line["step"]} for line in lines]) == {"no_reward"}


def test_a_history_is_bounded_reads_each_line_once_and_starts_again_after_a_resume():
    lines = healthy(2000)
    history = History().following(lines[:1000])
    assert history.following([None] * 999 + lines[999:]) is history
    assert history.count == 2000 and len(history.trends["reward"].points) < MOST_POINTS and len(history.last) == 10
    assert history.following(lines[:5]).count == 5
    assert history.following(healthy(2000, seed=1)).first == healthy(2000, seed=1)[:10]


def test_what_training_imports_is_light():
    code = (
        "import sys, covey.report.findings; assert 'numpy' not in sys.modules; import covey.report.page;"
        "assert not {'torch', 'matplotlib', 'plotly'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def distilled(divergence, **others):
    """A student whose completions are all cut off, and whose entropy falls to its teacher's."""
    shared = {"completions/clipped_ratio": 1.0} | others
    return [{"step": step, "divergence": divergence(step), "entropy": 2 / step} | shared for step in range(1, 100)]


def test_distillation_is_judged_by_its_divergence_and_not_by_a_reward_that_is_only_logged():
    constant = {"reward": 0.0, "rewards/f/mean": 0.0, "rewards/f/std": 0.0}
    assert ever(distilled(lambda step: 1 / step), True) == set()
    assert ever(distilled(lambda step: 1 / step, **constant), True) == set()
    assert ever(distilled(lambda step: 1 / step, **constant), True, reward_coef=0.5) == {"reward_constant"}
    assert ever(distilled(lambda step: 0.3 + step / 100), True) == {"divergence_rises"}
    assert ever(distilled(lambda step: 2 / step if step < 70 else 2), True) == {"divergence_rises"}
    held_out = [{"step": 33 * n, "eval_divergence": value} for n, value in enumerate([2, 0.5, 2, 4])]
    lines = sorted(distilled(lambda step: 1 / step) + held_out, key=lambda line: line["step"])
    assert ever(lines, True) == {"divergence_rises"}


def test_a_users_metric_called_divergence_changes_no_finding():
    lines = stuck({"rewards/f/mean": 0.0, "rewards/f/std": 0.0})
    assert ever(changed(lines, {"divergence": lambda step: step})) == ever(lines) >= {"one_reward_constant"}
