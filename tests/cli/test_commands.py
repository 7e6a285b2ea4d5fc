import json
import subprocess
import sys

import peft
import pytest
import transformers
from safetensors.torch import load_file

from covey import GRPOConfig
from covey.cli import demo, main
from covey.cli.policy import loading_options
from covey.config.scripts import ModelConfig
from covey.run.record import Record
from tests import tiny


@pytest.fixture
def covey(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.saved(tmp_path / "model")
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row | {"answer": "a"}) + "\n" for row in tiny.rows()))
    (tmp_path / "mine.py").write_text(
        "def length(completions, **_):\n    return [len(c) for c in completions]\ndef broken(**_):\n    1 / 0\n"
    )

    def run(line):
        capsys.readouterr()
        code = main(line.split())
        return code, "".join(capsys.readouterr())

    return run


BASE = "--model_name_or_path model --dataset_name prompts.jsonl --max_completion_length 6"
TRAIN = f"grpo {BASE} --reward_funcs mine.py:length --max_steps 2 --output_dir run"


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("command", ["ppo --whiten_rewards", "rloo --rloo_k 2"])
def test_the_classic_smoke_test(covey, command, tmp_path):
    code, said = covey(
        f"{command} --model_name_or_path model --sft_model_path model --reward_model_path model "
        "--dataset_name prompts.jsonl "
        "--output_dir run --learning_rate 3e-6 --per_device_train_batch_size 5 "
        "--gradient_accumulation_steps 1 --total_episodes 10 "
        "--num_ppo_epochs 1 --num_mini_batches 1 --response_length 53 --kl_coef 0.03 "
        "--local_rollout_forward_batch_size 2 "
        "--non_eos_penalty --stop_token eos"
    )
    assert code == 0 and "NO TRAINED HEAD" in said
    assert metrics(tmp_path / "run")[-1]["episode"] == (10 if "ppo" in command else 12)


def test_train_resume_evaluate_and_report(covey, tmp_path):
    (tmp_path / "r.yaml").write_text(
        "reward_funcs: [exact_match, mine.py:length]\nuse_peft: true\nlora_r: 4\nlearning_rate: 1e-2\n"
    )
    line = f"grpo {BASE} --config r.yaml --lora_r 2 --output_dir run --logging_steps 1"
    code, said = covey(f"{line} --max_steps 2")
    assert code == 0 and "reward=" in said
    assert covey(f"{line} --max_steps 3 --resume_from_checkpoint")[0] == 0
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2, 3]
    assert min(min(x.shape) for x in load_file(tmp_path / "run/adapter_model.safetensors").values()) == 2

    code, said = covey(
        f"eval {BASE} --model_name_or_path run --compare_to model --reward_funcs mine.py:length "
        "--num_generations 1 --output e.json"
    )
    found = json.loads((tmp_path / "e.json").read_text())
    assert code == 0 and found["eval_prompts"] == 7 and "eval_gain_ci_low" in found and "eval_pass@2" not in found
    assert covey("report run --output a.svg")[0] == 0 and "<svg" in (tmp_path / "a.svg").read_text()


def test_qlora(covey, tmp_path):
    tiny.saved(tmp_path / "model", tiny.model(hidden_size=64, intermediate_size=64, head_dim=32))
    code, said = covey(f"{TRAIN} --use_peft --load_in_4bit --learning_rate 0.01 --beta 0.1 --logging_steps 1")
    first, second = metrics(tmp_path / "run")
    assert code == 0 and "Path: fast" in said and first["kl"] == 0 < second["kl"]
    assert second["sampling/sampling_logp_difference/mean"] < 0.02


@pytest.fixture
def adapter(covey, tmp_path):
    tiny.saved(tmp_path / "model", tiny.model(hidden_size=64, intermediate_size=64, head_dim=32))
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    tiny.saved("adapter", peft.get_peft_model(base, config))
    return load_file("adapter/adapter_model.safetensors")


@pytest.mark.parametrize("flags", ["--load_in_4bit", "--use_peft --lora_r 4 --lora_target_modules all-linear"])
def test_an_adapter_is_trained_on(covey, adapter, flags):
    code, said = covey(f"{TRAIN} --model_name_or_path adapter --max_steps 1 --learning_rate 1e-3 {flags}")
    assert code == 0, said
    trained = load_file("run/adapter_model.safetensors")
    assert trained.keys() == adapter.keys()
    assert max((trained[name] - adapter[name]).abs().max() for name in adapter) == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use_peft --lora_r 16", "has lora_r 4, not 16"),
        ("--use_dora", "has use_dora False, not True"),
        ("--lora_target_modules q_proj", "drop --lora_target_modules"),
        ("--use_peft false", "adapter is an adapter"),
    ],
)
def test_flags_may_not_contradict_the_adapter(covey, adapter, flags, message):
    code, said = covey(f"{TRAIN} --model_name_or_path adapter {flags}")
    assert code == 2 and message in said


def test_a_quantised_adapter_is_evaluated(covey, adapter):
    code, said = covey(f"eval {BASE} --model_name_or_path adapter --load_in_4bit --reward_funcs mine.length")
    assert code == 0 and "7 prompts" in said


def test_a_recipe_of_trls_with_a_mixture_trains_and_evaluates(covey, tmp_path):
    (tmp_path / "more.jsonl").write_text('{"prompt": "fade", "level": 1}\n' * 3)
    (tmp_path / "r.yaml").write_text(
        """
        model_name_or_path: model
        datasets:
          - {path: json, data_files: prompts.jsonl, columns: [prompt]}
          - {path: json, data_files: more.jsonl, columns: [prompt]}
        test_split_size: 2
        reward_funcs: [think_format_reward, get_soft_overlong_punishment, mine.length]
        max_completion_length: 4
        use_peft: false
        lora_r: 8
        do_eval: true
        max_steps: 1
        """
    )
    code, said = covey("grpo --config r.yaml --dry_run")
    assert code == 0 and "Prompts: 8 " in said and "rewards/soft_overlong_punishment_reward/mean: 0" in said
    code, said = covey("grpo --config r.yaml --output_dir run")
    assert code == 0 and "2 prompts" in said
    code, said = covey("eval --config r.yaml")
    assert code == 0 and "2 prompts" in said and "use for them: lora_r, max_steps." in said
    code, said = covey("eval --config r.yaml --test_split_size none")
    assert code == 0 and "10 prompts" in said
    code, said = covey("grpo --config r.yaml --test_split_size none --eval_strategy steps")
    assert code == 2 and "no split 'test'" in said


@pytest.mark.parametrize("flag", ["--resume_from_checkpoint run", "--dataset_train_split train", "--lora_r 2"])
def test_eval_refuses_a_flag_that_only_training_has_a_use_for(covey, flag):
    code, said = covey(f"eval {BASE} --reward_funcs mine.length --report_to none {flag}")
    assert code == 2 and f"Only training has a use for {flag.split()[0]}." in said


def test_the_default_type_is_not_passed_on_as_a_choice_nor_seen_as_a_change():
    options = [loading_options(ModelConfig(), GRPOConfig(), named) for named in (set(), {"dtype"})]
    assert [each.get("dtype") for each in options] == [None, "float32"]
    now, released = ({"model_init_kwargs": each} for each in options)
    assert not Record({}, {}).note_changes(1, released, now)
    assert Record({}, {}).note_changes(1, released, {"model_init_kwargs": options[0] | {"dtype": "bfloat16"}})


def test_the_weights_type_may_come_from_model_init_kwargs(covey):
    assert covey(TRAIN + ' --max_steps 1 --model_init_kwargs {"torch_dtype":"bfloat16"}')[0] == 0
    assert {str(weight.dtype) for weight in load_file("run/model.safetensors").values()} == {"torch.bfloat16"}


def test_a_dry_run_shows_its_checks_and_writes_nothing(covey, tmp_path):
    code, said = covey(f"{TRAIN} --dry_run --system_prompt be")
    assert code == 0 and not (tmp_path / "run").exists()
    for expected in (
        "<user>be<eos><user>ab<eos><assistant>",
        "8 per device x 1 accumulated",
        "shortest 8, median 10",
        "rewards/length/mean",
        "Memory per process in GB",
        "It fits: the peak is",
        "The checks passed",
    ):
        assert expected in said


def test_a_dry_run_says_what_will_not_fit_before_it_loads_a_weight(covey, tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
    tiny.config(**sizes, num_key_value_heads=8, head_dim=128).save_pretrained(tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    monkeypatch.setattr("covey.wiring.footprint.card_bytes", lambda _: 80e9)
    _, said = covey(f"{TRAIN} --dry_run --bf16 --beta 0.1")
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert {"weights 27.78 27.78", "reference 13.89 13.89", "optimizer 55.57 55.57", "gradients 27.78"} <= {*lines}
    assert "147,456 bytes a token" in said and "IT WILL NOT FIT" in said and "--use_peft --dtype bfloat16" in said
    assert "The model was not loaded" in said and "Could not load" not in said
    _, said = covey(f"{TRAIN} --dry_run --bf16 --beta 0.1 --use_peft --load_in_4bit")
    assert "It fits: " in said and "weights 3.9" in " ".join(said.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lerning_rate 1", "did you mean learning_rate"),
        ("--learning_rate fast", "must be of type float"),
        ("--dataset_name absent.jsonl", "absent.jsonl"),
        ("--prompt_column question", "answer"),
        ("--model_name_or_path ./absent", "Could not load"),
        ("--reward_funcs exact_mach", "exact_match"),
        ("--reward_funcs mine.py:broken", "ZeroDivisionError"),
        ("--eval_strategy steps", "--eval_dataset_name"),
        ("--output_dir model", "already holds"),
        ("--load_in_4bit", "--use_peft"),
        ("--lora_r 16 --use_dora", "--lora_r, --use_dora would do nothing without --use_peft"),
        ("--use_peft --use_bnb_nested_quant", "without --load_in_4bit"),
        ("--model_revision v2", "model is a folder"),
        ('--dtype float16 --model_init_kwargs {"torch_dtype":"bfloat16"}', "Keep one"),
        ("--reward_model_path a --reward_model_name_or_path b", "are one option"),
        ("--dataset_train_split train[:2]", "is a single split"),
        ("--dataset_config main", "dataset_config is for a Hub dataset"),
        ("--dataset_streaming", "dataset_streaming is for a Hub dataset"),
        ("--streaming", "use --dataset_streaming"),
        ("--test_split_size 2", "test_split_size is for a mixture"),
        ('--datasets {"path":"a"}', "dataset_name or datasets"),
        ("--config absent.yaml", "Could not read"),
    ],
)
def test_a_mistake_is_one_message(covey, flags, message):
    code, said = covey(f"{TRAIN} {flags}")
    assert code != 0 and message in said.splitlines()[-1] and "Traceback" not in said


@pytest.mark.parametrize("command", ["", "grpo", "eval", "demo", "report"])
def test_help_needs_neither_torch_nor_transformers(command):
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None); from covey.cli import main; main(sys.argv[1:])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *command.split(), "--help"], capture_output=True, text=True, check=True
    )
    assert done.stdout.startswith("usage: covey")


def test_the_demos_task_and_its_run(covey, tmp_path):
    train, held_out = demo.make_prompts()
    assert not {str(row) for row in train} & {str(row) for row in held_out}
    texts = ["Oslo.", "Ivo lives in Oslo", "Oslo, with a goat", "Well, I think it is Oslo", "Rome"]
    assert demo.correct([[{"content": text}] for text in texts], ["oslo"] * 5, ["goat"] * 5) == [1, 1, 0, 0, 0]
    tiny.saved(tmp_path / "model", tiny.model(vocab_size=104, max_position_embeddings=256), tiny.text_tokenizer())
    code, said = covey("demo --model_name_or_path model --max_steps 1")
    assert (
        code == 0 and "0.00 at step 0, 0.00 at step 1" in said and (tmp_path / "runs/demo/model.safetensors").exists()
    )
