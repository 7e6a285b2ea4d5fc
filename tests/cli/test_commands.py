import json
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from covey.cli import demo, main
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


def test_a_dry_run_shows_its_checks_and_writes_nothing(covey, tmp_path):
    code, said = covey(f"{TRAIN} --dry_run --system_prompt be")
    assert code == 0 and not (tmp_path / "run").exists()
    for expected in (
        "<user>be<eos><user>ab<eos><assistant>",
        "8 per device x 1 accumulated",
        "shortest 8, median 10",
        "rewards/length/mean",
    ):
        assert expected in said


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
