"""`sample`, `score` and `update` run the loop that `train` runs."""

import copy
import signal

import pytest
import torch
from transformers import TrainerCallback

from covey import RewardError, UsageError
from tests import plain, tiny
from tests.run.test_resume import StopAt, assert_identical, noisy

OPTIONS = {
    **{"max_steps": 6, "logging_steps": 2, "save_strategy": "steps", "save_steps": 3, "reward_funcs": noisy},
    **{"eval_strategy": "steps", "eval_steps": 4, "eval_dataset": tiny.rows(), "num_iterations": 2},
}


def by_hand(trainer, resume=None):
    with trainer.open_run(resume) as run:
        while not run.should_stop:
            trainer.update(trainer.sample())
    return trainer


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("kind", ["grpo", "rloo", "ppo"])
def test_an_open_run_logs_evaluates_and_saves_as_train_does(kind, tmp_path):
    trained = tiny.trainer(kind, tmp_path / "trained", **OPTIONS)
    trained.train()
    assert_identical(trained, by_hand(tiny.trainer(kind, tmp_path / "by-hand", **OPTIONS)))
    assert files_in(tmp_path / "by-hand") == files_in(tmp_path / "trained")
    assert {"checkpoint-3", "checkpoint-6", "model.safetensors", "report.html"} < set(files_in(tmp_path / "by-hand"))


def test_it_resumes_from_inside_a_rollout(tmp_path):
    whole = by_hand(tiny.trainer("grpo", tmp_path / "whole", **OPTIONS))
    assert by_hand(tiny.trainer("grpo", tmp_path / "parts", callbacks=[StopAt(3)], **OPTIONS)).state.global_step == 3
    assert_identical(whole, by_hand(tiny.trainer("grpo", tmp_path / "parts", **OPTIONS), resume=True))


@pytest.mark.parametrize("cause", [RewardError, KeyboardInterrupt])
def test_a_failure_after_sampling_is_saved_as_if_that_rollout_had_not_begun(cause, tmp_path):
    whole = by_hand(tiny.trainer("grpo", tmp_path / "whole", **OPTIONS))
    trainer = tiny.trainer("grpo", tmp_path / "parts", **OPTIONS)
    with pytest.raises(cause), trainer.open_run():
        trainer.update(trainer.sample())
        rollouts = trainer.sample()
        if cause is RewardError:
            trainer.update(rollouts, ["not a number"] * 12)
        signal.raise_signal(signal.SIGINT)
    assert (tmp_path / "parts/checkpoint-2").is_dir()
    assert_identical(whole, by_hand(tiny.trainer("grpo", tmp_path / "parts", **OPTIONS), resume=True))


def test_a_checkpoint_on_request_with_no_dataset(tmp_path):
    def steps(folder, count, resume=None):
        trainer = tiny.trainer("grpo", tmp_path / folder, train_dataset=None, max_steps=4)
        with trainer.open_run(resume) as run:
            for _ in range(count):
                trainer.update(trainer.sample(["ab", "fed"]))
            assert run.save_checkpoint() == tmp_path / folder / f"checkpoint-{trainer.state.global_step}"
        return trainer

    steps("parts", 1)
    assert_identical(steps("whole", 3), steps("parts", 2, resume=True))


def test_with_no_run_open_nothing_is_written_and_misuse_is_named(tmp_path):
    trainer = tiny.trainer("grpo", tmp_path / "run", save_strategy="steps", save_steps=1, logging_steps=10)
    trainer.update(trainer.sample())
    assert not (tmp_path / "run").exists() and len(trainer.state.log_history) == 1
    with trainer.open_run() as run:
        with pytest.raises(UsageError, match="open already"):
            trainer.train()
        trainer.update(trainer.sample())
        with pytest.raises(UsageError, match="ended at step 2"):
            trainer.update(trainer.sample())
    with pytest.raises(UsageError, match="closed"):
        run.save_checkpoint()


@pytest.mark.parametrize(
    ("edit", "factor"), [(list, 1), (torch.tensor, 1), (lambda scores: [2 * score for score in scores], 2)]
)
def test_scores_bear_the_penalty_for_not_finishing_once(edit, factor):
    trainer = tiny.trainer(missing_eos_penalty=5.0, max_completion_length=4, max_steps=9)
    scores = trainer.score(rollouts := trainer.sample())
    assert min(scores) < -3
    for rewards in (edit(scores), edit(scores), None):  # and again on the same rollouts
        assert trainer.update(rollouts, rewards)["reward"] == pytest.approx(factor * sum(scores) / 12)


def test_rewards_of_ones_own_get_the_penalty():
    trainer = tiny.trainer(missing_eos_penalty=5.0, max_completion_length=4)
    rollouts = trainer.sample()
    unfinished = sum(not row.finished for row in rollouts.completions)
    assert trainer.update(rollouts, [1.0] * 12)["reward"] == pytest.approx(1 - 5 * unfinished / 12)


def test_edits_to_the_rollouts_are_what_is_trained_on():
    trainer = tiny.sgd_trainer()
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    del rollouts.groups[0]
    for row in rollouts.completions:
        row.written[0] = len(row.ids) == 1
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    trainer.update(rollouts)
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages))
    rollouts.groups[0].completions.pop()
    with pytest.raises(UsageError, match="the same number of completions"):
        trainer.update(rollouts)


def test_other_rewards_after_score_are_warned_of_once_and_still_get_a_replacing_penalty(said):
    def reward_after_scoring(trainer):
        trainer.score(rollouts := trainer.sample())
        unfinished = sum(not row.finished for row in rollouts.completions) / 12
        return trainer.update(rollouts, [1.0] * 12)["reward"], unfinished

    reward, unfinished = reward_after_scoring(tiny.trainer(non_eos_penalty=True, max_completion_length=4))
    assert reward == pytest.approx(1 - 2 * unfinished) and unfinished and "missing_eos_penalty" not in said.text
    trainer = tiny.trainer(missing_eos_penalty=5.0, max_completion_length=4)
    assert [reward_after_scoring(trainer)[0] for _ in range(2)] == [1, 1]
    assert said.text.count("missing_eos_penalty is not subtracted again") == 1


def test_what_rewards_log_stays_with_the_rollouts_that_they_scored():
    def reward(completion_ids, log_metric):
        log_metric("rows", len(completion_ids))
        return tiny.count_a(completion_ids)

    trainer = tiny.trainer(reward_funcs=reward)
    probe = trainer.sample(["a"])
    probe.completions[0].ids += [4, 4]
    assert trainer.score(probe) == tiny.count_a([row.ids for row in probe.completions])
    assert trainer.update(trainer.sample())["rows"] == 12
    with pytest.raises(UsageError, match="one entry of `written`"):
        trainer.update(probe)


def test_callbacks_may_sample_and_update(tmp_path):
    def run(name, resume=None, interrupted_at=None):
        class Curious(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                trainer.sample(["ab"])
                if state.global_step == interrupted_at:
                    signal.raise_signal(signal.SIGINT)

            def on_train_end(self, *_, **__):
                trainer.update(trainer.sample())

        trainer = tiny.trainer("grpo", tmp_path / name, max_steps=3, callbacks=[Curious()])
        trainer.train(resume)
        return trainer

    with pytest.raises(KeyboardInterrupt):
        run("parts", interrupted_at=1)
    whole, resumed = run("whole"), run("parts", resume=True)
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), atol=0, rtol=0)
    assert whole.state.global_step == 4
