"""Mixers on forests, against one unpadded sequence at a time."""

import copy
import functools
import inspect
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from transformers.models.nemotron_h import modeling_nemotron_h
from transformers.models.qwen3_5 import modeling_qwen3_5

from covey.models import forest_states, scan_choice, scans
from covey.models.backbone import Capability
from covey.models.forest import Forest, Reading
from covey.models.forest_states import ForestStates
from covey.models.network import Network
from covey.models.probe import probe_training
from tests import families, plain, tiny
from tests.models.test_forests import forests

CPU = torch.device("cpu")
cached_model = functools.cache(families.model)


def running_hash(inputs, state):
    """A mixer whose output at each token depends on its whole path, in order."""
    total = torch.zeros(len(inputs[0]), dtype=torch.long) if state is None else state["recurrent", 0]
    outputs = [total := (31 * total + ids + 1) % 1_000_003 for ids in inputs[0].T]
    return [torch.stack(outputs, 1)], {("recurrent", 0): total}


def plan(forest, as_on_a_gpu=False, **options):
    by_length = forest_states._by_length
    with mock.patch.object(forest_states, "_by_length", lambda inner, may_cut: by_length(inner, as_on_a_gpu)):
        return ForestStates(forest, CPU, **options)


@given(forests(), st.data(), st.sampled_from([0, 5, 32]), st.sampled_from(["forks", "cuts", "from the root"]))
def test_any_plan_gives_each_token_the_state_of_its_own_path(sequences, data, call_tokens, way):
    forest = Forest(sequences)
    wanted = data.draw(st.sets(st.integers(0, len(forest) - 1), max_size=4))
    past = data.draw(st.sampled_from([None, {("recurrent", 0): torch.tensor(7)}]))
    with mock.patch.multiple(forest_states, _CALL_TOKENS={"cpu": call_tokens}, _MOST_LENGTHS=0):
        states = plan(forest, way == "cuts", wanted=wanted, forks=way != "from the root")
    (out,), kept = states.mix(running_hash, [torch.as_tensor(forest.ids)], past)
    for sequence, path in zip(sequences, forest.paths, strict=True):
        (expected,), _ = running_hash([torch.tensor([sequence])], past and {("recurrent", 0): torch.tensor([7])})
        assert out[path].tolist() == expected[0].tolist()
    assert [int(kept[place]["recurrent", 0]) for place in wanted] == [int(out[place]) for place in wanted]
    assert wanted or min(call.shape[1] for call in states.calls) > 1


def test_a_prompt_is_computed_once_and_its_completions_together():
    prompts = [(group,) * (100 + group) for group in range(2)]
    forest = Forest([(*prompt, 5, *(6 + row,) * (30 - row)) for prompt in prompts for row in range(4)])
    assert [call.shape for call in plan(forest).calls] == [(1, 102), (1, 101), (8, 30)]


def test_on_a_gpu_prompts_of_many_lengths_take_few_calls_and_no_padding():
    forest = Forest([(group,) * (300 + 7 * group) + (100 + row,) * 9 for group in range(64) for row in range(2)])
    calls = plan(forest, as_on_a_gpu=True).calls
    assert len(calls) <= 12 and sum(rows * width for rows, width in (call.shape for call in calls)) == len(forest)


@pytest.mark.parametrize("kind", ["qwen3_next", "lfm3", "nemotron_h", "llama4", "gpt_oss", "deepseek_v3"])
@settings(max_examples=8)
@given(sequences=forests(), call_tokens=st.sampled_from([0, 32]))
def test_logprobs_and_gradients_on_a_deep_forest_are_the_plain_ones(kind, sequences, call_tokens):
    network = Network(model := cached_model(kind))
    readings = [Reading(ids[:-1], range(len(ids) - 1)) for ids in sequences]
    tokens = torch.tensor([token for ids in sequences for token in ids[1:]])
    weights = torch.randn(len(tokens), generator=torch.Generator().manual_seed(0))

    def with_gradients(logprobs):
        return logprobs, *torch.autograd.grad(logprobs @ weights, list(model.parameters()), materialize_grads=True)

    with mock.patch.object(forest_states, "_CALL_TOKENS", {"cpu": call_tokens}), network.running():
        ours = with_gradients(network.head().logprobs(network.read(readings)[0], tokens)[0])
    theirs = with_gradients(torch.cat([plain.logprobs(model, [ids[0]], [*ids[1:]]) for ids in sequences]))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["olmo_hybrid", "falcon_h1", "lfm2"])
def test_lora_with_a_reference_and_checkpoints_in_several_passes(kind):
    targets = ["in_proj", "q_proj", "v_proj", "gate_proj"]
    adapter = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, target_modules=targets)
    options = {"beta": 0.1, "gradient_checkpointing": True, "max_tokens_per_microbatch": 70}
    trainer = tiny.sgd_trainer(model=families.model(kind), peft_config=adapter, **options)
    assert not trainer._run.engine.network.policy.lacks
    reference = copy.deepcopy(trainer.model)
    trainer.update(trainer.sample())
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample(["cabbage " * 6, "ab", "beef cafe " * 4])
    advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
    assert trainer.update(rollouts)["kl"] > 0
    plain.assert_same_update(start, trainer.model, plain.grpo(start, rollouts, advantages, reference, beta=0.1))


@pytest.mark.parametrize("kind", ["qwen3_next", "granitemoehybrid"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_in_half_precision_the_sampler_stays_near_the_trainer(kind, weights):
    trainer = tiny.trainer(model=families.model(kind).to(weights), bf16=True)
    assert not trainer._run.engine.network.policy.lacks
    metrics = trainer.update(trainer.sample(["cabbage " * 6, "ab", "beef"]))
    assert metrics["sampling/sampling_logp_difference/mean"] < 0.05 and 0 < metrics["grad_norm"] < 100


def lacks_of(model):
    probe_training(network := Network(model), longest=None)
    return network.policy.lacks


def test_a_kind_of_layer_that_is_new_by_name_needs_no_change():
    model = families.model("mamba2")
    with mock.patch.object(type(model.config), "layer_types", ["brand_new"] * 2, create=True):
        vars(model.config).pop("layer_types", None)
        assert not lacks_of(model)


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda state: state | {"initial_state": None}, "can go on from a state for one token only"),
        (lambda state: {name: x if x is None else x.detach() for name, x in state.items()}, "for one token only"),
    ],
)
def test_a_kernel_that_drops_a_state_or_its_gradient_is_found_though_the_numbers_hardly_differ(
    harm, reason, monkeypatch
):
    own = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def kernel(*args, initial_state, **others):
        return own(*args, **others, **harm({"initial_state": initial_state}))

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    assert reason in lacks_of(families.model("qwen3_5").bfloat16())[Capability.SHARED_PREFIXES]


def test_a_mixer_that_asks_more_of_its_cache_says_so(monkeypatch):
    own = modeling_qwen3_5.causal_conv1d_forward

    def forward(convolution, inputs, cache, *args, **keywords):
        cache and cache.a_new_method()
        return own(convolution, inputs, cache, *args, **keywords)

    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_forward", forward)
    assert "a_new_method" in lacks_of(families.model("qwen3_5"))[Capability.SHARED_PREFIXES]


def test_off_the_cpu_a_mixer_calls_the_kernels_that_transformers_found(monkeypatch):
    model, calls = families.model("qwen3_5"), []
    own = theirs_of("torch_chunk_gated_delta_rule")
    fused = functools.wraps(own)(lambda *args, **keywords: calls.append(1) or own(*args, **keywords))
    fused.__signature__ = inspect.signature(own)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", fused)
    network = Network(model)
    inputs = network.policy.inputs([Reading((4, 5, 6), [2])])
    with network.running():
        calls.clear()  # of the check
        on_a_cpu = network.policy.hidden(inputs)
    assert not calls
    with mock.patch.object(type(network.policy), "device", torch.device("cuda")), network.running():
        torch.testing.assert_close(network.policy.hidden(inputs), on_a_cpu)
    assert len(calls) == 2 and modeling_qwen3_5.torch_chunk_gated_delta_rule is fused


def theirs_of(name):
    operation = getattr(modeling_nemotron_h if "mamba" in name else modeling_qwen3_5, name)
    return getattr(operation, "forward", operation)


@pytest.mark.parametrize("name", scan_choice._OPERATIONS)
def test_each_cpu_operation_is_taken_and_its_check_can_fail(name):
    ours, theirs = scan_choice._OPERATIONS[name], theirs_of(name)
    with scan_choice.cpu_scans(Network(cached_model("nemotron_h" if "mamba" in name else "qwen3_5")).policy.mixers):
        assert theirs_of(name).__module__ == scan_choice.__name__

    @functools.wraps(theirs)
    def changed(**arguments):
        first = next(name for name in ("value", "hidden_states") if name in arguments)
        return theirs(**arguments | {first: factor * arguments[first]})

    changed.__signature__, factor = inspect.signature(theirs), 1
    assert scan_choice.stand_in.__wrapped__(changed, ours)
    factor = 1.01
    assert scan_choice.stand_in(changed, ours) is None
    assert scan_choice.stand_in(lambda x, new_option=None: x, ours) is None


@pytest.mark.parametrize("name", ["causal_conv1d_fn", "torch_chunk_gated_delta_rule", "mamba2_chunk_scan"])
@pytest.mark.parametrize("tokens", [1, 3, 32, 150])
def test_a_cpu_operation_has_the_gradients_of_the_one_that_it_replaces(name, tokens):
    def with_gradients(operation):
        arguments = scan_choice.example(scan_choice._OPERATIONS[name], tokens)
        inputs = [x.requires_grad_() for x in arguments.values() if isinstance(x, torch.Tensor)]
        outputs = operation(**arguments)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return *outputs, *torch.autograd.grad(sum(x.sin().sum() for x in outputs), inputs)

    ours, theirs = with_gradients(scan_choice._OPERATIONS[name]), with_gradients(theirs_of(name))
    for mine, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine, expected, atol=2e-4 * max(1, float(expected.abs().max().detach())), rtol=0)


@pytest.mark.parametrize(("operation", "rate"), [(scans.delta_rule, "g"), (scans.mamba2, "A")])
def test_a_steep_decay_leaves_no_subnormal_number(operation, rate):
    given, kept = scan_choice.example(operation), []
    given[rate] = (100 * given[rate]).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        operation(**given)
    assert min(x[x != 0].abs().min() for x in kept if x.any()) > torch.finfo(torch.float32).tiny


@pytest.mark.parametrize("steepness", [0, 1, 100])
def test_the_delta_rule_by_chunks_is_the_rule_token_by_token(steepness):
    given = scan_choice.example(scans.delta_rule) | {"use_qk_l2norm_in_kernel": False}
    given["g"] *= steepness
    given["key"] = torch.nn.functional.normalize(given["key"], dim=-1)
    state, outputs = given["initial_state"], []
    for q, k, v, g, beta in zip(
        *(given[name].unbind(1) for name in ("query", "key", "value", "g", "beta")), strict=True
    ):
        state = state * g.exp()[..., None, None]
        error = v - torch.einsum("bhk,bhkv->bhv", k, state)
        state = state + torch.einsum("bhk,bh,bhv->bhkv", k, beta, error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q, state) / 5**0.5)
    torch.testing.assert_close(scans.delta_rule(**given), (torch.stack(outputs, 1), state), atol=1e-4, rtol=1e-4)
