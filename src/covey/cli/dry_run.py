"""`--dry_run`: all that a run does before its first update, on one group, with nothing written."""

import itertools
from typing import Any

import numpy as np
import torch

from covey.cli.footprint import can_run, table, verdict
from covey.console import show
from covey.errors import UsageError
from covey.footprint import Setup
from covey.pictures import PictureToken, has_pictures, plain_ids
from covey.rollout.rewards import Rewards
from covey.run.banner import opening_lines
from covey.run.evaluation import losses_of, sample_and_score
from covey.run.group_records import group_records
from covey.run.opening import start_schedule
from covey.run.run import Run
from covey.run.terminal import completion_rows, show_completions
from covey.trace import prompts_of

_PERCENTILES = {"shortest": 0, "median": 50, "90%": 90, "99%": 99, "longest": 100}


class _WillNotFit(Exception):
    """Ends the dry run before the model is loaded."""


def _as_text(run: Run, ids: list[int]) -> str:
    """A run of a picture's placeholders is written once, with their number."""
    pieces = []
    for is_picture, tokens in itertools.groupby(ids, lambda token: isinstance(token, PictureToken)):
        plain = plain_ids(tokens)
        pieces.append(
            f"[{len(plain)} x {run.tokenizer.decode(plain[:1])}]" if is_picture else run.tokenizer.decode(plain)
        )
    return "".join(pieces)


def dry_run(trainer_class: Any, arguments: dict[str, Any]) -> None:
    """Memory comes first, since a model that does not fit may not load."""

    class Trainer(trainer_class):
        def _before_loading(self, setup: Setup, device: torch.device) -> None:
            card = torch.cuda.get_device_name(device) if device.type == "cuda" else "a GPU as large as this machine"
            show(*table(setup, card), verdict(setup))
            if not can_run(setup):
                raise _WillNotFit

    try:
        run = Trainer(**arguments)._run
    except _WillNotFit:
        return show("The model was not loaded, so the other checks were not made. Nothing was trained.")
    _show_one_group(run)
    show("The checks passed. Nothing was trained.")


def _show_one_group(run: Run) -> None:
    stream = run.prompts
    plan = run.plan
    length = run.length
    assert stream is not None
    remaining = stream.each()
    prompts = [next(remaining)]
    lengths = stream.lengths
    if lengths is None:
        further = itertools.islice(remaining, 19 if has_pictures(prompts[0].ids) else 999)
        lengths = np.array([len(prompt.ids) for prompt in itertools.chain(prompts, further)])
    spread = ", ".join(f"{name} {np.percentile(lengths, share):.0f}" for name, share in _PERCENTILES.items())
    steps = run.total_steps()
    start_schedule(run, steps)
    asked = f"{length.per_device_train_batch_size} per device x {length.gradient_accumulation_steps} accumulated"
    asked += f" x {run.world.size} processes"
    show(
        *opening_lines(run, steps),
        f"Asked for: {f'{length.prompts_per_step} prompts per step' if length.prompts_per_step else asked}",
        f"A rollout is {plan.prompts * plan.group_size} completions of at most {run.sampler.max_tokens} tokens",
        f"Prompts: {stream.size or 'a stream'} ({stream.cut} cut, {stream.skipped} skipped)",
        f"Tokens in {len(lengths)} prompts: {spread}",
        "The first prompt, as the model will see it:",
        _as_text(run, prompts[0].ids),
    )
    groups = sample_and_score(run, prompts, plan.group_size).groups
    if (played := prompts_of(groups)[0].ids) != prompts[0].ids:
        show("As its first episode began:", _as_text(run, played))
    rewards = Rewards(groups, run.reward_rule)
    if rewards.failed.all():
        raise UsageError(f"Every episode of the first group failed: {rewards.causes[0]}")
    show_completions("Its group", completion_rows(group_records(groups, rewards, run.tokenizer)))
    metrics = rewards.metrics()
    if run.measurer.teachers:
        metrics["divergence"] = losses_of(run, groups).metrics.get("divergence", np.nan)
    show(*(f"{name}: {value:.4g}" for name, value in metrics.items()))
