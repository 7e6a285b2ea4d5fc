"""Two real processes with different numbers of pictures, or none, against one process."""

import functools
import sys
import tempfile

import pytest
from peft import LoraConfig
from safetensors.torch import load_file

from tests import plain, tiny, vision, vision_families
from tests.engines.test_engines import ENGINES, accelerate, assert_succeeds, start
from tests.engines.worker import SYNC, save_each, whole_weights

pytestmark = pytest.mark.slow


def asked(words, *seeds):
    return vision.ask(words, images=[vision.picture(seed, 16 + 8 * (seed % 3)) for seed in seeds])


# By step: one process has a picture; they have one and two; neither has any.
ROWS = [asked("a", 0), asked("b"), asked("c"), asked("d", 1), asked("e", 2, 3), asked("f", 4), *map(asked, "ghi")]
SPLIT = {"max_tokens_per_microbatch": 30}
FROM_SHARDS = {"ds3_gather_for_generation": False}


def lora(modules):
    return LoraConfig(r=2, target_modules=modules, init_lora_weights=False)


def of_family(kind):
    return dict(zip(("model", "processing_class"), vision_families.built(kind), strict=True))


CASES = {
    "grpo": lambda: of_family("llava_next") | SYNC | {"max_grad_norm": 0.5},
    "grpo split": lambda: of_family("qwen3_vl") | SPLIT | {"gradient_checkpointing": True},
    "grpo frozen": lambda: of_family("idefics3") | {"peft_config": lora(r".*text_model.*\.q_proj"), "beta": 0.1},
    "grpo projector": lambda: of_family("llava") | {"peft_config": lora(r".*projector.linear_1")},
    "grpo own forward": lambda: of_family("mllama"),
    "rloo adapted": lambda: (
        of_family("qwen3_5") | FROM_SHARDS | {"peft_config": lora("all-linear"), "learning_rate": 1e-4}
    ),
    "ppo": lambda: of_family("gemma3") | {"num_ppo_epochs": 1, "learning_rate": 0.005},
}


def run_case(case, folder):
    options = {"train_dataset": ROWS, "shuffle_dataset": False, "prompts_per_step": 3, "max_steps": 3}
    options |= tiny.SGD | {"max_completion_length": 5} | CASES[case]()
    trainer = vision.trainer(kind=case.split()[0], folder=folder, **options)
    before = whole_weights(trainer)
    trainer.train()
    return before, whole_weights(trainer)


@functools.cache
def alone(case):
    with tempfile.TemporaryDirectory() as folder:
        return run_case(case, folder)


@pytest.fixture(scope="module", params=ENGINES)
def launch(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    assert_succeeds(start(accelerate(request.param), folder, module=__name__), timeout=400)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_update_of_one(launch, case):
    before, after = alone(case)
    ours = load_file(launch / case / "trained.safetensors")
    plain.assert_same_update(before, ours, after)
    if case not in ("grpo frozen", "grpo projector"):
        plain.assert_same_update({name: x for name, x in before.items() if "vis" in name}, ours, after, 1e-3)


if __name__ == "__main__":
    save_each(sys.argv[2:] or CASES, run_case, sys.argv[1])
