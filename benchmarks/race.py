"""Times whole training steps of Covey or TRL on the same work, and prints one JSON line.

    export MALLOC_TRIM_THRESHOLD_=17179869184 MALLOC_MMAP_MAX_=0   # for both: it spares TRL page faults
    python benchmarks/race.py covey tldr abstracts.jsonl
    python benchmarks/race.py trl math gsm8k.jsonl --column question
    PYTHONPATH=.peers/trl-1.9 python benchmarks/race.py trl ppo abstracts.jsonl

The first step is a warm-up. Rewards differ inside each group, but for `sparse`, where three groups in four tie.
"""

import argparse
import dataclasses
import importlib
import json
import resource
import tempfile
import time
from typing import Any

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

from covey.data.rows import open_rows

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SMALL = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 12, "tie_word_embeddings": True}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SHAPES = {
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
    shape: str = ""  # one of SHAPES, with random weights. The model then gives only its tokenizer


WORKLOADS = {
    "tldr": Workload(lora=1, new_tokens=64, beta=0.04),
    "math": Workload(),
    "sparse": Workload(untied_every=4),
    "sentiment": Workload("grpo", "openai-community/gpt2", 0, 0, 4, 8, 24, 0.04, 32),
    "fewshot": Workload(lora=1, prompts_per_step=6, group=4, new_tokens=24, shots=4),
    "hybrid": Workload(new_tokens=64, shape="qwen3_5_text"),
    "rloo": Workload("rloo", lora=1, group=4, new_tokens=64, beta=0.05),
    "ppo": Workload("ppo", "EleutherAI/pythia-160m", 0, 0, 4, 1, 53, 0.05, 4),
}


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


def group_method(work: Workload, texts: list[str], system: str, clock: Clock, tokens: list[int]) -> tuple[dict, dict]:
    def variety(completion_ids: list[list[int]], tied: list[bool], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)) if clock.ends else 0)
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
    return settings | {"num_sample_generations": 0}, given


def race(library: str, work: Workload, rows: list[dict[str, Any]], overrides: dict[str, Any]) -> dict[str, Any]:
    system = "\n\n".join(f"{row['prompt']}\n{row['answer']}" for row in rows[: work.shots])
    texts = [row["prompt"] for row in rows[work.shots :]]
    clock, tokens, name = Clock(), [], work.algorithm.upper()
    settings, given = ppo(work, texts) if name == "PPO" else group_method(work, texts, system, clock, tokens)
    module = importlib.import_module("trl.experimental.ppo" if (library, name) == ("trl", "PPO") else library)
    settings |= {"per_device_train_batch_size": work.rows_per_batch, "save_strategy": "no", "disable_tqdm": True}
    settings["gradient_accumulation_steps"] = work.prompts_per_step * work.group // work.rows_per_batch
    if library == "trl":  # its defaults, bf16 and checkpointing, are slow or refused on a CPU
        settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    with tempfile.TemporaryDirectory() as folder:
        if work.shape:
            given["model"] = saved_at_random(work, f"{folder}/start")
        args = getattr(module, f"{name}Config")(output_dir=f"{folder}/run", report_to="none", **settings | overrides)
        adapter = LoraConfig(task_type="CAUSAL_LM") if work.lora else None
        trainer = getattr(module, f"{name}Trainer")(args=args, peft_config=adapter, callbacks=[clock], **given)
        trainer.train()
    seconds, last = clock.ends[-1] - clock.ends[0], trainer.state.log_history[-1]
    return {
        "seconds_per_step": round(seconds / (len(clock.ends) - 1), 2),
        "completion_tokens_per_second": round(sum(tokens) / seconds, 2) or None,
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    } | {key: round(last[key], 2) for key in last if key.startswith(("time/", "tokens/", "completions/mean_l"))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", choices=["covey", "trl"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("prompts", help="any file of text prompts that Covey reads")
    parser.add_argument("--column", default="prompt")
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--set", type=json.loads, default={}, help="config overrides, as JSON")
    for field in dataclasses.fields(Workload):
        parser.add_argument(f"--{field.name}", type=field.type, help="in place of the workload's")
    cli = parser.parse_args()
    changes = {name: value for name, value in vars(cli).items() if hasattr(Workload, name) and value is not None}
    chosen = dataclasses.replace(WORKLOADS[cli.workload], **changes)
    count = chosen.shots + (cli.steps + 1) * chosen.prompts_per_step
    first = open_rows(cli.prompts, prompt_column=cli.column).head(count)
    figures = race(cli.library, chosen, [row for _, row in first], cli.set)
    print(json.dumps({"library": cli.library, "workload": cli.workload} | figures))
