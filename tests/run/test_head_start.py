"""While a rollout's last episodes wait, the groups that have ended are learnt from. The step is the same."""

import contextlib
import copy
import threading

import pytest
import torch

from covey.learn.learner import Learner
from covey.learn.measurer import Measurer
from covey.parallel.ddp import DDP
from covey.rollout.desk import Desk
from covey.rollout.sampler import Sampler
from covey.run import head_start, supply
from tests import plain, tiny

PROMPTS = ["ab", "cabbage", "d"]


def step(monkeypatch, staggered, kind="grpo", fails=(), family="llama", **options):
    """If staggered, each group's environments answer only once the one before it has had its head start."""
    gates = {prompt: threading.Event() for prompt in PROMPTS}
    seen = {"begun": [], "measured": []}

    def open_next():
        next((gate for gate in gates.values() if not gate.is_set()), gates["d"]).set()

    class Game:
        def reset(self, prompt):
            self.prompt, self.turns = prompt, 0

        def step(self, text):
            assert not staggered or gates[self.prompt].wait(timeout=staggered)
            if self.prompt in fails and len(text) % 2:
                raise ConnectionError
            self.turns += 1
            return "g", float(len(text)), self.turns == 2

    def watched(owner, name, note):
        method = getattr(owner, name)
        patch.setattr(owner, name, lambda self, *args: (method(self, *args), note(*args))[0])

    start = tiny.model(family)
    options = {"reward_funcs": None, "beta": 0.1, "ref_model": tiny.nudged(start)} | options
    options |= {"generation_kwargs": {"eos_token_id": [0, 4, 5]}, "max_completion_length": 60, "max_steps": 1}
    rows = {"train_dataset": tiny.rows(PROMPTS), "shuffle_dataset": False}
    trainer = tiny.sgd_trainer(kind, model=copy.deepcopy(start), environment=Game, **rows | options)
    with monkeypatch.context() as patch:
        patch.setattr(supply, "_PATIENCE", 0.02 if staggered else 1000)
        watched(head_start.HeadStart, "work", open_next)
        watched(Learner, "begin", lambda experience, places, begun: seen["begun"].append(places))
        watched(Measurer, "measure", lambda groups, *_: seen["measured"].append(len(groups)))
        open_next()
        trainer.train()
    return start, trainer, seen


def assert_same_step(monkeypatch, staggered=30, **options):
    start, early, seen = step(monkeypatch, staggered, **options)
    _, usual, unseen = step(monkeypatch, 0, **options)
    assert unseen == {"begun": [], "measured": [3]}
    plain.assert_same_update(start, early.model, usual.model)
    ours, theirs = (tiny.timeless(each.state.log_history)[0] for each in (early, usual))
    for counted in ("tokens/computed", "tokens/padded"):
        del ours[counted], theirs[counted]
    assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "dapo"},
        {"loss_type": "grpo", "fails": ["ab", "d"]},
        {"loss_type": "dr_grpo", "beta": 0.0, "ref_model": None, "scale_rewards": "none"},
        {"num_iterations": 2, "reward_funcs": tiny.count_a, "score_by_group": True},
        {"kind": "rloo", "reward_model": tiny.classifier()},
        {"kind": "distillation", "teacher_model": tiny.teacher(), "ref_model": None, "reward_coef": 0.5},
    ],
)
def test_the_gradient_of_each_group_is_taken_as_it_ends(monkeypatch, options):
    assert assert_same_step(monkeypatch, **options) == {"begun": [[0], [1]], "measured": [1, 1, 1]}


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "ppo"},
        {"scale_rewards": "batch"},
        {"entropy_coef": 0.1},
        {"top_entropy_quantile": 0.5},
        {"reward_funcs": tiny.count_a},
        {"kind": "rloo", "normalize_advantages": True},
    ],
)
def test_where_the_whole_rollout_counts_only_the_other_models_run_early(monkeypatch, options):
    assert assert_same_step(monkeypatch, **options) == {"begun": [], "measured": [1, 1, 1]}


@pytest.mark.parametrize("at", [2, 3])
def test_running_out_of_memory_on_top_of_an_early_gradient_starts_afresh(monkeypatch, at):
    backward, calls = DDP.backward, []

    def short_of_memory(self, loss, is_last):
        backward(self, loss, is_last)
        calls.append(loss)
        if len(calls) == at:
            raise torch.OutOfMemoryError

    start, usual, _ = step(monkeypatch, 0)
    monkeypatch.setattr(DDP, "backward", short_of_memory)
    _, early, _ = step(monkeypatch, 30)
    assert len(calls) > 3
    plain.assert_same_update(start, early.model, usual.model)


@pytest.mark.parametrize("family", ["llama", "mistral", "mamba"])
def test_the_cache_outlasts_a_head_start_and_not_an_update(monkeypatch, family):
    caches, serve = [], Desk.serve
    monkeypatch.setattr(Desk, "serve", lambda *args: (serve(*args), caches.append(args[1].scheduler.cache)))
    start, early, _ = step(monkeypatch, 30, family=family)
    early.sample(["ab"])
    *with_same_weights, after_the_update = caches
    assert len(with_same_weights) == 3 and len(set(with_same_weights)) == 1
    assert after_the_update is not with_same_weights[0]
    monkeypatch.setattr(Sampler, "with_same_weights", lambda self: contextlib.nullcontext())
    _, afresh, _ = step(monkeypatch, 30, family=family)
    plain.assert_same_update(start, early.model, afresh.model)
