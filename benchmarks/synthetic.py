"""Steps on a model built from its config and on random prompts, so that nothing is downloaded. One JSON line each.

python benchmarks/synthetic.py gpu        # a Qwen2.5-1.5B shape: each half against the roofline, and a plain loop
python benchmarks/synthetic.py scaling    # ten times the prompt, the completion and the group; the matrix rate
python benchmarks/synthetic.py decode     # sampling alone, at 4, 16 and 64 rows
torchrun --nproc_per_node 2 benchmarks/synthetic.py ranks [--set '{"fsdp": true}']
"""

import argparse
import gc
import importlib
import importlib.util
import itertools
import json
import random
import tempfile
import time
from typing import Any, NamedTuple

import torch
import transformers

from covey.check.limits import matrix_rate, matrix_weights, memory_rate, seconds_of
from covey.check.speed import Roofline
from covey.check.stand_ins import numbered_words, random_model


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
    transformers.set_seed(0)
    model = random_model(shape)
    vocabulary = model.config.vocab_size
    words = numbered_words(vocabulary)
    rows: Any = [{"prompt": " ".join(f"w{random.randrange(1, vocabulary)}" for _ in range(prompt))} for _ in range(64)]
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
        args = module.GRPOConfig(folder, **settings | more)
        trainer = module.GRPOTrainer(model, variety, args, rows, processing_class=words, callbacks=[clock])
        trainer.train()
    return trainer, (clock.ends[-1] - clock.ends[0]) / (len(clock.ends) - 1)


class GpuWork(NamedTuple):
    shape: str = "Qwen2.5-1.5B"
    prompts: int = 32
    prompt: int = 256
    group: int = 8
    completion: int = 512
    lengths: tuple[int, ...] = (1024, 8192)  # of the rows in a decode step that is timed alone
    peers: tuple[str, ...] = ("trl",)  # each if it is installed


def gpu(overrides: dict[str, Any], work: GpuWork = GpuWork()) -> None:  # noqa: B008
    def tell(what: str, **figures: Any) -> None:
        print(json.dumps({"what": what, "device": torch.cuda.get_device_name()} | figures), flush=True)

    def release() -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    sizes = work[:5]
    trainer, seconds = run("covey", *sizes, steps=3, **overrides)
    tell("a step", seconds=round(seconds, 2), peak_mb=torch.cuda.max_memory_allocated() >> 20)
    network = trainer._run.engine.network
    roofline = Roofline(network)
    update = roofline.update(trainer, trainer.sample())
    tell("the update", seconds=round(update.seconds, 2), share=update.share, tflops=roofline.matrix_rate / 1e12)

    trainer.optimizer.state.clear()  # to make room for 60 GB of keys
    release()
    rows = work.prompts * work.group
    for tokens, siblings in itertools.product(work.lengths, (1, work.group)):
        step = roofline.decode_step(rows, tokens, siblings)
        figures = {"ms": round(1000 * step.seconds, 2), "times_the_least": round(step.seconds / step.least_seconds, 2)}
        tell("a decode step", rows=rows, tokens=tokens, siblings=siblings, **figures)
    del trainer, network, roofline
    release()

    plain_seconds = plain_loop(work)
    tell("a plain loop", seconds=round(plain_seconds, 2), times_covey=round(plain_seconds / seconds, 2))
    for peer in filter(importlib.util.find_spec, work.peers):
        release()
        their_seconds = run(peer, *sizes, steps=2, **overrides)[1]
        tell(peer, seconds=round(their_seconds, 2), times_covey=round(their_seconds / seconds, 2))


def plain_loop(work: GpuWork) -> float:
    """Seconds for a step as one would first write it: `generate` on all the rows, then a group at a time."""
    model = random_model(work.shape).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step() -> None:
        prompts = torch.randint(1, model.config.vocab_size, (work.prompts, work.prompt)).cuda()
        prompts = prompts.repeat_interleave(work.group, 0)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": work.completion, "pad_token_id": 0}
        with torch.autocast("cuda", torch.bfloat16):
            sampled = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
        for ids in sampled.split(work.group):
            completions = ids[:, work.prompt :]
            rewards = torch.tensor(variety(completions.tolist())).cuda()
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            with torch.autocast("cuda", torch.bfloat16):
                logits = model(ids[:, :-1], logits_to_keep=completions.shape[1], use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, completions[..., None])[..., 0]
            (-(advantages[:, None] * logprobs).mean() / work.prompts).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return min(seconds_of(step, model.device) for _ in range(2))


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
    trainer, seconds = run("covey", "30M", 2, 64, 8, 32, 10, **overrides)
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
