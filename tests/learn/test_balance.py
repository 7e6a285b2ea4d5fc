"""The routers' balance loss is that of the plain loop, over all of a step's rows, however the step is split."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig
from transformers.models.mixtral import modeling_mixtral

from covey import UsageError
from covey.functional._balance import balance_loss, expert_usage
from covey.run.banner import opening_lines
from tests import plain, plain_balance, tiny
from tests.learn import experts
from tests.learn.test_branches import branching_trainer

WEIGHT = 2.0  # at which it is a large part of the update
RATE = tiny.SGD["learning_rate"]
SPLIT = {"max_tokens_per_microbatch": 25, "gradient_checkpointing": True}
QUICK = ("gpt_oss", "qwen3_5_moe", "llama4", "deepseek_v3")  # and Mixtral, which the other tests use


def balanced(kind="grpo", folder=None, **options):
    return tiny.sgd_trainer(kind, folder, **{"model": experts.model(), "router_aux_loss_coef": WEIGHT} | options)


def whole_rows(rollouts):
    return [prompt + completion for prompt, completion, _ in plain.pairs(rollouts)]


def plus_balance_step(start, stepped, sequences, starts=None):
    """(the weights of `stepped` after the balance loss's part of the same step from `start`, that loss)."""
    model = copy.deepcopy(start)
    loss = plain_balance.balance_loss(model, sequences, starts)
    plain.sgd_step(WEIGHT * loss, model, rate=RATE)
    before, after = tiny.weights(start), tiny.weights(model)
    return {name: weight + after[name] - before[name] for name, weight in tiny.weights(stepped).items()}, loss.item()


def assert_plain_update(trainer, rewards=None):
    start, rollouts = copy.deepcopy(trainer.model).eval(), trainer.sample()
    rewards = rewards or trainer.score(rollouts)
    metrics = trainer.update(rollouts, rewards)
    without = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4))
    expected, loss = plus_balance_step(start, without, whole_rows(rollouts))
    plain.assert_same_update(start, trainer.model, expected)
    assert metrics["aux_loss"] == pytest.approx(loss, rel=1e-5)


def tokens_fed(trainer, rollouts):
    """In each pass of the update, as (tokens, whether it has a gradient)."""
    fed = []
    embedding = trainer.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, ids, out: fed.append((ids[0].numel(), torch.is_grad_enabled()))):
        trainer.update(rollouts)
    return fed


def test_a_worked_number():
    logits = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()
    load, probability = expert_usage([logits], torch.tensor([0.75, 0.25]), top_k=1)
    assert load.tolist() == [0.75, 0.25]
    assert balance_loss(load, probability).item() == pytest.approx(2 * (0.75 * 0.7 + 0.25 * 0.3))


@pytest.mark.parametrize(
    "family", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in experts.FAMILIES]
)
def test_every_family(family):
    options = {"per_device_train_batch_size": 8, "max_completion_length": 4}
    assert_plain_update(balanced(model=experts.model(family), **options, **SPLIT))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "split",
    [{}, {"max_tokens_per_microbatch": 1}, {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}],
    ids=["whole", "a row at a time", "accumulated"],
)
def test_any_split_with_rows_that_have_no_advantage(split, padded, monkeypatch):
    if padded:
        monkeypatch.setattr("covey.models.probe._forest_fault", lambda *_: "the test says so")
    assert_plain_update(balanced(**split), rewards=[1.0] * 4 + [0.0, 1.0, 2.0, 1.0] * 2)


def test_a_step_with_no_advantage_at_all():
    assert_plain_update(balanced(), rewards=[1.0] * 12)


@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": [], "target_parameters": ["layers.0.mlp.gate.weight"]},
    ],
    ids=["attention", "head", "router"],
)
def test_adapters(adapter):
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **adapter)
    assert_plain_update(balanced(peft_config=config, **SPLIT))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("rloo", dict),
        ("ppo", lambda: {"num_ppo_epochs": 1}),
        ("ppo", lambda: {"num_ppo_epochs": 1, "value_model": tiny.classifier("mixtral")}),
    ],
    ids=["rloo", "ppo", "ppo with a critic that has routers too"],
)
def test_the_other_algorithms_add_it_to_their_loss(kind, options):
    ours, without = (balanced(kind, router_aux_loss_coef=weight, **options(), **SPLIT) for weight in (WEIGHT, 0))
    start, rollouts = copy.deepcopy(ours.model), ours.sample()
    metrics, others = ours.update(rollouts), without.update(without.sample())
    expected, loss = plus_balance_step(start, without.model, whole_rows(rollouts))
    plain.assert_same_update(start, ours.model, expected)
    assert metrics["loss"] == pytest.approx(others["loss"] + WEIGHT * loss, rel=1e-5)
    assert "aux_loss" not in others


def test_each_step_of_a_rollout_counts_its_own_rows():
    trainer = balanced(per_device_train_batch_size=8, steps_per_generation=2, reward_funcs=lambda prompts: [1.0] * 16)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    expected, rows = copy.deepcopy(start), whole_rows(rollouts)
    minibatches, _ = tiny.watched_update(trainer, rollouts)
    assert len(minibatches) == 2
    for minibatch in minibatches:
        plain.sgd_step(WEIGHT * plain_balance.balance_loss(expected, [rows[i] for i in minibatch.rows]), expected)
    plain.assert_same_update(start, trainer.model, expected)


def test_a_masked_row_counts_its_prompt_alone():
    trainer = balanced(mask_truncated_completions=True, **SPLIT)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    trainer.update(rollouts, [1.0] * 12)
    rows = [(prompt, completion, completion[-1] == tiny.EOS) for prompt, completion, _ in plain.pairs(rollouts)]
    assert len({finished for _, _, finished in rows}) == 2
    counted = [prompt + completion * finished for prompt, completion, finished in rows]
    plain.assert_same_update(start, trainer.model, plus_balance_step(start, start, counted)[0])


def test_an_episode_counts_each_of_its_tokens_once_replies_and_branches_too(tmp_path):
    found = {}
    options = {"max_steps": 1, "per_device_train_batch_size": 4, "reward_funcs": lambda prompts: [1.0] * 4}
    trainer = branching_trainer(tmp_path, found, "mixtral", router_aux_loss_coef=WEIGHT, **options)
    start = copy.deepcopy(trainer.model)
    trainer.train()
    segments = [each for trace in found.values() for each in (trace.segments[0].parent, *trace.segments)]
    paths = [list(segment.path()) for segment in segments]
    starts = [len(segment.path()) - len(segment.ids) for segment in segments]
    plain.assert_same_update(start, trainer.model, plus_balance_step(start, start, paths, starts)[0])


def test_a_step_of_one_microbatch_takes_one_pass_and_computes_each_prompt_once():
    trainer = balanced()
    rollouts = trainer.sample()
    assert tokens_fed(trainer, rollouts) == [(plain.distinct_prefixes(whole_rows(rollouts)), True)]


def test_a_step_that_runs_out_of_memory_is_split_and_stays_the_same():
    def run_out(_, ids):
        if torch.is_grad_enabled() and ids[0].numel() > 40:
            raise torch.OutOfMemoryError

    trainer = balanced()
    trainer.model.get_input_embeddings().register_forward_pre_hook(run_out)
    assert_plain_update(trainer)
    assert trainer._run.learner.passes.budget.ceiling


@pytest.mark.parametrize(
    ("trained", "weight", "is_on"),
    [
        ("", 0, False),
        ("lm_head", 1, False),
        ("1.mlp.experts", 1, False),
        ("0.mlp.experts", 1, True),
        ("1.mlp.gate", 1, True),
    ],
)
def test_it_costs_nothing_when_off_or_out_of_reach(trained, weight, is_on, said):
    model = experts.model()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    trainer = balanced(model=model, router_aux_loss_coef=weight, max_tokens_per_microbatch=25)
    assert any(not has_gradient for _, has_gradient in tokens_fed(trainer, trainer.sample())) == is_on
    assert ("no weight that trains comes before a router" in said.text) == (bool(weight) and not is_on)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe"])
def test_none_takes_the_text_configs_and_the_default_says_so(family):
    model = experts.model(family, router_aux_loss_coef=0.25)
    assert "=None adds it at the model's 0.25" in opening_lines(tiny.trainer(model=model)._run, 1)[-1]
    trainer = balanced(model=model, router_aux_loss_coef=None, max_completion_length=2)
    assert "Experts" not in opening_lines(trainer._run, 1)[-1]
    metrics = trainer.update(trainer.sample(), [1.0] * 12)
    assert metrics["loss"] == pytest.approx(0.25 * metrics["aux_loss"])


def test_a_family_that_declares_none_has_none(said):
    trainer = balanced(model=experts.model("deepseek_v3"), router_aux_loss_coef=None, max_completion_length=2)
    assert "aux_loss" not in trainer.update(trainer.sample())
    assert "balance" not in said.text


def test_a_model_with_no_router_refuses_it_but_may_declare_it(said):
    dense = experts.model("granitemoehybrid", num_local_experts=0, router_aux_loss_coef=0.001)
    for model in (tiny.model(), dense):
        tiny.trainer(model=model, router_aux_loss_coef=None)
        with pytest.raises(UsageError, match="not a mixture of experts"):
            balanced(model=model)
    assert "balance" not in said.text


def test_another_formula_is_refused_if_asked_for_and_otherwise_left_out_aloud(monkeypatch, said):
    usual = modeling_mixtral.load_balancing_loss_func
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda logits, *rest: usual(logits[:1], *rest))
    with pytest.raises(UsageError, match="another formula"):
        balanced()
    trainer = tiny.trainer(model=experts.model(router_aux_loss_coef=0.01), router_aux_loss_coef=None)
    trainer.args.epsilon = 0.1
    assert "aux_loss" not in trainer.update(trainer.sample())
    assert said.text.count("another formula") == 1


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_half_precision(weights):
    trainer = balanced(model=experts.model().to(weights), bf16=True)
    rollouts = trainer.sample()
    expected = plain_balance.balance_loss(experts.model(), whole_rows(rollouts)).item()
    assert trainer.update(rollouts)["aux_loss"] == pytest.approx(expected, rel=5e-3)


def test_the_model_keeps_no_hook_and_can_still_return_its_router_logits():
    trainer = balanced()
    trainer.update(trainer.sample())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in trainer.model.modules())
    model = pickle.loads(pickle.dumps(trainer.model))
    assert len(model(torch.tensor([[4, 5]]), output_router_logits=True).router_logits) == 2


def test_a_later_edit_is_followed():
    trainer = balanced(router_aux_loss_coef=0)
    trainer.update(trainer.sample())
    trainer.args.router_aux_loss_coef = WEIGHT
    assert_plain_update(trainer)
    trainer.args.router_aux_loss_coef = 0
    assert "aux_loss" not in trainer.update(trainer.sample())


def test_eval_loss_has_it_and_its_pass_counts_in_no_step(tmp_path):
    rows = []

    def tied(prompts, completion_ids):
        rows.extend(
            tiny.tokenizer().encode(text) + list(ids) for text, ids in zip(prompts, completion_ids, strict=True)
        )
        return [1.0] * len(prompts)

    trainer = balanced("grpo", tmp_path, reward_funcs=tied)
    metrics = trainer.evaluate(tiny.rows(["ab", "fed"]))
    expected = plain_balance.balance_loss(trainer.model, rows).item()
    assert metrics["eval_loss"] == pytest.approx(WEIGHT * expected, rel=1e-5)
    assert metrics["eval_aux_loss"] == pytest.approx(expected, rel=1e-5)
    assert not trainer._run.learner.passes.take_token_counts()


def test_a_dense_model_can_be_the_baseline(tmp_path):
    assert "eval_gain" in balanced("grpo", tmp_path).evaluate(tiny.rows(["ab"]), compare_to=tiny.model())


def test_trls_attributes_show_it_and_set_it():
    trainer = balanced(
        model=experts.model(router_aux_loss_coef=0.25), router_aux_loss_coef=None, max_completion_length=2
    )
    assert trainer.aux_loss_enabled and trainer.router_aux_loss_coef == 0.25
    trainer.router_aux_loss_coef = 0
    assert "aux_loss" not in trainer.update(trainer.sample())
    assert not trainer.aux_loss_enabled


@pytest.mark.slow
def test_with_compiled_parts():
    trainer = balanced(torch_compile=True, router_aux_loss_coef=0, **SPLIT)
    trainer.update(trainer.sample())
    trainer.args.router_aux_loss_coef = WEIGHT
    assert_plain_update(trainer)
