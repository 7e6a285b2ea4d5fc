import copy
import math

import pytest
import torch

from covey import TrainingError
from covey.models.network import Network
from covey.parallel.ddp import DDP
from covey.parallel.world import World, deal
from tests import plain, tiny


@pytest.mark.parametrize(
    "poison", [lambda x: x + math.nan, lambda x: x + (x - x.detach()).sqrt()], ids=["loss", "gradient"]
)
def test_what_is_not_finite_never_reaches_the_weights(poison, tmp_path):
    trainer = tiny.trainer("grpo", tmp_path, objective=lambda logprobs: poison(logprobs), max_steps=20)
    before = tiny.weights(trainer.model)
    with pytest.raises(TrainingError, match="8 updates in a row were skipped, as the loss was"):
        trainer.train()
    torch.testing.assert_close(tiny.weights(trainer.model), before, atol=0, rtol=0)
    assert [line["skipped_steps"] for line in trainer.state.log_history] == list(range(1, 8))
    assert not trainer._run.engine.optimizer.state


def test_running_out_of_memory_halves_the_budget_and_changes_nothing(said):
    trainer, roomy = (tiny.sgd_trainer(beta=0.1) for _ in range(2))
    start, calls = copy.deepcopy(trainer.model), []

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def small_device(module, inputs, out):
        calls.append(out.shape[1])
        if len(calls) == 4:  # in the middle of decoding
            fail()
        if out.requires_grad and out.shape[1] > 25:
            out.register_hook(fail)  # late in the backward pass, when most gradients are already in

    trainer.model.get_input_embeddings().register_forward_hook(small_device)
    rollouts = trainer.sample()
    trainer.update(rollouts)
    roomy.update(expected := roomy.sample())
    assert [row.ids for row in rollouts.completions] == [row.ids for row in expected.completions]
    plain.assert_same_update(start, trainer.model, roomy.model)
    assert (
        "local_rollout_forward_batch_size drops from 12 to 6" in said.text
        and "max_tokens_per_microbatch drops" in said.text
    )

    trainer.model.get_input_embeddings().register_forward_hook(fail)
    with pytest.raises(TrainingError, match="single row"):
        trainer.update(rollouts)


def test_small_steps_add_up_on_a_bf16_weight():
    network, engine = Network(tiny.model().bfloat16()), DDP(World(use_cpu=True), max_norm=0)
    engine.place(network, lambda parameters: torch.optim.Adam(parameters, 1e-6))
    weight = network.policy.model.model.norm.weight
    for steps, master, rounded in ((100, 1 - 1e-4, 1.0), (2000, 1 - 2.1e-3, 1 - 2**-8)):
        for _ in range(steps):
            engine.backward(weight.sum(), is_last=True)
            engine.step()
        assert engine.masters.weights["policy.model.model.norm.weight"][0].item() == pytest.approx(
            master, abs=0.02 * (1 - master)
        )
        assert weight[0].item() == rounded


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_gives_nearly_the_same_update(precision):
    exact, mixed = (
        tiny.sgd_trainer(beta=0.1),
        tiny.sgd_trainer(beta=0.1, gradient_checkpointing=True, **{precision: True}),
    )
    start, rollouts = copy.deepcopy(exact.model), mixed.sample()
    metrics = mixed.update(rollouts)
    exact.update(rollouts)
    plain.assert_same_update(start, mixed.model, exact.model, tolerance=0.05)
    assert metrics["kl"] == 0 and 1e-5 < metrics["sampling/sampling_logp_difference/mean"] < 0.02


def test_the_gradient_is_clipped_to_its_norm():
    trainer = tiny.sgd_trainer(max_grad_norm=0.01)
    before = tiny.weights(trainer.model)
    assert trainer.update(trainer.sample())["grad_norm"] > 0.1
    moved = torch.cat([(p - before[name]).flatten() for name, p in tiny.weights(trainer.model).items()])
    assert moved.norm().item() == pytest.approx(0.05 * 0.01, rel=1e-2)


def test_work_is_dealt_evenly():
    assert deal([9, 1, 1, 5, 4], 2) == [[0, 1], [2, 3, 4]]
    assert deal([3], 2) == [[0], []]
