"""Each update is held to `tests/plain_distillation.py`."""

import contextlib
import copy
import dataclasses
import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import covey
from covey import DistillationConfig, UsageError
from covey.cli import main
from covey.models.backbone import Capability
from covey.run import evaluation
from covey.run.callbacks import best_metric_of
from tests import plain, plain_balance, plain_distillation, tiny
from tests.engines.mock_vllm import MockServer
from tests.rollout import test_tool_updates as tools
from tests.run.released import ThreeTurns
from tests.run.test_resume import StopAt

MIXED = {"reward_funcs": tiny.count_a, "reward_coef": 0.5, "num_generations": 4, "per_device_train_batch_size": 12}
ROUTED = [row | {"teacher_id": "ab"[place % 3 == 0]} for place, row in enumerate(tiny.rows())]


def two_teachers():
    return {"a": tiny.teacher(), "b": tiny.teacher("gemma2", seed=8, vocab_size=16)}


def check_update(trainer, teachers, tolerance=1e-4):
    args = trainer.args
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    advantages = args.reward_coef and plain.grpo_advantages(trainer.score(rollouts), args.num_generations)
    metrics = trainer.update(rollouts)
    settings = args.reward_coef, args.num_iterations, args.beta, args.temperature
    expected, loss = plain_distillation.step(start, teachers, rollouts, advantages, *settings)
    plain.assert_same_update(start, trainer.model, expected, tolerance)
    if args.num_iterations == 1:
        assert metrics["loss"] == pytest.approx(loss, rel=tolerance)
    return plain_distillation.divergences(start, teachers, rollouts, args.beta, args.temperature), rollouts, metrics


def adapted_head(make):
    """So that it has no tiled head."""
    model = make()
    model.lm_head.register_forward_hook(lambda _, __, out: out.flip(-1))
    return model


CASES = {
    "reverse KL": dict,
    "forward KL, split": lambda: {"beta": 0.0, "max_tokens_per_microbatch": 20, "gradient_checkpointing": True},
    "JSD, capped and scaled": lambda: {
        "beta": 0.3,
        "temperature": 0.7,
        "model": tiny.model("granite"),
        "teacher_model": tiny.teacher("gemma2"),
    },
    "a longer teacher's head": lambda: {
        "model": tiny.model("phi"),
        "teacher_model": tiny.teacher("phi", vocab_size=19),
    },
    "a longer student's head": lambda: MIXED | {"model": tiny.model(vocab_size=15)},
    "a teacher on padded rows": lambda: {"teacher_model": tiny.teacher("bloom"), "num_generations": 2},
    "no tiled heads": lambda: MIXED | {"model": adapted_head(tiny.model), "teacher_model": adapted_head(tiny.teacher)},
    "a recurrent teacher": lambda: {"teacher_model": tiny.teacher("mamba"), "num_generations": 2},
    "a teacher with an adapter": lambda: {
        "teacher_model": get_peft_model(tiny.teacher(), LoraConfig(init_lora_weights=False))
    },
    "LoRA": lambda: {"peft_config": LoraConfig(target_modules="all-linear", lora_alpha=32)},
    "a reward, off policy": lambda: MIXED | {"beta": 0.5, "num_iterations": 3, "reward_coef": 2.0},
    "a reward, by an objective": lambda: MIXED | {"objective": lambda ratio, advantages: -ratio * advantages},
    "a reward that ties": lambda: MIXED | {"reward_funcs": lambda completions: [1.0] * len(completions)},
    "a reward that is only logged": lambda: MIXED | {"reward_coef": 0.0},
    "an environment": lambda: {"environment": ThreeTurns, "max_completion_length": 24, "stop_token": "g"},
}


@pytest.mark.parametrize("case", CASES)
def test_the_update_is_the_plain_one(case):
    options = {"teacher_model": tiny.teacher()} | CASES[case]()
    rows, _, metrics = check_update(tiny.distiller(**options), options["teacher_model"])
    if "num_iterations" not in options:
        assert metrics["divergence"] == pytest.approx(torch.cat(rows).mean().item(), rel=1e-4)


def test_with_a_balance_loss():
    teacher = tiny.teacher("mixtral")
    options = {"router_aux_loss_coef": 2.0, "max_tokens_per_microbatch": 30}
    trainer = tiny.distiller(model=tiny.model("mixtral"), teacher_model=teacher, **options)
    start, expected, rollouts = copy.deepcopy(trainer.model), copy.deepcopy(trainer.model), trainer.sample()
    trainer.update(rollouts)
    balance = plain_balance.balance_loss(expected, [prompt + ids for prompt, ids, _ in plain.pairs(rollouts)])
    plain.sgd_step(
        torch.cat(plain_distillation.divergences(expected, teacher, rollouts)).mean() + 2 * balance, expected
    )
    plain.assert_same_update(start, trainer.model, expected)


def test_with_samples_from_vllm(tmp_path):
    with contextlib.closing(MockServer(tmp_path, None)) as server:
        trainer = tiny.distiller(use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url)
        assert check_update(trainer, tiny.teacher())[2]["sampling/sampling_logp_difference/max"] < 1e-4


def test_a_teacher_in_four_bits(tmp_path):
    bits = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    trainer = tiny.distiller(
        teacher_model=tiny.saved(tmp_path, tiny.teacher(hidden_size=64)), teacher_model_init_kwargs=bits
    )
    assert trainer.teacher_model.is_quantized
    check_update(trainer, trainer.teacher_model, tolerance=1e-3)
    check_update(tiny.distiller(teacher_model=trainer.teacher_model), trainer.teacher_model, tolerance=1e-3)


def test_a_tools_result_is_context_for_both_and_a_target_for_neither():
    student = tools.tool_trainer("grpo")[0]
    teacher = tiny.teacher(vocab_size=13)
    given = {"model": student.model, "processing_class": student.processing_class, "teacher_model": teacher}
    trainer = tiny.distiller(**given, tools=[tools.spell], as_chat=True, max_completion_length=40)
    _, rollouts, metrics = check_update(trainer, teacher)
    assert metrics["tools/call_frequency"] > 0 and not all(all(row.written) for row in rollouts.completions)


def test_an_environments_own_reward_is_logged_and_its_reset_gets_no_teacher_id():
    seen = []

    class Room:
        def reset(self, **row):
            seen.append(set(row))
            return "g"

        def get_reward(self):
            return len(seen)

    trainer = tiny.distiller(teacher_model=two_teachers(), train_dataset=ROUTED, environment_factory=Room)
    assert check_update(trainer, two_teachers())[2]["rewards/Room/mean"] > 0
    assert seen == [{"prompt"}] * 7


@pytest.mark.parametrize("options", [{}, MIXED | {"max_tokens_per_microbatch": 30}], ids=["alone", "with a reward"])
def test_each_row_has_its_own_teacher(options):
    trainer = tiny.distiller(teacher_model=two_teachers(), train_dataset=ROUTED, shuffle_dataset=False, **options)
    rows, rollouts, metrics = check_update(trainer, two_teachers())
    own = torch.cat([row for row, x in zip(rows, rollouts.prompts, strict=True) if x.columns["teacher_id"] == "b"])
    assert metrics["teacher/b/jsd"] == pytest.approx(own.mean().item(), rel=1e-4)
    assert metrics["teacher/b/token_frac"] == pytest.approx(len(own) / sum(map(len, rows)))
    assert list(trainer.teacher_models) == ["a", "b"]
    assert math.isnan(trainer.update(trainer.sample(ROUTED[:1]))["teacher/a/jsd"])


@pytest.mark.parametrize("wrong", [{"teacher_id": "c"}, {}])
@pytest.mark.parametrize("name", ["train_dataset", "eval_dataset"])
def test_a_wrong_teacher_id_is_an_early_error_with_its_row(name, wrong):
    datasets = {"train_dataset": ROUTED} | {name: [*ROUTED[:2], {"prompt": "a"} | wrong]}
    with pytest.raises(UsageError, match=rf"{name}, row 3 .*teacher_id.*\['a', 'b'\]"):
        tiny.distiller(teacher_model=two_teachers(), **datasets)


def test_the_teacher_shares_prefixes_and_keeps_nothing_for_a_backward_pass():
    teacher, fed = tiny.teacher(), []
    trainer = tiny.distiller(teacher_model=teacher, num_generations=4, per_device_train_batch_size=12)
    layer = trainer.teacher_model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda _, inputs, out: fed.append((out.shape[:2], out.requires_grad)))
    trainer.update(rollouts := trainer.sample())
    sequences = [prompt + ids[:-1] for prompt, ids, _ in plain.pairs(rollouts)]
    assert fed == [((1, plain.distinct_prefixes(sequences)), False)]


def test_a_users_teacher_is_left_as_it_was_and_not_copied():
    teacher = tiny.teacher(attention_dropout=0.5).train()
    before = tiny.weights(teacher)
    trainer = tiny.distiller(teacher_model=teacher, disable_dropout=False)
    check_update(trainer, copy.deepcopy(teacher).eval())
    torch.testing.assert_close(tiny.weights(teacher), before, atol=0, rtol=0)
    assert teacher.training and all(x.requires_grad and x.grad is None for x in teacher.parameters())
    assert trainer.teacher_model.lm_head.weight.data_ptr() == teacher.lm_head.weight.data_ptr()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_teacher_is_held_in_bf16_only_where_that_loses_nothing(stored, tmp_path):
    teacher = tiny.teacher().to(stored)
    trainer = tiny.distiller(teacher_model=None, teacher_model_name_or_path=tiny.saved(tmp_path, teacher))
    assert trainer.teacher_model.model.layers[0].mlp.up_proj.weight.dtype == stored
    exact = tiny.teacher()
    exact.load_state_dict(teacher.state_dict())
    check_update(trainer, exact)


def test_under_autocast_a_teacher_is_held_in_half_precision(tmp_path):
    trainer = tiny.distiller(teacher_model=tiny.saved(tmp_path, tiny.teacher()), bf16=True)
    assert trainer.teacher_model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    check_update(trainer, tiny.teacher(), tolerance=0.1)


def test_each_teacher_gets_its_own_options_for_loading(tmp_path):
    names = {key: tiny.saved(tmp_path / key, teacher) for key, teacher in two_teachers().items()}
    options = json.dumps({"b": {"dtype": "bfloat16"}})
    trainer = tiny.distiller(teacher_model=names, train_dataset=ROUTED, teacher_model_init_kwargs=options)
    assert [each.lm_head.weight.dtype for each in trainer.teacher_models.values()] == [torch.float32, torch.bfloat16]
    assert math.isfinite(trainer.update(trainer.sample())["grad_norm"])


def test_the_revision_reaches_each_of_the_teachers_files(tmp_path, monkeypatch):
    asked = []
    folder = tiny.saved(tmp_path, tiny.teacher())
    for kind in (transformers.AutoConfig, transformers.AutoTokenizer, transformers.LlamaForCausalLM):

        def load(name, *args, kind=kind, own=kind.from_pretrained, **options):
            asked.append((kind.__name__, options.get("revision")))
            return own(name, *args, **options)

        monkeypatch.setattr(kind, "from_pretrained", load)
    tiny.distiller(teacher_model=folder, teacher_model_revision="v2")
    assert set(asked) == {("AutoConfig", "v2"), ("AutoTokenizer", "v2"), ("LlamaForCausalLM", "v2")}


def test_a_shorter_context_bounds_the_rows(said):
    teacher = tiny.teacher("gpt2", max_position_embeddings=12)
    _, rollouts, _ = check_update(tiny.distiller(teacher_model=teacher), teacher)
    assert max(len(prompt) + len(ids) for prompt, ids, _ in plain.pairs(rollouts)) == 12
    assert "context of the teacher is shorter" in said.text


@pytest.mark.parametrize(
    ("letters", "fault"),
    [("abcdegf ", "2 ids: 9 is 'f' to the student and 'g'"), ("abcdefg h", "12 is no token to the student")],
)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_tokenizer_that_disagrees_on_any_id_is_refused(letters, fault, is_loaded, tmp_path):
    folder = tiny.saved(tmp_path, tiny.teacher(vocab_size=16), tiny.tokenizer(letters))
    with pytest.raises(UsageError, match=fault):
        tiny.distiller(teacher_model=type(tiny.teacher()).from_pretrained(folder) if is_loaded else folder)


def test_a_folder_with_no_tokenizer_is_taken_on_trust_aloud(tmp_path, said):
    tiny.teacher().save_pretrained(tmp_path)
    tiny.distiller(teacher_model=tmp_path)
    assert "No tokenizer came with the teacher" in said.text


@pytest.mark.parametrize("size", [12, 20])
def test_a_token_that_only_the_teachers_tokenizer_adds_is_no_conflict(size, tmp_path):
    teacher = tiny.teacher("qwen2", vocab_size=size)
    folder = tiny.saved(tmp_path, teacher)
    assert len(transformers.AutoTokenizer.from_pretrained(folder)) > len(tiny.tokenizer())
    check_update(tiny.distiller(teacher_model=folder), teacher)


def test_a_token_that_the_user_adds_needs_a_teacher_resized_for_it(tmp_path, said):
    words = tiny.tokenizer()
    words.add_special_tokens({"pad_token": "[PAD]"})
    given = {"model": tiny.model(vocab_size=13), "processing_class": words}
    teacher = transformers.AutoModelForCausalLM.from_pretrained(tiny.saved(tmp_path / "a", tiny.teacher()))
    for unfit in teacher, tiny.saved(tmp_path / "padded", tiny.teacher(vocab_size=16)):
        with pytest.raises(UsageError, match=r"12 is '\[PAD\]' to the student"):
            tiny.distiller(teacher_model=unfit, **given)
    teacher.resize_token_embeddings(13)
    check_update(tiny.distiller(teacher_model=teacher, **given), teacher)
    assert "added tokens, such as '[PAD]'" in said.text


def test_a_folder_with_no_head_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"lm_head\.weight, so it would teach from random"):
        tiny.distiller(teacher_model=tiny.saved(tmp_path, tiny.teacher(tie_word_embeddings=False).model))


def test_a_student_that_would_teach_itself_is_refused_before_it_gets_an_adapter():
    given = itself()
    names = list(given["model"].state_dict())
    with pytest.raises(UsageError, match="Pass a copy"):
        tiny.distiller(**given, peft_config=LoraConfig())
    assert list(given["model"].state_dict()) == names and all(x.requires_grad for x in given["model"].parameters())


@pytest.mark.parametrize(("in_the_dict", "elsewhere"), [(str, int), (int, str)])
def test_ids_match_as_text(in_the_dict, elsewhere, tmp_path):
    names = {in_the_dict(key): tiny.saved(tmp_path, tiny.teacher()) for key in (0, 1)}
    rows = [{"prompt": "a", "teacher_id": elsewhere(1)}]
    options = {elsewhere(0): {"dtype": "bfloat16"}}
    trainer = tiny.distiller(teacher_model=names, train_dataset=rows, teacher_model_init_kwargs=options)
    assert trainer.teacher_models[in_the_dict(0)].lm_head.weight.dtype == torch.bfloat16
    assert trainer.update(trainer.sample())["teacher/1/token_frac"] == 1


def test_scale_rewards_may_be_a_flag():
    def update(scale):
        trainer = tiny.distiller(**MIXED, scale_rewards=scale)
        return trainer.update(trainer.sample())["grad_norm"]

    assert update(False) == update("none") != update(True)


def test_an_evaluation_in_chunks_is_a_mean_over_tokens(monkeypatch):
    trainer = tiny.distiller(teacher_model=two_teachers(), train_dataset=ROUTED, stop_token="g")
    whole = trainer.evaluate(ROUTED)
    assert whole["eval_completions/min_length"] < whole["eval_completions/max_length"]
    monkeypatch.setattr(evaluation, "_ROWS_PER_PROCESS", 2)
    assert trainer.evaluate(ROUTED) == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO", "PPO"])
def test_other_algorithms_leave_distillations_names_to_their_users(kind, tmp_path, said):
    @dataclasses.dataclass
    class Config(getattr(covey, f"{kind}Config")):
        teacher_model_name_or_path: str = "no/such"
        teacher_model_init_kwargs: str = "mine"
        reward_coef: float = 0.0

    class Trainer(getattr(covey, f"{kind}Trainer")):
        def __init__(self, reward):
            self._teacher_model = "mine"
            args = Config(str(tmp_path), max_completion_length=4, use_cpu=True)
            super().__init__(tiny.model(), reward, args, tiny.rows(), processing_class=tiny.tokenizer())
            self.reward_coef = 2.0

    trainer = Trainer(tiny.count_a)
    trainer.args.teacher_model_revision = "v2"
    assert trainer.update(trainer.sample())["grad_norm"] > 0
    assert (trainer._teacher_model, trainer.args.reward_coef) == ("mine", 0)
    assert "teacher" not in said.text and "only logged" not in said.text
    with pytest.raises(UsageError, match="There is no reward"):
        Trainer(None)


def test_a_rewards_metric_called_divergence_is_not_a_teachers(tmp_path, said):
    def reward(completion_ids, log_metric, **_):
        log_metric("divergence", 1.0)
        return tiny.count_a(completion_ids)

    trainer = tiny.trainer("grpo", tmp_path, reward_funcs=reward, max_steps=1)
    assert trainer.evaluate(tiny.rows())["eval_divergence"] == 1
    trainer.train()
    page = (tmp_path / "report.html").read_text()
    assert "held-out divergence" not in said.text and "from the teacher" not in page and "reward_coef" not in page
    for config, is_greater in (covey.GRPOConfig, True), (DistillationConfig, False):
        assert best_metric_of(config(metric_for_best_model="divergence", eval_strategy="epoch"))[1] is is_greater


def itself():
    return dict.fromkeys(("model", "teacher_model"), tiny.model())


REFUSED = {
    "Pass teacher_model": lambda: {"teacher_model": None},
    "must be a model": lambda: {"teacher_model": [tiny.teacher()]},
    "an id of its own": lambda: {"teacher_model": {1: "a", "1": "b"}},
    "vocabulary has 12 ids": lambda: {"teacher_model": tiny.teacher(vocab_size=11)},
    "would move with it": itself,
    "offloaded": lambda: {"teacher_model": tiny.teacher().to("meta")},
    "already loaded": lambda: {"teacher_model_init_kwargs": {"dtype": "bfloat16"}},
    "teacher_model_revision does not apply": lambda: {"teacher_model_revision": "v2"},
    "a dictionary for each": lambda: {"teacher_model": {"a": "x"}, "teacher_model_init_kwargs": {"dtype": "auto"}},
    "no ref_model": lambda: {"ref_model": tiny.model()},
    "distillation has none": lambda: {"sync_ref_model": True},
    "takes no kl_coef": lambda: {"kl_coef": 0.1},
    r"must lie in \[0, 1\]": lambda: {"beta": 1.5},
    "needs num_generations": lambda: {"reward_coef": 1.0},
    "There is no reward": lambda: MIXED | {"reward_funcs": None},
    "epsilon, missing_eos_penalty would do nothing": lambda: {"epsilon": 0.1, "missing_eos_penalty": 1.0},
    ": epsilon, missing_eos_penalty would": lambda: {"epsilon": 0, "missing_eos_penalty": 0.0},
    "sampling_mode would do nothing": lambda: {"vllm_importance_sampling_mode": "sequence_mask"},
    "ref_model_mixup_alpha needs a reference": lambda: MIXED | {"ref_model_mixup_alpha": 0.0},
    "no output embeddings": lambda: {"teacher_model": tiny.classifier()},
    "with its head": lambda: {"teacher_model": tiny.teacher().model},
    "set reward_coef above 0": lambda: {"objective": lambda ratio: ratio},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_refused(message):
    with pytest.raises(UsageError, match=message):
        tiny.distiller(**REFUSED[message]())


def test_later_edits():
    teacher = tiny.teacher()
    trainer = tiny.distiller(teacher_model=teacher, **MIXED | {"reward_coef": 0.0})
    assert trainer.ref_model is None
    trainer.beta, trainer.args.temperature, trainer.args.reward_coef = 0.0, 2.0, 1.0
    check_update(trainer, teacher)
    assert trainer.args.beta == 0
    trainer.teacher_models[None] = tiny.teacher()
    with pytest.raises(UsageError, match="teacher_models was changed"):
        trainer.sample()


def test_rewards_that_cannot_act_are_told_of(said):
    trainer = tiny.distiller()
    trainer.update(trainer.sample(), [1.0] * 7)
    assert "passed to update() are only logged" in said.text
    tiny.distiller(**MIXED | {"reward_funcs": lambda completions: [None] * len(completions)}).train()
    assert "Every reward in a rollout was None" in said.text


def test_a_tokenizer_that_is_assigned_later_is_checked_too(tmp_path):
    trainer = tiny.distiller(teacher_model=tiny.saved(tmp_path, tiny.teacher()))
    trainer.processing_class = tiny.tokenizer("gfedcba ")
    with pytest.raises(UsageError, match="disagree"):
        trainer.sample()


def test_evaluation_gives_the_divergence_of_its_own_samples_and_of_a_baselines():
    teacher, prompts = tiny.teacher(), tiny.rows(tiny.PROMPTS[:4])
    trainer = tiny.distiller(teacher_model=teacher, top_k=1, beta=0.5, max_tokens_per_microbatch=20)
    rows = plain_distillation.divergences(trainer.model, teacher, trainer.sample(prompts), beta=0.5)
    metrics = trainer.evaluate(prompts, compare_to=copy.deepcopy(teacher))
    assert metrics["eval_loss"] == metrics["eval_divergence"] == pytest.approx(torch.cat(rows).mean().item(), rel=1e-4)
    assert metrics["eval_baseline_divergence"] == pytest.approx(0, abs=1e-6)
    assert not [name for name in metrics if "reward" in name or "pass@" in name or "gain" in name]


def test_a_run_with_no_reward_says_nothing_of_one(tmp_path, said):
    evaluated = {"eval_dataset": tiny.rows(), "eval_strategy": "steps", "eval_steps": 6, "load_best_model_at_end": True}
    trainer = tiny.distiller(tmp_path, max_steps=12, num_generations=2, log_completions=True, **evaluated)
    trainer.train()
    history = trainer.state.log_history
    assert not [name for line in history for name in line if "reward" in name or name.startswith(("clip", "ratio"))]
    assert "reward" not in said.text.replace(str(tmp_path), "")
    assert "Step 12: divergence" in said.text and "held-out divergence" in said.text
    assert not [record for record in said.records if record.levelname == "WARNING"]
    assert trainer.state.best_metric == min(line["eval_loss"] for line in history if "eval_loss" in line)
    assert history[-1]["eval_divergence"] < history[0]["divergence"]
    assert "Held-out divergence" in (tmp_path / "report.html").read_text()
    trainer.create_model_card()
    assert "2306.13649" in (card := (tmp_path / "README.md").read_text()) and "| divergence, first" in card


def test_a_resume_inside_a_rollout_is_exact_and_notices_another_teacher(tmp_path, said):
    def make(folder, teachers, **options):
        settings = {"num_iterations": 2, "max_steps": 4, "optim": "adamw_torch", "learning_rate": 1e-3}
        return tiny.distiller(tmp_path / folder, teacher_model=teachers, train_dataset=ROUTED, **settings, **options)

    (whole := make("whole", two_teachers())).train()
    make("parts", two_teachers(), callbacks=[StopAt(1)]).train()
    checkpoint = str(tmp_path / "parts" / "checkpoint-1")
    (resumed := make("again", dict(reversed(two_teachers().items())))).train(checkpoint)
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), atol=0, rtol=0)
    assert "differs: teacher" not in said.text
    make("other", two_teachers() | {"b": tiny.nudged(two_teachers()["b"])}, beta=0.0).train(checkpoint)
    assert "differs: teacher b was" in said.text and "differs: beta was 1.0" in said.text


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.saved("student")
    for key, teacher in two_teachers().items():
        tiny.saved(key, teacher)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROUTED))
    Path("r.yaml").write_text("teacher_model_name_or_path:\n  a: a\n  b: b\nbeta: 0.5\nmax_steps: 1\n")
    command = (
        "distill --model_name_or_path student --dataset_name rows.jsonl --max_completion_length 6 --output_dir run"
    )

    def run(flags):
        return main(f"{command} {flags}".split()), "".join(capsys.readouterr())

    code, shown = run("--teacher_model_name_or_path a --dry_run")
    assert code == 0 and "Teacher: a" in shown and "teachers" in shown and "divergence: " in shown
    assert "reference" not in shown and not Path("run").exists()
    assert run("--config r.yaml --dtype float32")[0] == 0
    assert json.loads(Path("run/metrics.jsonl").read_text())["teacher/b/jsd"] > 0
    assert main(["report", "run", "--output", "run.svg"]) == 0
    assert "Give --teacher_model_name_or_path" in run("")[1]
    assert "takes no kl_coef" in run("--config r.yaml --kl_coef 0.1")[1]


def test_trls_defaults_and_import_paths():
    from covey.experimental.distillation import DistillationTrainer
    from covey.trainer.distillation_config import DistillationConfig as ByPath

    args = DistillationConfig("folder", pad_to_multiple_of="auto")
    assert (args.beta, args.learning_rate, args.max_completion_length, args.temperature) == (1, 1e-6, 512, 1)
    assert (DistillationTrainer, ByPath) == (covey.DistillationTrainer, DistillationConfig)
    assert tiny.distiller()._run.measurer.teachers.backbones[0].has(Capability.SHARED_PREFIXES)
