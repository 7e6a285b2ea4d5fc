"""The routers' balance loss against TRL's own, on a step that TRL takes in one pass."""

import copy

import datasets
import pytest

from tests import plain, tiny
from tests.learn import experts

pytestmark = pytest.mark.slow
PROMPTS = ["ab", "cabbage", "fed"]


def both(kind, folder, model, prompts=PROMPTS, **options):
    import trl

    def first_group_ties(completion_ids, **_):
        return [1.0] * 4 + tiny.count_a(completion_ids[4:])

    settings = tiny.SGD | {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 9}
    settings |= {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "shuffle_dataset": False}
    settings |= {"beta": 0.0, "bf16": False} | options
    given = {"model": copy.deepcopy(model), "reward_funcs": first_group_ties}
    ours = tiny.trainer(kind, folder / "ours", max_tokens_per_microbatch=30, **given, **settings)
    rollouts = ours.sample(prompts)
    metrics = ours.update(rollouts)

    args = getattr(trl, f"{kind.upper()}Config")(
        str(folder / "theirs"), use_cpu=True, gradient_checkpointing=False, disable_tqdm=True, **settings
    )
    dataset = datasets.Dataset.from_list(tiny.rows(prompts))
    theirs = getattr(trl, f"{kind.upper()}Trainer")(
        copy.deepcopy(model), first_group_ties, args, dataset, processing_class=tiny.tokenizer()
    )
    ids = [row.ids for row in rollouts.completions]
    theirs._generate_single_turn = lambda *_: (ids, None, None) if kind == "grpo" else ids
    theirs.train()
    plain.assert_same_update(model, ours.model, theirs.model)
    for name in ("aux_loss", "grad_norm", "loss") if kind == "grpo" else ("aux_loss", "grad_norm"):
        assert metrics.get(name, 0) == pytest.approx(theirs.state.log_history[0].get(name, 0), rel=1e-4), name
    return metrics


@pytest.mark.parametrize("family", [name for name in experts.FAMILIES if name != "llama4"])  # TRL fails on that one
def test_every_family(family, tmp_path):
    one_length = ["abc", "bad", "fed"]  # TRL pads prompts on the left, which some recurrent layers notice
    assert both("grpo", tmp_path, experts.model(family), one_length, router_aux_loss_coef=2.0)["aux_loss"]


@pytest.mark.parametrize("masked", [False, True], ids=["all rows", "truncated rows masked"])
@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_trls_default(kind, masked, tmp_path):
    model = experts.model(router_aux_loss_coef=2.0)
    metrics = both(kind, tmp_path, model, mask_truncated_completions=masked, router_aux_loss_coef=None)
    assert metrics["aux_loss"] and 0 < metrics["completions/clipped_ratio"] < 1


def test_a_family_that_declares_no_coefficient(tmp_path):
    assert "aux_loss" not in both("grpo", tmp_path, experts.model("deepseek_v3"), router_aux_loss_coef=None)
