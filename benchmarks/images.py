"""Times whole GRPO steps of Covey or TRL on pictures, and prints one JSON line.

    export MALLOC_TRIM_THRESHOLD_=17179869184 MALLOC_MMAP_MAX_=0   # for both: it spares TRL page faults
    python benchmarks/images.py covey
    python benchmarks/images.py trl --steps 1

SmolVLM-256M-Instruct describes bar charts that are drawn here. A chart is one tile of 512 pixels, or 64 tokens. LoRA
is on the language model, unless `--full` trains every weight. The first step is a warm-up, and rewards differ inside
each group.
"""

import argparse
import importlib
import json
import random
import resource
import tempfile
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageColor, ImageDraw
from race import Clock
from transformers import AutoProcessor

MODEL, SIDE = "HuggingFaceTB/SmolVLM-256M-Instruct", 512
QUESTION = "Go through this chart bar by bar, and compare each with the one before it."


def chart(draw: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "ivory")
    bars = draw.randint(3, 7)
    width = SIDE // bars
    for bar in range(bars):
        box = (bar * width + 8, draw.randrange(SIDE - 40), (bar + 1) * width - 8, SIDE)
        ImageDraw.Draw(image).rectangle(box, ImageColor.getrgb(f"hsv({draw.randrange(360)},80%,80%)"))
    return image


def race(cli: argparse.Namespace) -> dict[str, Any]:
    clock, draw, timed_tokens = Clock(), random.Random(0), []

    def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
        timed_tokens.extend(map(len, completion_ids) if clock.ends else ())
        return [len(set(ids)) + 0.001 * place for place, ids in enumerate(completion_ids)]

    prompt = [{"role": "user", "content": QUESTION}]
    rows = [{"prompt": prompt, "image": chart(draw)} for _ in range((cli.steps + 1) * cli.prompts_per_step)]
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": SIDE}}
    processor = AutoProcessor.from_pretrained(MODEL, padding_side="left", **one_tile)
    adapter = None if cli.full else LoraConfig(task_type="CAUSAL_LM", target_modules=r".*text_model.*\.[qv]_proj")

    settings = {"num_generations": cli.group, "max_completion_length": cli.new_tokens, "max_steps": cli.steps + 1}
    settings |= {"per_device_train_batch_size": cli.group, "gradient_accumulation_steps": cli.prompts_per_step}
    settings |= {"model_init_kwargs": {"dtype": "float32"}, "disable_dropout": True, "shuffle_dataset": False}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    library = importlib.import_module(cli.library)
    with tempfile.TemporaryDirectory() as folder:
        trainer = library.GRPOTrainer(
            MODEL,
            variety,
            library.GRPOConfig(output_dir=folder, **settings | cli.set),
            Dataset.from_list(rows),
            processing_class=processor,
            callbacks=[clock],
            peft_config=adapter,
        )
        trainer.train()
    seconds, last = clock.ends[-1] - clock.ends[0], trainer.state.log_history[-1]
    return {
        "seconds_per_step": round(seconds / cli.steps, 2),
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "completion_tokens_per_second": round(sum(timed_tokens) / seconds, 2),
    } | {key: round(last[key], 2) for key in last if key.startswith(("time/", "tokens/"))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", choices=["covey", "trl"])
    parser.add_argument("--steps", type=int, default=2, help="timed steps")
    parser.add_argument("--prompts_per_step", type=int, default=2)
    parser.add_argument("--group", type=int, default=8)
    parser.add_argument("--new_tokens", type=int, default=32)
    parser.add_argument("--full", action="store_true", help="train every weight, the tower's too")
    parser.add_argument("--set", type=json.loads, default={}, help="config overrides, as JSON")
    cli = parser.parse_args()
    print(json.dumps({"library": cli.library, "workload": "charts"} | race(cli)))
