import random
import subprocess
import sys

import pytest

from covey.report.findings import diagnose, essential
from tests.report.runs import healthy, with_evaluations


def changed(lines, changes):
    """The lines with some metrics replaced, by a constant or by a function of the step."""
    return [line | {k: v(line["step"]) if callable(v) else v for k, v in changes.items()} for line in lines]


def stuck(changes, steps=100):
    rng = random.Random(0)
    return changed(healthy(steps), {"reward": lambda _: rng.gauss(0.3, 0.03)} | changes)


def ever(lines, has_teacher=False, **config):
    return {finding.key for end in range(len(lines) + 1) for finding in diagnose(lines[:end], config, has_teacher)}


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
        ("reward_constant", {"rewards/a/b/mean": 0, "rewards/a/b/std": 0}, "'a/b' gave every completion 0", "funcs"),
        ("completions_cut_off", {"completions/clipped_ratio": 0.85}, "85%", "max_completion_length (now 64)"),
        ("entropy_collapsed", {"entropy": lambda s: 2 if s < 30 else 0.02}, "from 2 to 0.02", "learning_rate"),
        ("kl_runaway", {"kl": lambda s: 0.01 if s < 30 else 4}, "4 nats", "beta"),
        ("ratio_far_from_one", {"ratio/abs_log_mean": 0.9}, "0.9", "num_iterations"),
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
    assert [finding.key for finding in diagnose(lines, {})] == ["groups_tie", "entropy_collapsed"]


def test_an_exploding_kl_is_reported_even_while_reward_rises():
    assert ever(changed(healthy(), {"kl": lambda s: 0.01 * 1.1**s})) == {"kl_runaway"}


def test_a_rare_failure_is_not_a_finding():
    assert ever(changed(healthy(), {"episodes/failed": lambda s: 0.25 * (s % 7 == 0)})) == set()


def test_one_spike_is_not_a_finding():
    lines = healthy()
    lines[50] |= {"kl": 1e4, "ratio/abs_log_mean": 5, "sampling/sampling_logp_difference/mean": 2}
    assert ever(lines) == set()


def test_held_out_reward_falling_names_the_best_step():
    (finding,) = diagnose(with_evaluations(healthy(), [0.4, 0.7, 0.6, 0.5, 0.45]), {})
    assert finding.key == "held_out_falls"
    assert "from 0.7 at step 40 to 0.45" in finding.message
    assert "step 40" in finding.advice


def test_a_fall_within_the_intervals_or_shared_by_training_is_not_overfitting():
    scores = [0.4, 0.7, 0.6, 0.5, 0.45]
    assert ever(with_evaluations(healthy(), scores, half_width=0.15)) == set()
    both_fall = changed(healthy(), {"reward": lambda s: min(0.2 + 0.015 * s, 1 - 0.005 * s)})
    assert ever(with_evaluations(both_fall, scores)) == set()


@pytest.mark.parametrize("seed", range(30))
def test_noise_in_held_out_reward_is_not_a_fall(seed):
    rng = random.Random(seed)
    lines = with_evaluations(healthy(), [rng.gauss(0.6, 0.05) for _ in range(50)], half_width=1.96 * 0.05)
    assert ever(lines) == set()


def test_absent_and_null_metrics_say_nothing():
    assert ever([{"step": step} for step in range(60)]) == set()
    lines = with_evaluations(healthy(), [0.5] * 5)
    for hole in (None, float("nan")):
        assert ever([dict.fromkeys(line, hole) | {"step": line["step"]} for line in lines]) == set()


def test_the_essential_lines_give_the_same_findings():
    lines = with_evaluations(changed(healthy(2000), {"ratio/abs_log_mean": 1}), [0.4, 0.7, 0.6, 0.5, 0.45])
    assert len(essential(lines)) < 150
    assert len(diagnose(lines, {})) == 2
    assert diagnose(essential(lines), {}) == diagnose(lines, {})


def test_the_middle_of_a_long_history_is_never_read():
    lines = healthy()
    assert diagnose(lines[:50] + [None] * 100_000 + lines[50:] * 200, {}) == []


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


def test_a_users_metric_called_divergence_changes_no_finding():
    lines = stuck({"rewards/f/mean": 0.0, "rewards/f/std": 0.0})
    assert ever(changed(lines, {"divergence": lambda step: step})) == ever(lines) >= {"reward_constant"}
