"""GRPO, RLOO and PPO on pictures against the plain loops, and how often the tower runs."""

import copy
import gc
from collections import Counter

import pytest
import torch
import transformers
from peft import LoraConfig

from covey import UsageError
from covey.models import towers
from covey.models.backbone import Capability
from covey.models.forest import Reading
from covey.models.inputs import Inputs
from covey.pictures import Pictures, PictureToken
from tests import plain, plain_algorithms, plain_sight, tiny, vision, vision_families
from tests.run.test_resume import StopAt

ROWS = [
    vision.ask("how many?", images=[vision.picture(0, 40, 16)]),
    vision.ask("how much?", images=[vision.picture(1, 24, 32), vision.picture(2)]),
    vision.ask("only words", images=[]),
]
SHOWN = 2  # rows with pictures, each of which is one call of the tower
GAP = "sampling/sampling_logp_difference/max"
ON_TEXT = r".*(language|text)_model.*\.(q|down)_proj"


def lora(modules=ON_TEXT):
    return LoraConfig(r=2, target_modules=modules, init_lora_weights=False)


def trainer_of(family="llava", kind="grpo", **options):
    return vision.trainer(family, kind, **{"train_dataset": ROWS, "max_completion_length": 5} | tiny.SGD | options)


def seeing(model, trainer, rows=ROWS):
    return plain_sight.Seeing(copy.deepcopy(model), trainer.processing_class, map(plain_sight.chat_of, rows))


def one_rollout(trainer, rows=ROWS):
    """The model before it, the rollouts and their rewards."""
    start = seeing(trainer.model, trainer, rows)
    rollouts = trainer.sample(rows)
    rewards = trainer.score(rollouts)
    assert trainer.update(rollouts)[GAP] < 1e-4
    return start, rollouts, rewards


def assert_grpo_step(trainer, rows=ROWS, ref=None, **options):
    start, rollouts, rewards = one_rollout(trainer, rows)
    expected = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4), ref, **options)
    plain_sight.assert_same_update(start.inner, trainer.model, expected.inner)


def tower_runs(trainer):
    """By model: the calls of its tower's first MLP. The plain loop's copies are not counted."""
    runs = Counter()
    reference = trainer._run.reference
    models = {"policy": trainer.model} | ({"reference": reference.network.policy.model} if reference else {})
    for role, model in models.items():
        mlp = next(part for name, part in model.named_modules() if "vis" in name and name.endswith(".mlp"))
        mlp.register_forward_hook(lambda part, *_, role=role, own=mlp: runs.update([role] * (part is own)))
    return runs


class Echo:
    def reset(self, **_):
        return None

    def step(self, text):
        return "a", len(text) % 3, True


def on_text(model, processor, **options):
    """A run that stands ready for a picture in a reply."""
    processor.tokenizer.chat_template = processor.chat_template
    given = {"environment": Echo, "train_dataset": [vision.ask("a"), vision.ask("bc")], "max_completion_length": 5}
    return vision.trainer(model=model, **{"processing_class": processor} | given | options)


def only_training(model, word):
    for name, weight in model.named_parameters():
        weight.requires_grad_(word in name)
    return model


def test_a_tower_that_trains_runs_once_in_each_pass_and_is_never_stale():
    trainer = trainer_of("qwen3_vl", beta=0.1, num_iterations=2, max_steps=4)
    ref = seeing(trainer.model, trainer)
    runs = tower_runs(trainer)
    for _ in range(2):
        runs.clear()
        assert_grpo_step(trainer, ref=ref, beta=0.1, updates=[range(12)] * 2)
        assert runs == {"policy": SHOWN * (1 + 2), "reference": SHOWN}


@pytest.mark.parametrize("trains", ["an adapter", "language_model", "projector"])
def test_a_frozen_tower_runs_once_in_a_rollout(trains):
    model = vision.model()
    given = {"peft_config": lora()} if trains == "an adapter" else {}
    options = {"beta": 0.1, "num_iterations": 2, "max_tokens_per_microbatch": 45, "gradient_checkpointing": True}
    trainer = trainer_of(model=model if given else only_training(model, trains), **given, **options)
    ref = seeing(trainer.model, trainer)
    runs = tower_runs(trainer)
    assert_grpo_step(trainer, ref=ref, beta=0.1, updates=[range(12)] * 2)
    assert runs == {"policy": SHOWN}


def test_generate_runs_a_tower_that_trains_once_for_all_siblings_and_the_update_runs_it_afresh():
    trainer = trainer_of("qwen3_vl", generation_kwargs={"no_repeat_ngram_size": 30})
    runs = tower_runs(trainer)
    assert_grpo_step(trainer)
    assert runs == {"policy": SHOWN * 2}


def test_a_drawn_mark_of_a_picture_is_a_word_in_the_update_too():
    model, processor = vision_families.built("ovis2", vision_families.OVIS2)
    trainer = trainer_of(model=model, processing_class=processor)
    rollouts = trainer.sample(ROWS[:2])
    assert any({5, 6, 7, 8, 9} & set(ids[:-1]) for _, ids, _ in plain.pairs(rollouts))
    assert trainer.update(rollouts)[GAP] < 1e-4


def test_a_frozen_tower_runs_once_on_a_lone_row_with_pictures_from_two_messages():
    trainer = trainer_of("gemma3", model=only_training(vision.model("gemma3"), "language_model"))
    policy, processor, ids = trainer._run.engine.network.policy, trainer.processing_class, ()
    for seed in range(2):
        pictures = Pictures([vision.picture(seed)], processor.boi_token)
        ids += (*pictures.marked(pictures.processed(processor)["input_ids"][0].tolist(), {vision.PLACEHOLDER}), 20)
    runs = tower_runs(trainer)
    first, second = (policy.hidden(Inputs.padded([Reading(ids, [len(ids) - 1])], policy.device)) for _ in range(2))
    assert torch.equal(first, second) and runs == {"policy": 1}


@pytest.mark.parametrize("options", [{}, {"generation_kwargs": {"no_repeat_ngram_size": 30}}])
def test_only_the_hidden_states_that_are_read_are_kept(options):
    trainer = trainer_of(peft_config=lora(), **options)
    sight = trainer._run.engine.network.policy.sight
    rollouts = trainer.sample(ROWS)
    assert trainer.sample(ROWS).completions  # from what is kept
    outputs = [output for record in sight.records._by_digest.values() for output in record.outputs.values()]
    assert [[torch.is_tensor(x) for x in output.hidden_states] for output in outputs] == [[False, True, False]] * SHOWN
    trainer.model.config.vision_feature_layer = -1
    with pytest.raises(TypeError, match="_NotKept"):
        trainer.update(rollouts)


def test_pixels_have_the_towers_type():
    model, seen = vision.model(), set()
    model.model.language_model.bfloat16()
    model.lm_head.bfloat16()
    trainer = trainer_of(model=model)
    model.model.vision_tower.register_forward_pre_hook(lambda _, given: seen.add(given[0].dtype))
    trainer.update(trainer.sample(ROWS))
    assert seen == {torch.float32}


def test_two_questions_about_one_picture_share_it_and_two_pictures_share_nothing():
    trainer = trainer_of("gemma3", temperature=0.5)
    runs = tower_runs(trainer)
    rows = [vision.ask(words, images=[vision.picture(seed)]) for seed, words in ((0, "a"), (0, "b"), (1, "a"))]
    start = copy.deepcopy(trainer.model)
    rollouts = trainer.sample(rows)
    assert runs == {"policy": 2}
    for number, (prompt, completion, _) in enumerate(plain.pairs(rollouts)):
        expected = plain.logprobs(seeing(start, trainer, [rows[number // 4]]), prompt, completion, 0.5)
        torch.testing.assert_close(torch.tensor(rollouts.completions[number].logprobs), expected, atol=1e-4, rtol=0)
    trainer.update(rollouts)
    assert runs == {"policy": 4}


def test_a_frozen_towers_outputs_go_with_their_rollout():
    rows = [vision.ask("what?", images=[vision.picture(seed)]) for seed in range(12)]
    sizes = []

    def note(**_):
        gc.collect()
        sizes.append(records.size)

    trainer = trainer_of(peft_config=lora(), train_dataset=rows, max_steps=3, callbacks=[tiny.on("on_step_end", note)])
    records = trainer._run.engine.network.policy.sight.records
    assert records.size == 0
    trainer.train()
    assert sizes == [sizes[0]] * 3 and sizes[0] > 0


@pytest.mark.parametrize("edit", [lambda x: x.mul_(1.5), torch.Tensor.neg_, lambda x: x[1, 2].add_(0.5)])
def test_an_edit_of_a_frozen_tower_is_seen(edit):
    trainer = trainer_of(peft_config=lora())
    rollouts = trainer.sample(ROWS)
    rewards = trainer.score(rollouts)
    edit(trainer.model.model.model.vision_tower.get_parameter("encoder.layers.0.mlp.fc1.weight").data)
    start = seeing(trainer.model, trainer)
    trainer.update(rollouts)
    plain.assert_same_update(
        start.inner, trainer.model, plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4)).inner
    )


def test_a_frozen_tower_with_dropout_runs_afresh_when_that_is_on():
    model = vision.model()
    model.model.vision_tower.encoder.layers[0].self_attn.dropout = 0.5
    for disabled, expected in ((True, SHOWN), (False, 2 * SHOWN)):
        trainer = trainer_of(model=copy.deepcopy(model), peft_config=lora(), disable_dropout=disabled)
        runs = tower_runs(trainer)
        assert (trainer.update(trainer.sample(ROWS))[GAP] < 1e-4) == disabled
        assert runs == {"policy": expected}


@pytest.mark.parametrize("modules", ["all-linear", r".*vision_tower.*\.fc1"])
def test_an_adapter_on_the_tower_trains(modules, tmp_path):
    options = {"model": vision.saved(tmp_path), "max_tokens_per_microbatch": 30}
    trainer = trainer_of(peft_config=lora(modules), **options)
    assert any("vision_tower" in name for name in trainer._run.engine.trained)
    assert_grpo_step(trainer)


def test_a_large_tower_that_trains_is_checkpointed_by_default(monkeypatch):
    def checkpoints(**options):
        return trainer_of(**options)._run.learner.checkpointing is not None

    assert not checkpoints()
    monkeypatch.setattr(towers, "_LARGE", 1000)
    assert checkpoints() and not checkpoints(peft_config=lora()) and not checkpoints(gradient_checkpointing=False)


def test_rloo_with_a_reference_of_its_own():
    model = vision.model("gemma3")
    ref = tiny.nudged(model)
    trainer = trainer_of("gemma3", "rloo", model=model, ref_model=copy.deepcopy(ref), beta=0.3)
    start, rollouts, rewards = one_rollout(trainer)
    expected, _ = plain_algorithms.rloo(start, seeing(ref, trainer), rollouts, rewards, beta=0.3)
    plain_sight.assert_same_update(start.inner, model, expected.inner)


@pytest.mark.parametrize(("family", "has_critic"), [("qwen3_5", False), ("gemma3", True)])
def test_ppo(family, has_critic):
    model = vision.model(family)
    ref = tiny.nudged(model)
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    critic = (
        tiny.nudged(transformers.AutoModelForSequenceClassification.from_config(config), 0.1) if has_critic else None
    )
    options = {"gamma": 0.9, "vf_coef": 0.5, "cliprange_value": 0.05, "num_ppo_epochs": 2}
    trainer = trainer_of(family, "ppo", model=model, ref_model=copy.deepcopy(ref), value_model=critic, **options)
    if critic is None:
        head = trainer._run.engine.network.value_head
        torch.nn.init.normal_(head.weight, std=0.1)
    first = seeing(critic.eval(), trainer) if has_critic else copy.deepcopy(head)
    start, rollouts, rewards = one_rollout(trainer)
    policy, value = plain_algorithms.ppo(start, first, seeing(ref, trainer), rollouts, rewards, **options)
    plain_sight.assert_same_update(start.inner, model, policy.inner, 1e-3)
    if has_critic:
        plain_sight.assert_same_update(first.inner, critic, value.inner, 1e-3)
    else:
        plain.assert_same_update(first, head, value, 1e-3)


def test_the_reference_follows_the_tower_too():
    trainer = trainer_of(beta=0.5, sync_ref_model=True, ref_model_sync_steps=1, ref_model_mixup_alpha=0.5)
    ref = seeing(trainer.model, trainer)
    one_rollout(trainer)
    with torch.no_grad():
        for weight, new in zip(ref.parameters(), trainer.model.parameters(), strict=True):
            weight.lerp_(new, 0.5)
    assert_grpo_step(trainer, ref=ref, beta=0.5)


def test_a_weight_with_no_gradient_neither_decays_nor_goes_on_by_momentum():
    """As in torch. LLaVA reads its tower's last layer but one, and the second step has no picture."""
    trainer = vision.trainer(train_dataset=ROWS, weight_decay=0.5, max_completion_length=5, max_steps=3)

    def moved_by(rows):
        before = tiny.weights(trainer.model)
        trainer.update(trainer.sample(rows))
        return {name for name, weight in tiny.weights(trainer.model).items() if not weight.equal(before[name])}

    with_pictures = moved_by(ROWS)
    assert "model.vision_tower.encoder.layers.0.mlp.fc1.weight" in with_pictures
    assert not any("vision_tower.encoder.layers.1" in name for name in with_pictures)
    assert moved_by(ROWS[2:] * 3) == {name for name in with_pictures if "language_model" in name or "lm_head" in name}


def test_a_run_that_gets_no_picture_is_one_on_text():
    ends = []
    for stands_ready in (True, False):
        model, processor = vision.built("gemma3")
        given = processor if stands_ready else processor.tokenizer
        trainer = on_text(model, processor, processing_class=given, weight_decay=0.5, adam_epsilon=0.01)
        assert bool(trainer._run.engine.network.policy.sight) == stands_ready
        trainer.train()
        ends.append(model)
    plain_sight.assert_same_update(vision.model("gemma3"), *ends)


def test_a_model_that_cannot_see_is_refused_only_once_a_reply_has_a_picture():
    class Showing(Echo):
        def step(self, text):
            return [{"type": "image", "image": vision.picture()}], len(text) % 3, False

    ref = {"ref_model": tiny.model(vocab_size=vision.model().config.text_config.vocab_size), "beta": 0.1}
    on_text(*vision.built(), max_steps=1, **ref).train()
    trainer = on_text(*vision.built(), environment=Showing, max_completion_length=40, max_turn_length=3, **ref)
    with pytest.raises(UsageError, match="ref_model, LlamaForCausalLM, has no vision tower"):
        trainer.train()


def test_a_balance_loss_counts_the_tokens_of_pictures():
    model, processor = vision_families.built("qwen3_vl_moe")
    model.config.text_config.output_router_logits = False
    results = []
    for options in ({}, {"max_tokens_per_microbatch": 25}):
        trainer = trainer_of(
            model=copy.deepcopy(model), processing_class=processor, router_aux_loss_coef=2.0, **options
        )
        rollouts = trainer.sample(ROWS)
        results.append((trainer.update(rollouts)["aux_loss"], trainer.model))
    start = seeing(model, trainer)
    logits = []
    for layer in start.inner.model.language_model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, out: logits.append(out[0]))
    for prompt, completion, _ in plain.pairs(rollouts):
        start(torch.tensor([prompt + completion]))
    shares = torch.cat(logits).softmax(-1).detach()
    load = torch.zeros_like(shares).scatter_(1, shares.topk(2).indices, 1).mean(0)
    assert [loss for loss, _ in results] == pytest.approx([float(4 * load @ shares.mean(0))] * 2, rel=1e-4)
    plain_sight.assert_same_update(model, results[0][1], results[1][1])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"bf16": True}, {"bf16": True, "peft_config": lora(), "beta": 0.1}])
def test_bf16_is_close(options):
    trainer = trainer_of("qwen3_vl", **options)
    start = seeing(trainer.model, trainer)
    runs = tower_runs(trainer)
    rollouts = trainer.sample(ROWS)
    rewards = trainer.score(rollouts)
    trainer.update(rollouts)
    expected = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4))
    plain_sight.assert_same_update(start.inner, trainer.model, expected.inner, 0.15)
    assert runs == {"policy": SHOWN if "beta" in options else 2 * SHOWN}


def test_a_model_that_treats_pictures_in_an_unknown_way_runs_its_own_forward():
    class Brightening(transformers.LlavaModel):
        """With a picture, it changes the words too. Not those that it draws, as `generate` gives it no picture then."""

        prompts = ()  # for the plain loop, which has to be told where the drawn words begin

        def forward(self, input_ids=None, pixel_values=None, **others):
            hook = self.language_model.register_forward_pre_hook(
                lambda _, args, given: (args, given | {"inputs_embeds": given["inputs_embeds"] + brightness}),
                with_kwargs=True,
                prepend=True,
            )
            sees = pixel_values is not None or bool(others.get("mm_encoder_outputs"))  # which `generate` makes first
            brightness = 0.5 * sees * (input_ids > vision.PLACEHOLDER)[..., None]
            for prompt in self.prompts:
                if torch.equal(prompt, input_ids[:, : prompt.shape[1]]):
                    brightness[:, prompt.shape[1] :] = 0
            with hook:
                return super().forward(input_ids=input_ids, pixel_values=pixel_values, **others)

    model = vision.model()
    model.model.__class__ = Brightening
    trainer = trainer_of(model=model, temperature=3.0, max_completion_length=20)
    lacks = trainer._run.engine.network.policy.lacks
    assert lacks[Capability.SHARED_PREFIXES].startswith("with pictures") and Capability.TILED_HEAD not in lacks
    start = seeing(model, trainer)
    start.inner.model.prompts = [prompt["input_ids"] for prompt in start.prompts]
    rollouts = trainer.sample(ROWS)
    rewards = trainer.score(rollouts)
    assert trainer.update(rollouts)[GAP] < 1e-4
    assert any(vision.PLACEHOLDER in row.ids[:-1] for row in rollouts.completions[:8])
    expected = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4), temperature=3.0)
    plain_sight.assert_same_update(start.inner, model, expected.inner)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "mllama"])
def test_pictures_that_the_processor_saw_apart_are_as_if_it_had_seen_them_together(family):
    """As those of replies are. The first comes again at the end."""
    model, processor = vision_families.built(family)
    trainer = trainer_of(model=model, processing_class=processor)
    first, second = vision.picture(0, 40, 16), vision.picture(1, 24, 32)
    whole = plain_sight.processed(processor, [vision.user("a", first, "b", second, "cc", first, "d")])
    encoder = trainer._builder.datasets.encoder.pictures
    alone = (encoder.encode(encoder.slot, [image], "A reply") for image in (first, second, first))
    tokens = (token for ids in alone for token in ids if isinstance(token, PictureToken))
    ids = tuple(next(tokens) if token == vision.PLACEHOLDER else token for token in whole["input_ids"][0].tolist())
    network = trainer._run.engine.network
    with torch.no_grad(), network.running():
        logits = network.logits(network.policy.inputs([Reading(ids, range(len(ids)))]))
    torch.testing.assert_close(logits, model(**whole).logits[0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_run_of_the_language_model_alone_resumes_where_a_reply_may_have_a_picture(tmp_path):
    """The first release loaded such a checkpoint without its tower."""
    model = vision.model("qwen3_5")
    folder = tmp_path / "model"
    model.save_pretrained(folder)
    words = vision.processor("qwen3_5")
    words.tokenizer.chat_template = words.chat_template

    def train(name, model, processor, stop):
        options = {"environment": Echo, "train_dataset": [vision.ask("a"), vision.ask("bc")], "max_steps": 2}
        options |= {"model": model, "processing_class": processor, "save_strategy": "steps", "save_steps": 1}
        trainer = vision.trainer(folder=tmp_path / name, callbacks=[StopAt(stop)], **options | tiny.SGD)
        trainer.train((tmp_path / name).exists())
        return trainer

    def alone():
        return transformers.AutoModelForCausalLM.from_pretrained(folder)

    unbroken = train("whole", alone(), words.tokenizer, stop=2)
    train("parts", alone(), words.tokenizer, stop=1)
    resumed = train("parts", type(model).from_pretrained(folder), words, stop=2)
    assert resumed._run.engine.network.policy.sight
    plain.assert_same_update(*(each.model.language_model for each in (model, resumed.model)), unbroken.model.model)


@pytest.mark.slow
def test_qlora(tmp_path):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    options = {"model_init_kwargs": {"quantization_config": quantization}, "peft_config": lora(), "beta": 0.1}
    trainer = trainer_of(model=vision.saved(tmp_path), **options)
    runs = tower_runs(trainer)
    assert_grpo_step(trainer)
    assert runs == {"policy": SHOWN}


def test_a_head_that_is_not_tiled_sees_pictures():
    model = vision.model("qwen3_vl")
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.tanh())
    trainer = trainer_of("qwen3_vl", model=model)
    assert set(trainer._run.engine.network.policy.lacks) == {Capability.TILED_HEAD}
    assert_grpo_step(trainer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_whose_words_see_ahead_is_refused(dtype):
    model, processor = vision_families.built("paligemma", vision_families.PALIGEMMA)
    with pytest.raises(UsageError, match=r"PaliGemma.*its text sees the text that follows"):
        trainer_of(model=model.to(dtype), processing_class=processor, train_dataset=ROWS[:1])


def test_a_reference_must_see_and_a_critic_need_not(caplog):
    size = {"vocab_size": vision.model().config.text_config.vocab_size}
    with pytest.raises(UsageError, match="ref_model, LlamaForCausalLM, has no vision tower"):
        trainer_of(ref_model=tiny.model(**size), beta=0.1)
    critic = tiny.classifier(**size)
    options = {"gamma": 0.9, "vf_coef": 0.5, "cliprange_value": 0.05, "num_ppo_epochs": 1}
    trainer = trainer_of(kind="ppo", value_model=critic, **options)
    assert "value_model has no vision tower" in caplog.text
    first = copy.deepcopy(critic)
    start, rollouts, rewards = one_rollout(trainer)
    plain.assert_same_update(first, critic, plain_algorithms.ppo(start, first, start, rollouts, rewards, **options)[1])


def test_a_processor_that_is_not_the_models_is_refused_at_the_start():
    with pytest.raises(UsageError, match="cannot be shown this processor's pictures"):
        trainer_of("llava", processing_class=vision.processor("gemma3"))
