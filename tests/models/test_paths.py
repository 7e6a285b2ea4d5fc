import copy

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig

from covey import UsageError
from covey.generate import layouts
from covey.generate.paged import PagedGenerator
from covey.models.backbone import Batching, Capability
from covey.models.inputs import Inputs
from covey.run.banner import opening_lines
from tests import families, plain, tiny


def path_line(model, **options):
    return opening_lines(tiny.trainer(model=model, **options)._run, 1)[2]


def test_one_line_says_what_a_model_lacks_and_why():
    assert path_line(tiny.model()) == "Path: fast (shared prefixes, paged decoding, tiled head)"
    assert path_line(tiny.model("bloom")) == (
        "Path: partly fast (tiled head); no shared prefixes or paged decoding, as it mixes tokens outside "
        "transformers' attention interface"
    )
    assert path_line(tiny.model("mamba")) == (
        "Path: partly fast (paged decoding, tiled head); no shared prefixes, as its MambaMixer can go on from a state "
        "for one token only"
    )
    assert "window" in path_line(tiny.model(sliding_window=64))
    both = path_line(tiny.model("bloom"), peft_config=LoraConfig(target_modules=["lm_head"]))
    assert both.startswith("Path: plain; no shared prefixes") and "; no tiled head, as its output head" in both


@pytest.mark.parametrize(
    ("family", "sizes", "batching"),
    [
        ("bloom", {"n_head": 4}, Batching.PADDED),
        ("recurrent_gemma", {"num_attention_heads": 4, "intermediate_size": 32, "lru_width": 32}, Batching.EQUAL),
        ("rwkv", {"attention_hidden_size": 32, "intermediate_size": 32}, Batching.NONE),
    ],
)
def test_generate_takes_together_only_rows_that_it_gets_right(family, sizes, batching):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=12, hidden_size=32, num_hidden_layers=3, **sizes)
    model = tiny.nudged(transformers.AutoModelForCausalLM.from_config(config), size=0.2)
    trainer = tiny.trainer(model=model, temperature=1.0)
    assert trainer._run.engine.network.policy.batching is batching
    assert (batching.value in str(opening_lines(trainer._run, 1))) == (batching is not Batching.PADDED)
    assert trainer.update(trainer.sample(["a", "a bad egg"]))["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("kind", ["nemotron_h", "falcon_h1", "mamba2"])
def test_all_linear_leaves_out_what_peft_refuses(kind):
    trainer = tiny.trainer(model=families.model(kind), peft_config=LoraConfig(target_modules="all-linear"))
    adapted = {name.rpartition(".")[2] for name in trainer.model.targeted_module_names}
    assert "in_proj" in adapted and "out_proj" not in adapted


def clamped(model, monkeypatch):
    """On a small logit this does nothing."""
    model.register_forward_hook(lambda _, __, out: setattr(out, "logits", out.logits.clamp(-30, 30)))


def hooked_head(model, monkeypatch):
    model.lm_head.register_forward_hook(lambda _, __, out: out * 1.5)


def wrong_in_decoding(model, monkeypatch):
    monkeypatch.setattr(layouts.Decode, "attend", lambda self, layer, query, key, value: query)


def wrong_on_a_forest(model, monkeypatch):
    as_forest = Inputs.as_forest

    def scrambled(readings, device):
        inputs = as_forest(readings, device)
        return Inputs(inputs.arguments, inputs.reads.flip(0))

    monkeypatch.setattr(Inputs, "as_forest", scrambled)


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
@pytest.mark.parametrize(
    ("harm", "lost"),
    [
        (clamped, Capability.TILED_HEAD),
        (hooked_head, Capability.TILED_HEAD),
        (wrong_in_decoding, Capability.PAGED_DECODING),
        (wrong_on_a_forest, Capability.SHARED_PREFIXES),
    ],
)
def test_each_capability_is_given_up_alone_and_the_update_stays_exact(harm, lost, kind, monkeypatch):
    harm(model := tiny.model(), monkeypatch)
    trainer = tiny.sgd_trainer(kind, model=model, beta=0.1, temperature=1.0)
    assert set(trainer._run.engine.network.policy.lacks) == {lost}
    assert isinstance(trainer._run.sampler.generator, PagedGenerator) == (lost != Capability.PAGED_DECODING)
    start, rollouts, shapes = copy.deepcopy(model), trainer.sample(), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: shapes.append(ids[0].shape))
    metrics = trainer.update(rollouts)
    assert all(rows == 1 for rows, _ in shapes) == (lost != Capability.SHARED_PREFIXES)
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4
    if kind == "grpo":
        advantages = plain.grpo_advantages(trainer.score(rollouts), 4)
        plain.assert_same_update(start, model, plain.grpo(start, rollouts, advantages, beta=0.1))


def test_a_scale_and_a_cap_are_measured_whatever_the_config_calls_them():
    model = tiny.model()
    model.register_forward_hook(lambda _, __, out: setattr(out, "logits", 2 * (out.logits * 0.7 / 2).tanh()))
    policy = tiny.trainer(model=model)._run.engine.network.policy
    assert not policy.lacks and (policy.after_head.scale, policy.after_head.softcap) == (0.7, 2.0)


def test_a_layer_that_runs_twice_in_a_pass_is_not_given_one_cache():
    model = tiny.model()
    model.model.layers[1] = model.model.layers[0]
    assert "no paged decoding, as it runs a layer more than once" in path_line(model)


def test_length_dependent_rope_is_fast_until_the_run_can_reach_the_switch():
    def model():
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        return tiny.model("phi3", original_max_position_embeddings=16, rope_parameters=rope)

    assert "Path: fast" in path_line(model(), max_completion_length=7)
    trainer = tiny.sgd_trainer(model=model())
    assert "rotary" in opening_lines(trainer._run, 1)[2]
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample(["beef cafe ab", "a"])
    trainer.update(rollouts)
    assert not any(len(p.ids) + len(c.ids) == 17 for p, c in zip(rollouts.prompts, rollouts.completions, strict=True))
    plain.assert_same_update(
        start, trainer.model, plain.grpo(start, rollouts, plain.grpo_advantages(trainer.score(rollouts), 4))
    )


def test_prompt_tuning_is_refused():
    with pytest.raises(UsageError, match="prefix tuning"):
        tiny.trainer(peft_config=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def test_the_reference_is_a_copy_of_a_model_edited_in_memory(tmp_path):
    model = tiny.nudged(type(tiny.model()).from_pretrained(tiny.saved(tmp_path)), 0.2)
    trainer = tiny.trainer(model=model, beta=0.1)
    assert trainer.update(trainer.sample())["kl"] < 1e-9
    assert trainer.update(trainer.sample())["kl"] > 1e-5
