"""Steps on a model built from its config and on random prompts, so that nothing is downloaded. One JSON line each.

python benchmarks/synthetic.py gpu        # a Qwen2-0.5B shape: Covey, Covey through generate(), and TRL if installed
python benchmarks/synthetic.py scaling    # ten times the prompt, the completion and the group; the matrix rate
python benchmarks/synthetic.py decode     # sampling alone, at 4, 16 and 64 rows
torchrun --nproc_per_node 2 benchmarks/synthetic.py ranks [--set '{"fsdp": true}']
"""

import argparse
import importlib
import importlib.util
import json
import random
import tempfile
import time
from typing import Any

import torch
import transformers
from limits import matrix_rate, matrix_weights, memory_rate
from tokenizers import Tokenizer, models, pre_tokenizers

NAMES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "Qwen2-0.5B": (151_936, 896, 4864, 24, 14, 2),
    "SmolLM2-135M": (49_152, 576, 1536, 30, 9, 3),
    "30M": (8192, 512, 1536, 8, 8, 4),
}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 1009) for ids in completion_ids]


def run(
    library: str, shape: str, prompts: int, prompt: int, group: int, completion: int, steps: int, **more: Any
) -> tuple[Any, float]:
    """The trainer, and its seconds per step after one warm-up. prompts: per process."""
    config = transformers.Qwen2Config(
        **dict(zip(NAMES, SHAPES[shape], strict=True)), tie_word_embeddings=True, eos_token_id=0
    )
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w0")
    transformers.set_seed(0)
    rows: Any = [
        {"prompt": " ".join(f"w{random.randrange(1, config.vocab_size)}" for _ in range(prompt))} for _ in range(64)
    ]
    if library == "trl":
        rows = importlib.import_module("datasets").Dataset.from_list(rows)
    module, clock = importlib.import_module(library), Clock()
    settings = {
        "num_generations": group,
        "max_completion_length": completion,
        "max_steps": steps + 1,
        "disable_tqdm": True,
    }
    settings |= {"per_device_train_batch_size": group, "gradient_accumulation_steps": prompts, "save_strategy": "no"}
    with tempfile.TemporaryDirectory() as folder:
        args, model = module.GRPOConfig(folder, **settings | more), transformers.Qwen2ForCausalLM(config)
        trainer = module.GRPOTrainer(model, variety, args, rows, processing_class=words, callbacks=[clock])
        trainer.train()
    return trainer, (clock.ends[-1] - clock.ends[0]) / (len(clock.ends) - 1)


def gpu(overrides: dict[str, Any]) -> None:
    entries = [("covey", {}), ("covey", {"generation_kwargs": {"min_length": 0}})]
    for library, more in entries + [("trl", {})] * bool(importlib.util.find_spec("trl")):
        torch.cuda.reset_peak_memory_stats()
        seconds = run(library, "Qwen2-0.5B", 8, 400, 8, 256, 3, **more | overrides)[1]
        figures = {"seconds_per_step": round(seconds, 2), "peak_mb": torch.cuda.max_memory_allocated() >> 20}
        print(json.dumps({"library": library, "device": torch.cuda.get_device_name()} | more | figures))


def scaling(overrides: dict[str, Any]) -> None:
    for prompt, group, completion in ((100, 4, 16), (1000, 4, 16), (100, 4, 160), (100, 40, 16)):
        trainer, seconds = run("covey", "SmolLM2-135M", 1, prompt, group, completion, 1, **overrides)
        trunk, head = matrix_weights(trainer.model)
        # Sampling is one product per weight and token, and training is three.
        work = 2 * 4 * (trunk * (prompt + group * (completion - 1)) + head * group * completion)
        rate = matrix_rate()
        figures = {
            "seconds": round(seconds, 2),
            "matrix_gflops": round(rate / 1e9),
            "share": round(work / seconds / rate, 2),
        }
        print(json.dumps({"prompt": prompt, "group": group, "completion": completion} | figures))


def decode(overrides: dict[str, Any]) -> None:
    """The limit of a decode step is the slower of reading each weight, and multiplying it by each row."""
    prompt, completion = 96, 192
    for rows in (4, 16, 64):
        trainer = run("covey", "SmolLM2-135M", 1, 4, rows, 4, 1, **overrides)[0]
        trainer.args.max_completion_length = completion
        prompts = [" ".join(["w1"] * prompt)]
        trainer.sample(prompts)  # a warm-up, as the first rollout of this length touches new memory
        start = time.perf_counter()
        rollout = trainer.sample(prompts)
        seconds = time.perf_counter() - start
        tokens = sum(len(sampled.ids) for sampled in rollout.completions)

        dtype = torch.bfloat16 if trainer.args.bf16 else torch.float32
        weights = sum(matrix_weights(trainer.model))
        multiply, read = 2 * weights / matrix_rate(dtype), weights * dtype.itemsize / memory_rate()
        least_seconds = prompt * multiply + tokens / rows * max(rows * multiply, read)
        figures = {"tokens_per_second": round(tokens / seconds, 1), "share": round(least_seconds / seconds, 2)}
        print(json.dumps({"rows": rows} | figures))


def ranks(overrides: dict[str, Any]) -> None:
    trainer, seconds = run("covey", "30M", 2, 64, 8, 32, 3, **overrides)
    from covey.parallel.shards import local

    engine = trainer._run.engine
    tensors = [getattr(p, "ds_tensor", p) for p in engine.network.parameters()]
    tensors += [p for group in engine.optimizer.param_groups for p in group["params"]]
    tensors += [x for state in engine.optimizer.state.values() for x in state.values()]
    held = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in map(local, tensors)}
    figures = {"tokens_per_second": round(2 * 8 * 32 * engine.world.size / seconds, 1)}
    if engine.world.is_main:
        print(json.dumps({"engine": engine.name, "weights_and_optimizer_mb": sum(held.values()) >> 20} | figures))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["gpu", "scaling", "decode", "ranks"])
    parser.add_argument("--set", type=json.loads, default={}, help="config overrides, as JSON")
    cli = parser.parse_args()
    globals()[cli.benchmark](cli.set)
