"""Times whole training steps of Covey or TRL on the same work, and prints one JSON line.

    export MALLOC_TRIM_THRESHOLD_=17179869184 MALLOC_MMAP_MAX_=0   # for both: it spares TRL page faults
    python benchmarks/race.py covey tldr abstracts.jsonl
    python benchmarks/race.py trl math gsm8k.jsonl --column question
    python benchmarks/race.py covey distill gsm8k.jsonl --column question
    PYTHONPATH=.peers/trl-1.9 python benchmarks/race.py trl ppo abstracts.jsonl

The first step is a warm-up. Rewards differ inside each group, but for `sparse`, where three groups in four tie.

`share_of_limit` is the least time that a step's products with the weights could take, over the step's time. A prompt
counts once in each pass, attention does not count, and the machine's matrix rate is measured just after the run.
"""

import argparse
import dataclasses
import importlib
import json
import resource
import tempfile
import time
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

from covey.check.limits import matrix_rate, matrix_weights
from covey.data.rows import open_rows

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PPO_EPOCHS = 4

_SMALL = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 12, "tie_word_embeddings": True}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES = {
    "llama": _SMALL | {"max_position_embeddings": 8192},
    "qwen3_5_text": _SMALL
    | {"head_dim": 128, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "granitemoehybrid": _SMALL
    | {"layer_types": (["linear_attention"] * 5 + ["full_attention"]) * 2, "shared_intermediate_size": 1792}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 16, "mamba_d_head": 64, "mamba_d_state": 128},
    "lfm2": _SMALL | {"layer_types": ["conv", "conv", "full_attention"] * 4},
}


@dataclasses.dataclass
class Workload:
    algorithm: str = "grpo"
    model: str = SMOL
    chat: int = 1
    lora: int = 0
    prompts_per_step: int = 2
    group: int = 8
    new_tokens: int = 192
    beta: float = 0.0
    rows_per_batch: int = 8
    untied_every: int = 1
    shots: int = 0  # worked examples, from the file's `answer` column, in a system prompt that all prompts share
    joined: int = 1  # rows of the file that make one prompt
    shape: str = ""  # one of SHAPES, with random weights. The model then gives only its tokenizer
    teacher: str = ""


WORKLOADS = {
    "tldr": Workload(lora=1, new_tokens=64, beta=0.04),
    "math": Workload(),
    "sparse": Workload(untied_every=4),
    "sentiment": Workload("grpo", "openai-community/gpt2", 0, 0, 4, 8, 24, 0.04, 32),
    "fewshot": Workload(lora=1, prompts_per_step=6, group=4, new_tokens=24, shots=4),
    "hybrid": Workload(new_tokens=64, shape="qwen3_5_text"),
    "long_answers": Workload(prompts_per_step=1, group=4, new_tokens=2000, rows_per_batch=2, shape="llama"),
    "long_prompts": Workload(lora=1, prompts_per_step=1, new_tokens=16, rows_per_batch=4, joined=4),
    "rloo": Workload("rloo", lora=1, group=4, new_tokens=64, beta=0.05),
    "ppo": Workload("ppo", "EleutherAI/pythia-160m", 0, 0, 4, 1, 53, 0.05, 4),
    "distill": Workload("distillation", prompts_per_step=16, group=1, beta=1.0, teacher=LARGER_SMOL),
}


class Group(NamedTuple):
    prompt: Any
    completion_tokens: int
    tied: bool


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())


def saved_at_random(work: Workload, folder: str) -> str:
    words = AutoTokenizer.from_pretrained(work.model)
    ids = {"vocab_size": len(words), "eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(work.shape, **SHAPES[work.shape], **ids)).save_pretrained(
        folder
    )
    words.save_pretrained(folder)
    return folder


def group_method(work: Workload, texts: list[str], system: str, clock: Clock, timed: list[Group]) -> tuple[dict, dict]:
    def variety(prompts: list[Any], completion_ids: list[list[int]], tied: list[bool], **_: Any) -> list[float]:
        if clock.ends:
            for first in range(0, len(prompts), work.group):
                tokens = sum(map(len, completion_ids[first : first + work.group]))
                timed.append(Group(prompts[first], tokens, tied[first]))
        return [0.0 if tied[i] else len(set(ids)) + 0.001 * i for i, ids in enumerate(completion_ids)]

    opening = [{"role": "system", "content": system}] if system else []
    prompts = [[*opening, {"role": "user", "content": text}] if work.chat else text for text in texts]
    rows = Dataset.from_dict({"prompt": prompts, "tied": [(i + 1) % work.untied_every > 0 for i in range(len(texts))]})
    settings = {"num_generations": work.group, "max_completion_length": work.new_tokens, "beta": work.beta}
    settings |= {"max_steps": len(texts) // work.prompts_per_step, "model_init_kwargs": {"dtype": "float32"}}
    settings |= {"disable_dropout": True, "shuffle_dataset": False}
    return settings, {"model": work.model, "reward_funcs": variety, "train_dataset": rows}


def ppo(work: Workload, texts: list[str]) -> tuple[dict, dict]:
    """A reference, a separate critic and a reward model, all the policy's size."""
    words = AutoTokenizer.from_pretrained(work.model, padding_side="left")
    words.pad_token = words.pad_token or words.eos_token
    rows = Dataset.from_dict({"input_ids": words(texts)["input_ids"]})
    given = {"processing_class": words, "train_dataset": rows, "eval_dataset": rows}
    for name in ("model", "ref_model"):
        given[name] = AutoModelForCausalLM.from_pretrained(work.model, dtype="float32")
    for name in ("reward_model", "value_model"):
        given[name] = AutoModelForSequenceClassification.from_pretrained(work.model, num_labels=1, dtype="float32")
    settings = {"total_episodes": len(texts), "response_length": work.new_tokens, "kl_coef": work.beta}
    return settings | {"num_sample_generations": 0, "num_ppo_epochs": PPO_EPOCHS}, given


def distillation(work: Workload, texts: list[str]) -> tuple[dict, dict]:
    rows = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] if work.chat else text for text in texts]})
    settings = {"max_completion_length": work.new_tokens, "beta": work.beta, "logging_steps": 1}
    settings |= {"max_steps": len(texts) // work.prompts_per_step, "disable_dropout": True, "shuffle_dataset": False}
    settings |= {"model_init_kwargs": {"dtype": "float32"}, "teacher_model_init_kwargs": {"dtype": "float32"}}
    return settings, {"model": work.model, "teacher_model": work.teacher, "train_dataset": rows}


def least_distillation_flop(trainer: Any, work: Workload, completion_tokens: float) -> float:
    """Of the timed steps. The logs count each prompt's tokens in full, so the start that they share does too."""
    first, *_, last = (line["num_tokens"] for line in trainer.state.log_history if "num_tokens" in line)

    def one_pass(model: Any) -> float:
        layers, head = matrix_weights(model)
        return 2 * (layers * (last - first) + head * completion_tokens)

    return one_pass(trainer.teacher_models[None]) + one_pass(trainer.model) * (3 if work.lora else 4)


def least_flop(trainer: Any, work: Workload, group: Group) -> int:
    words = trainer.processing_class
    if work.chat:
        prompt = words.apply_chat_template(group.prompt, add_generation_prompt=True, return_dict=False)
    else:
        prompt = words.encode(group.prompt)
    layers, head = matrix_weights(trainer.model)
    one_pass = 2 * (layers * (len(prompt) + group.completion_tokens) + head * group.completion_tokens)
    sampling, reference = 1, int(work.beta > 0)
    update = 2 if work.lora else 3  # forward, the inputs' gradient, and the weights' gradient unless they are frozen
    if group.tied and not work.beta:
        update = 0
    return one_pass * (sampling + reference + update)


def least_ppo_flop(policy: Any, work: Workload, prompt: list[int]) -> int:
    layers, head = matrix_weights(policy)
    of_scorer = 2 * layers * (len(prompt) + work.new_tokens)  # one pass of the critic, or of the reward model
    of_policy = of_scorer + 2 * head * work.new_tokens
    return (2 + 3 * PPO_EPOCHS) * (of_policy + of_scorer)  # sampling, reference, values and reward come first


def race(library: str, work: Workload, rows: list[dict[str, Any]], overrides: dict[str, Any]) -> dict[str, Any]:
    system = "\n\n".join(f"{row['prompt']}\n{row['answer']}" for row in rows[: work.shots])
    parts = [row["prompt"] for row in rows[work.shots :]]
    texts = ["\n\n".join(parts[i : i + work.joined]) for i in range(0, len(parts), work.joined)]
    clock, timed, name = Clock(), [], "Distillation" if work.teacher else work.algorithm.upper()
    if work.teacher:
        settings, given = distillation(work, texts)
    else:
        settings, given = ppo(work, texts) if name == "PPO" else group_method(work, texts, system, clock, timed)
    module = importlib.import_module("trl.experimental.ppo" if (library, name) == ("trl", "PPO") else library)
    settings |= {"per_device_train_batch_size": work.rows_per_batch, "save_strategy": "no", "disable_tqdm": True}
    settings["gradient_accumulation_steps"] = work.prompts_per_step * work.group // work.rows_per_batch
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    with tempfile.TemporaryDirectory() as folder:
        if work.shape:
            given["model"] = saved_at_random(work, f"{folder}/start")
        args = getattr(module, f"{name}Config")(output_dir=f"{folder}/run", report_to="none", **settings | overrides)
        adapter = LoraConfig(task_type="CAUSAL_LM") if work.lora else None
        trainer = getattr(module, f"{name}Trainer")(args=args, peft_config=adapter, callbacks=[clock], **given)
        trainer.train()
    seconds, last = clock.ends[-1] - clock.ends[0], trainer.state.log_history[-1]
    figures = {
        "seconds_per_step": round(seconds / (len(clock.ends) - 1), 2),
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    if name == "PPO":
        prompts = list(given["train_dataset"]["input_ids"])
        flop = sum(least_ppo_flop(given["model"], work, prompt) for prompt in prompts)
        flop *= 1 - 1 / len(clock.ends)  # they are shuffled, so the warm-up counts as an average step
    elif work.teacher:  # with no reward to count them, the tokens come from each step's log
        _, *lines = (line for line in trainer.state.log_history if "completions/mean_length" in line)
        tokens = work.prompts_per_step * sum(line["completions/mean_length"] for line in lines)
        flop = least_distillation_flop(trainer, work, tokens)
        figures["completion_tokens_per_second"] = round(tokens / seconds, 2)
    else:
        flop = sum(least_flop(trainer, work, group) for group in timed)
        figures["completion_tokens_per_second"] = round(sum(group.completion_tokens for group in timed) / seconds, 2)
    rate = matrix_rate(torch.bfloat16 if args.bf16 else torch.float32)
    figures |= {"matrix_gflops": round(rate / 1e9), "share_of_limit": round(flop / rate / seconds, 3)}
    return figures | {
        key: round(last[key], 2) for key in last if key.startswith(("time/", "tokens/", "completions/mean_l"))
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", choices=["covey", "trl"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("prompts", help="any file of text prompts that Covey reads")
    parser.add_argument("--column", default="prompt")
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--set", type=json.loads, default={}, help="config overrides, as JSON")
    parser.add_argument("--bf16", action="store_true", help="bf16 compute over fp32 weights")
    for field in dataclasses.fields(Workload):
        parser.add_argument(f"--{field.name}", type=field.type, help="in place of the workload's")
    cli = parser.parse_args()
    changes = {name: value for name, value in vars(cli).items() if hasattr(Workload, name) and value is not None}
    chosen = dataclasses.replace(WORKLOADS[cli.workload], **changes)
    count = chosen.shots + (cli.steps + 1) * chosen.prompts_per_step * chosen.joined
    first = open_rows(cli.prompts, prompt_column=cli.column).head(count)
    figures = race(cli.library, chosen, [row for _, row in first], {"bf16": cli.bf16} | cli.set)
    print(json.dumps({"library": cli.library, "workload": cli.workload} | figures))
