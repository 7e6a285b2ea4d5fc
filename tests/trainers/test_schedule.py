"""The learning rate of each step, against worked numbers: as it is logged, and as it is applied."""

import pytest
import torch
from transformers import TrainerCallback

from tests import tiny
from tests.run.released import StopAt

SGD = {"optim": "sgd", "learning_rate": 0.04, "max_grad_norm": 0}
SCHEDULES = {
    "linear by default": ({"max_steps": 4}, [0.04, 0.03, 0.02, 0.01]),
    # 0.02 (1 + cos(k pi / 4))
    "cosine": ({"max_steps": 4, "lr_scheduler_type": "cosine"}, [0.04, 0.03414214, 0.02, 0.00585786]),
    "warm-up in steps": ({"max_steps": 6, "warmup_steps": 2}, [0, 0.02, 0.04, 0.03, 0.02, 0.01]),
    # 0.25 of 5 steps is rounded up to 2. Then 0.02 (1 + cos(k pi / 3)).
    "warm-up as a share": (
        {"max_steps": 5, "warmup_steps": 0.25, "lr_scheduler_type": "cosine"},
        [0, 0.02, 0.04, 0.03, 0.01],
    ),
    # 0.008 + 0.032 (1 - k / 4)^2
    "with arguments": (
        {"max_steps": 4, "lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2, "lr_end": 0.008}},
        [0.04, 0.026, 0.016, 0.01],
    ),
}


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


class Watch(TrainerCallback):
    """Under SGD a step's length is the rate times the gradient's norm, which gives the rate that was applied."""

    def __init__(self):
        self.policy_rates = []
        self.value_head_rates = []

    def on_pre_optimizer_step(self, args, state, control, model, optimizer, **_):
        policy = list(model.parameters())
        optimized = [p for group in optimizer.param_groups for p in group["params"]]
        value_head = [p for p in optimized if p not in set(policy)]
        parts = [(policy, self.policy_rates), (value_head, self.value_head_rates)]
        self.before = [(part, flat(part), flat(p.grad for p in part), rates) for part, rates in parts if part]

    def on_optimizer_step(self, *_, **__):
        for part, weights, gradient, rates in self.before:
            rates.append(((flat(part) - weights).norm() / gradient.norm()).item())


def assert_logged(trainer, rates):
    assert [line["learning_rate"] for line in trainer.state.log_history] == pytest.approx(rates, rel=1e-6)


def applied(rates):
    return pytest.approx(rates, rel=1e-3)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_run_follows_its_schedule(name, tmp_path):
    options, rates = SCHEDULES[name]
    watch = Watch()
    trainer = tiny.trainer("grpo", tmp_path, callbacks=[watch], **SGD, **options)
    trainer.train()
    assert_logged(trainer, rates)
    assert watch.policy_rates == applied(rates)


@pytest.mark.parametrize(("name", "stop"), [("cosine", 2), ("warm-up in steps", 1), ("warm-up as a share", 3)])
def test_a_resumed_run_goes_on_with_its_schedule(name, stop, tmp_path):
    options, rates = SCHEDULES[name]
    tiny.trainer("grpo", tmp_path, callbacks=[StopAt(stop)], **SGD, **options).train()
    watch = Watch()
    trainer = tiny.trainer("grpo", tmp_path, callbacks=[watch], **SGD, **options)
    trainer.train(resume_from_checkpoint=True)
    assert_logged(trainer, rates)
    assert watch.policy_rates == applied(rates[stop:])


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        SCHEDULES["linear by default"],
        SCHEDULES["warm-up as a share"],
        ({"max_steps": -1}, [0.04, 0.04, 0.04]),
        ({"max_steps": -1, "warmup_steps": 2}, [0, 0.02, 0.04, 0.04]),
    ],
    ids=["linear", "warm-up", "constant without max_steps", "warm-up without max_steps"],
)
def test_updates_by_hand_follow_the_schedule(options, rates):
    trainer = tiny.trainer(**SGD, **options)
    for rate in rates:
        before = flat(trainer.model.parameters())
        metrics = trainer.update(trainer.sample())
        length = (flat(trainer.model.parameters()) - before).norm().item()
        assert metrics["learning_rate"] == pytest.approx(rate)
        assert length / metrics["grad_norm"] == applied(rate)


@pytest.mark.parametrize(
    ("kind", "logged", "per_update"),
    [
        ("grpo", [0.004, 0.003, 0.002, 0.001], [0.004, 0.003, 0.002, 0.001]),
        ("rloo", [0.004, 0.003, 0.002, 0.001], [0.004, 0.003, 0.002, 0.001]),
        ("ppo", [0.004, 0.002], [0.004, 0.004, 0.002, 0.002]),
    ],
)
def test_the_rate_moves_with_each_update_but_under_ppo_with_each_rollout(kind, logged, per_update, tmp_path):
    watch = Watch()
    options = SGD | {"learning_rate": 0.004, "num_iterations": 2, "max_steps": len(logged), "epsilon": 0.9}
    trainer = tiny.trainer(kind, tmp_path, callbacks=[watch], **options)
    trainer.train()
    assert_logged(trainer, logged)
    assert watch.policy_rates == applied(per_update)
    assert watch.value_head_rates == applied(per_update if kind == "ppo" else [])


USERS_SCHEDULERS = {
    "from the last rate": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    "from the first rate": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
}


@pytest.mark.parametrize("scheduler", USERS_SCHEDULERS)
@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_a_users_scheduler_rules_before_and_after_a_resume(kind, scheduler, tmp_path):
    watch = Watch()
    callbacks = [watch, StopAt(2)]
    for resume in (False, True):
        model = tiny.model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.08)
        given = {"model": model, "optimizers": (optimizer, USERS_SCHEDULERS[scheduler](optimizer))}
        trainer = tiny.trainer(kind, tmp_path, callbacks=callbacks, max_steps=4, num_iterations=1, **given, **SGD)
        trainer.train(resume_from_checkpoint=resume)

    rates = [0.08, 0.04, 0.02, 0.01]
    assert_logged(trainer, rates)
    assert watch.policy_rates == applied(rates)
    assert watch.value_head_rates == applied(rates if kind == "ppo" else [])


def test_a_users_optimizer_without_a_scheduler_gets_the_configs_schedule_from_its_own_rate(tmp_path):
    model, watch = tiny.model(), Watch()
    optimizers = (torch.optim.SGD(model.parameters(), lr=0.08), None)
    trainer = tiny.trainer("grpo", tmp_path, model=model, optimizers=optimizers, callbacks=[watch], max_steps=4, **SGD)
    trainer.train()
    assert_logged(trainer, [0.08, 0.06, 0.04, 0.02])
    assert watch.policy_rates == applied([0.08, 0.06, 0.04, 0.02])
