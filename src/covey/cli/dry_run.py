"""`--dry_run`: all that a run does before its first update, on one group, with nothing written."""

import itertools
from typing import Any

import numpy as np

from covey.console import is_main_process, printable
from covey.metrics import group_records
from covey.run.evaluation import sample_and_score
from covey.run.terminal import completion_rows, show_completions
from covey.scoring.rewards import Rewards


def dry_run(trainer: Any) -> None:
    def show(*lines: str) -> None:
        if is_main_process():
            print(printable("\n".join(lines)), flush=True)

    parts, loop, args = trainer._parts, trainer._loop, trainer.args
    stream, plan = loop.stream, loop.plan
    prompts = list(itertools.islice(stream.each(), 1 if stream.size else 1000))
    lengths = stream.lengths if stream.size else [len(prompt.ids) for prompt in prompts]
    spread = zip(
        ("shortest", "median", "90%", "99%", "longest"), np.percentile(lengths, [0, 50, 90, 99, 100]), strict=True
    )
    steps = plan.total_steps(args, stream.size)
    trainer._session.schedule(steps)
    asked = f"{args.per_device_train_batch_size} per device x {args.gradient_accumulation_steps} accumulated"
    asked += f" x {parts.world.size} processes"
    show(
        *parts.opening_lines(steps),
        f"Asked for: {f'{args.prompts_per_step} prompts per step' if args.prompts_per_step else asked}",
        f"A rollout is {plan.prompts * plan.group} completions of at most {args.max_completion_length} tokens",
        f"Prompts: {stream.size or 'a stream'} ({stream.cut} cut, {stream.skipped} skipped)",
        f"Tokens in {len(lengths)} prompts: " + ", ".join(f"{name} {value:.0f}" for name, value in spread),
        "The first prompt, as the model will see it:",
        trainer.processing_class.decode(prompts[0].ids),
    )
    rollouts = sample_and_score(loop, prompts[:1], plan.group)[0]
    rewards = Rewards(rollouts, loop.rule)
    show_completions("Its group", completion_rows(group_records(rollouts, rewards)))
    show(
        *(f"{name}: {value:.4g}" for name, value in rewards.metrics().items()),
        "The checks passed. Nothing was trained.",
    )
