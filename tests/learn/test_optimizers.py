import types

import peft
import pytest
import torch
import transformers

from covey import GRPOConfig, UsageError
from covey.config.common import OPTIMIZERS
from covey.learn.optimizers import make_optimizer
from covey.parallel.masters import Masters
from covey.run.checkpoints import SavedTensors, _write_tensors
from tests import plain, tiny

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")
SETTINGS = {"learning_rate": 0.01, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "weight_decay": 0.1}


def some_weights(dtype=torch.float32):
    """The matrix is large enough for 8-bit state."""
    torch.manual_seed(0)
    return {
        "matrix": torch.nn.Parameter(torch.randn(80, 64).to(dtype)),
        "bias": torch.nn.Parameter(torch.ones(5).to(dtype)),
    }


def take_steps(weights, make, steps, saved=None):
    masters = Masters(weights, make(list(weights.values())), autocast=None)
    if saved is not None:
        masters.load_state(SavedTensors(saved, rank=None), weights_only=False)
    for step in steps:
        masters.backward(sum((weight.float() * (step + 1)).sin().sum() for weight in weights.values()))
        masters.step(max_norm=0)
    return masters


def save_after_two_steps(make, folder, dtype=torch.float32):
    _write_tensors(folder / "covey_state-00000.safetensors", take_steps(some_weights(dtype), make, range(2)).state())


def assert_resumes(make, folder, dtype=torch.float32):
    whole = take_steps(some_weights(dtype), make, range(4))
    save_after_two_steps(make, folder, dtype)
    resumed = take_steps(some_weights(dtype), make, range(2, 4), saved=folder)
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)
    assert resumed.state().keys() == whole.state().keys()


def named(name):
    return lambda weights: make_optimizer(weights, GRPOConfig(optim=name, **SETTINGS))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_steps_as_that_of_transformers(name):
    def theirs(weights):
        args = types.SimpleNamespace(optim=transformers.training_args.OptimizerNames(name), optim_args=None, **SETTINGS)
        kind, settings = transformers.Trainer.get_optimizer_cls_and_kwargs(args)
        return kind(
            [{"params": weights[:1], "weight_decay": 0.1}, {"params": weights[1:], "weight_decay": 0.0}], **settings
        )

    ours, expected = (take_steps(some_weights(), make, range(3)).weights for make in (named(name), theirs))
    plain.assert_same_update(some_weights(), ours, expected, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_resumes_bit_for_bit(name, dtype, tmp_path):
    assert_resumes(named(name), tmp_path, dtype)


class Unusual(torch.optim.Optimizer):
    """It keeps state in its groups, under a name, and in nested containers."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1, "count": 0, "total": torch.zeros(())})

    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["count"] += 1
            group["total"] += 0.5
            for weight in group["params"]:
                past = self.state[weight].setdefault("past", {"grads": []})["grads"]
                past.append((len(past), weight.grad.clone()))
                scale = group["lr"] / (group["count"] + group["total"] + self.state["calls"])
                weight -= scale * sum((1 + age) * grad for age, grad in past)


def test_state_of_any_form_resumes(tmp_path):
    assert_resumes(Unusual, tmp_path)


def test_state_that_cannot_be_stored_spares_the_checkpoint_and_refuses_the_resume(tmp_path):
    def make(weights):
        optimizer = torch.optim.SGD(weights)
        optimizer.state[weights[0]]["projector"] = range(3)
        return optimizer

    save_after_two_steps(make, tmp_path)
    with pytest.raises(UsageError, match="held a range"):
        take_steps(some_weights(), make, (), saved=tmp_path)


@pytest.mark.parametrize("name", ["adafactor", "adagrad"])
def test_what_zero_would_make_wrong_is_refused(name):
    with pytest.raises(UsageError, match=f"{name} cannot go with ZeRO"):
        make_optimizer(list(some_weights().values()), GRPOConfig(optim=name, deepspeed="zero2"))


def updated(kind, **options):
    trainer = tiny.sgd_trainer(kind, **options)
    start = tiny.weights(network := trainer._run.engine.network)
    metrics = trainer.update(trainer.sample())
    return start, tiny.weights(network), metrics


@pytest.mark.parametrize("critic", ["given", "by name", "the reward model", "a head"])
def test_a_critic_joins_an_optimizer_that_was_made_for_the_policy(critic, tmp_path):
    def options():
        judge = tiny.classifier()
        value_model = {"by name": tiny.saved(tmp_path, judge), "a head": None}.get(critic, judge)
        return {"value_model": value_model, "reward_model": judge if critic == "the reward model" else None}

    start, expected, _ = updated("ppo", **options())
    model = tiny.model()
    optimizer = torch.optim.SGD(model.named_parameters(), lr=0.05)
    _, ours, _ = updated("ppo", model=model, optimizers=(optimizer, None), **options())
    plain.assert_same_update(start, ours, expected, tolerance=1e-6)


def test_an_adapter_joins_an_optimizer_that_was_made_before_it():
    start, expected, _ = updated("grpo", peft_config=peft.LoraConfig())
    model = tiny.model()
    optimizer = torch.optim.SGD([{"params": model.parameters(), "lr": 0.05}], lr=9.0)
    _, ours, _ = updated("grpo", model=model, peft_config=peft.LoraConfig(), optimizers=(optimizer, None))
    plain.assert_same_update(start, ours, expected, tolerance=1e-6)


def test_a_chosen_part_of_the_policy_moves_alone_and_is_clipped_by_the_whole_gradient():
    start, expected, metrics = updated("grpo", max_grad_norm=0.1)
    model = tiny.model()
    optimizer = torch.optim.SGD(model.lm_head.parameters(), lr=0.05)
    _, ours, our_metrics = updated("grpo", model=model, optimizers=(optimizer, None), max_grad_norm=0.1)
    head = "policy.model.lm_head.weight"
    torch.testing.assert_close(ours, start | {head: expected[head]}, atol=0, rtol=0)
    assert our_metrics["grad_norm"] == metrics["grad_norm"] > 0.1 and not ours[head].equal(start[head])


def test_an_optimizer_of_another_model_is_refused_and_one_of_the_critic_alone_is_told(said):
    with pytest.raises(UsageError, match="holds none"):
        tiny.trainer("ppo", optimizers=(torch.optim.SGD(tiny.model().parameters()), None))
    critic = tiny.classifier()
    tiny.trainer("ppo", value_model=critic, optimizers=(torch.optim.SGD(critic.parameters()), None))
    assert "only the critic is trained" in said.text
