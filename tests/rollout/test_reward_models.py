"""However a reward model or a value model is stored or wrapped, it gives its own scores."""

import copy
import functools
import json
import math
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

from covey import UsageError
from covey.models.packed_classifier import PackedClassifier
from covey.run.banner import opening_lines
from tests import plain, tiny


def assert_scores_as(source, reference, **options):
    assert_gives_scores_of(tiny.trainer(reward_funcs=source, **options), reference)


def assert_gives_scores_of(trainer, reference):
    rollouts = trainer.sample()
    texts = [prompt.content + row.text for prompt, row in zip(rollouts.prompts, rollouts.completions, strict=True)]
    expected = [reference(input_ids=torch.tensor([tiny.tokenizer().encode(text)])).logits.item() for text in texts]
    assert trainer.score(rollouts) == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def packed(monkeypatch):
    """The rows of each pass that was a forest."""
    passes, logits = [], PackedClassifier.logits
    monkeypatch.setattr(PackedClassifier, "logits", lambda *given: passes.append(given[1]) or logits(*given))
    return passes


def saved_with_labels(folder, judge, count):
    path = Path(tiny.saved(folder, judge), "config.json")
    config = {key: value for key, value in json.loads(path.read_text()).items() if "label" not in key}
    path.write_text(json.dumps(config | ({"id2label": dict(enumerate("abc"[:count]))} if count else {})))
    return str(folder)


@pytest.mark.parametrize("count", [None, 3])
def test_the_stored_head_decides_the_label_count(count, tmp_path, said):
    folder = saved_with_labels(tmp_path, judge := tiny.classifier(), count)
    assert_scores_as(folder, judge)
    critic = tiny.trainer("ppo", value_model=folder)._run.engine.network.critic
    assert torch.equal(critic.model.score.weight, judge.score.weight) and "NO TRAINED HEAD" not in said.text


@pytest.mark.parametrize(("count", "message"), [(None, "LABEL_0, LABEL_1"), (1, "2 outputs"), (2, "labels a, b")])
@pytest.mark.parametrize("role", ["reward_model", "value_model"])
def test_a_head_of_two_outputs_is_refused_whatever_the_config_says(role, count, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        tiny.trainer("ppo", **{role: saved_with_labels(tmp_path, tiny.classifier(num_labels=2), count)})


def test_a_model_in_memory_is_asked_for_its_outputs():
    judge = tiny.classifier(num_labels=2)
    judge.score = nn.Linear(32, 1)
    assert_scores_as(judge, judge)
    judge = tiny.classifier()
    judge.score = nn.Linear(32, 2)
    with pytest.raises(UsageError, match="2 outputs"):
        (trainer := tiny.trainer(reward_funcs=judge)).score(trainer.sample())


def test_other_weights_of_a_wrong_shape_are_refused(tmp_path):
    tiny.saved(tmp_path, tiny.classifier())
    tiny.config(intermediate_size=40, num_labels=1).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"mlp.*shape"):
        tiny.trainer(reward_model=str(tmp_path))


class OwnWrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids=input_ids, attention_mask=attention_mask).logits[:, 0]


def with_lora(judge):
    return peft.get_peft_model(judge, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))


WRAPPERS = {
    "compiled": torch.compile,
    "data parallel": nn.DataParallel,
    "both": lambda judge: nn.DataParallel(torch.compile(judge)),
    "pipeline": lambda judge: transformers.pipeline(
        "text-classification", judge, tokenizer=tiny.tokenizer(), device=-1
    ),
    "own": OwnWrapper,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_model_scores_as_itself_and_is_left_as_it_was(wrap):
    judge = tiny.classifier(attention_dropout=0.5).double()
    reference = copy.deepcopy(judge)
    source = wrap(judge)
    judge.train()
    config = judge.config.to_dict()
    assert_scores_as(source, reference)
    assert all(part.training for part in judge.modules()) and judge.config.to_dict() == config
    assert all(weight.requires_grad and weight.dtype == torch.float64 for weight in judge.parameters())


def test_an_adapted_model_in_memory():
    judge = with_lora(tiny.classifier()).eval()
    assert_scores_as(torch.compile(judge), judge)


@pytest.mark.parametrize("base", [tiny.model, lambda: tiny.classifier(num_labels=3)])
def test_an_adapters_folder(base, tmp_path, said):
    options = {"num_labels": 1, "ignore_mismatched_sizes": True}
    inner = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny.saved(tmp_path / "base", base()), **options
    )
    judge = with_lora(inner).eval()
    judge.save_pretrained(folder := str(tmp_path / "adapter"))
    assert_scores_as(folder, judge)
    assert "NO TRAINED HEAD" not in said.text

    trainer = tiny.trainer("ppo", value_model=folder)
    trained = {name for name in trainer._run.engine.trained if name.startswith("critic.")}
    assert trained == {f"critic.model.{name}" for name, weight in judge.named_parameters() if weight.requires_grad}


def test_a_wrapped_reward_model_is_not_trained_as_the_critic():
    before = tiny.weights(judge := tiny.classifier())
    trainer = tiny.trainer("ppo", reward_funcs=torch.compile(judge), value_model=nn.DataParallel(judge))
    assert trainer.update(trainer.sample())["grad_norm"] > 0
    torch.testing.assert_close(tiny.weights(judge), before, atol=0, rtol=0)


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: torch.compile(module, backend="eager")])
def test_a_module_that_takes_the_completions_is_a_function(wrap):
    class Length(nn.Module):
        def __init__(self):
            super().__init__()
            self.judge = tiny.classifier()

        def forward(self, completions):
            return [len(text) for text in completions]

    trainer = tiny.trainer(reward_funcs=wrap(Length()))
    rollouts = trainer.sample()
    assert trainer.score(rollouts) == [len(row.text) for row in rollouts.completions]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt2", "gpt_neox", "qwen3_moe"])
@pytest.mark.parametrize("pad", [None, tiny.tokenizer().encode("b")[-1]], ids=["no pad id", "one that rows end in"])
def test_a_decoder_scores_a_forest_as_it_does_each_row(family, pad, packed):
    judge = tiny.classifier(family, pad_token_id=pad)
    assert_scores_as(judge, judge)
    assert packed and (pad is None or any(row[-1] == pad for rows in packed for row in rows))


def test_a_reward_model_computes_each_distinct_token_once(packed):
    class Counting(nn.Embedding):
        def forward(self, ids):
            fed.append(ids.numel())
            return super().forward(ids)

    fed, judge = [], tiny.classifier(pad_token_id=None)
    judge.model.embed_tokens.__class__ = Counting
    trainer = tiny.trainer(reward_funcs=judge, local_rollout_forward_batch_size=4)
    rollouts = trainer.sample(["cabbage " * 3, "beef " * 3])
    fed.clear()
    trainer.score(rollouts)
    assert fed == [plain.distinct_prefixes(rows) for rows in packed]
    assert [len({tuple(row[:9]) for row in rows}) for rows in packed] == [1, 1]  # a group each


def test_so_does_one_with_lora(packed):
    judge = with_lora(tiny.classifier()).eval()
    assert_scores_as(judge, judge)
    assert packed


def subclassed(judge):
    class Capped(type(judge)):
        def forward(self, *args, **keywords):
            out = super().forward(*args, **keywords)
            out.logits = out.logits.clamp(min=0)
            return out

    judge.__class__ = Capped
    return judge


def with_prefixes(judge):
    return peft.get_peft_model(judge, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)).eval()


@pytest.mark.parametrize(
    "make",
    [
        lambda: subclassed(tiny.classifier()),
        lambda: with_prefixes(tiny.classifier(pad_token_id=None)),
        lambda: tiny.classifier("bloom"),
        lambda: tiny.classifier("gemma3_text", use_bidirectional_attention=True),
    ],
)
def test_a_model_that_a_forest_could_misread_runs_its_own_forward(make, packed):
    assert_scores_as(judge := make(), judge, local_rollout_forward_batch_size=1)
    assert not packed


def test_a_soft_cap_is_applied_only_if_the_models_own_attention_does(packed):
    assert_scores_as(judge := tiny.classifier("gemma2", attn_logit_softcapping=0.5), judge)
    assert bool(packed) == (judge.config._attn_implementation == "eager")  # which depends on transformers' version
    packed.clear()
    assert_scores_as(judge := tiny.classifier(attn_logit_softcapping=0.5), judge)
    assert judge.config._attn_implementation == "sdpa" and not packed


def clip_its_class(judge, monkeypatch):
    @functools.wraps(own := type(judge).forward)
    def forward(*args, **keywords):
        out = own(*args, **keywords)
        out.logits = out.logits.clamp(min=0)
        return out

    monkeypatch.setattr(type(judge), "forward", forward)


def double_by_a_hook(judge, _):
    judge.register_forward_hook(lambda _, __, out: setattr(out, "logits", 2 * out.logits))


@pytest.mark.parametrize(
    "change", [clip_its_class, double_by_a_hook, lambda judge, _: setattr(judge.config, "is_causal", False)]
)
@pytest.mark.parametrize("is_later", [False, True], ids=["before the build", "after it"])
def test_a_change_to_the_model_is_honoured(change, is_later, monkeypatch):
    judge = tiny.classifier()
    trainer = tiny.trainer(reward_funcs=judge) if is_later else None
    change(judge, monkeypatch)
    assert_gives_scores_of(trainer or tiny.trainer(reward_funcs=judge), judge)


def test_the_trial_notices_a_clip_of_any_size(monkeypatch):
    monkeypatch.setattr("covey.models.packed_classifier._fault_of_kind", lambda _: None)
    judge = tiny.classifier()
    assert PackedClassifier(judge, None, 99).fault() is None
    judge.register_forward_hook(lambda _, __, out: setattr(out, "logits", out.logits.clamp(-1000, 1000)))
    assert "scores something other" in PackedClassifier(judge, None, 99).fault()


async def waits(completions):
    return [0.0] * len(completions)


@pytest.mark.parametrize("beside", [waits, lambda completions: waits(completions)])
def test_it_is_left_as_it_is_while_the_users_code_may_be_calling_it(beside, packed):
    trainer = tiny.trainer(reward_funcs=[tiny.classifier(), beside])
    assert len(set(trainer.score(trainer.sample()))) > 1 and not packed


def hooked(judge):
    double_by_a_hook(judge, None)
    return judge


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: [tiny.classifier()], None),
        (lambda: [subclassed(tiny.classifier())], "its code is not transformers' own"),
        (lambda: [hooked(tiny.classifier())], "it has a hook"),
        (lambda: [with_prefixes(tiny.classifier(pad_token_id=None))], "it has an adapter other than LoRA"),
        (lambda: [tiny.classifier(), waits], "the run has turns or an async reward"),
    ],
)
def test_the_opening_lines_say_why_it_runs_padded(make, reason):
    lines = opening_lines(tiny.trainer(reward_funcs=make())._run, 1)
    said = [line for line in lines if "padded" in line]
    assert said == ([f"The reward model reward_model runs on padded rows, as {reason}"] if reason else [])


def test_a_hook_that_was_taken_off_is_not_given_as_the_reason():
    judge = tiny.classifier()
    with judge.register_forward_hook(lambda *_: None):
        trainer = tiny.trainer(reward_funcs=judge)
    said = [line.partition(", as ")[2] for line in opening_lines(trainer._run, 1) if "padded" in line]
    assert said == ["it was changed after the trainer was built"]


def test_a_row_that_scores_nan_leaves_the_others_in_its_forest_their_scores(packed, monkeypatch):
    judge = tiny.classifier()
    trainer = tiny.trainer(reward_funcs=judge)
    (reward_model,) = trainer._run.scorer.models.values()
    rows = [[5, 6, 7], [5, 6, 9, 8], [5, 8, 7, 7]]
    with torch.no_grad():
        judge.get_input_embeddings().weight[9] = torch.nan
        expected = [judge(input_ids=torch.tensor([row])).logits.item() for row in rows]
    monkeypatch.setattr(reward_model, "_rows", lambda group: group)
    found = reward_model.score([rows], runs_alone=True)
    assert [math.isnan(score) for score in expected] == [False, True, False]
    assert found == pytest.approx(expected, abs=1e-5, nan_ok=True) and packed == [rows]
