"""`covey check`."""

import os
import tempfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import covey
from covey.cli import inputs, policy
from covey.config.algorithms import GRPOConfig
from covey.config.fields import Options, option
from covey.config.parser import ArgumentParser
from covey.config.scripts import ModelConfig
from covey.console import show
from covey.errors import TrainingError, UsageError


@dataclass(kw_only=True)
class CheckOptions(Options):
    """Those of `covey check`. Each is the trainers' option of that name."""

    use_cpu: bool = option(False, "Check the CPU, though there is a GPU.")
    bf16: bool | None = option(None, "Compute in bf16. By default on a GPU that has it.")
    fp16: bool = option(False, "Compute in fp16.")
    gradient_checkpointing: bool | None = option(None, "Recompute activations in the update that is timed.")
    trust_remote_code: bool = option(False, "Let the model run its own code.")


class Work(NamedTuple):
    """What is timed on one kind of device."""

    shape: str  # of the model, if none is named
    rows: int
    tokens: int  # in each row


WORK = {"cuda": Work("Qwen2.5-0.5B", 64, 1024), "cpu": Work("30M", 16, 128)}
_GROUP = 4


def run(command: str, words: list[str]) -> None:
    parser = ArgumentParser((ModelConfig, CheckOptions), prog="covey check", usage="%(prog)s [options]")
    model, options = parser.parse_args_and_config(words)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("It checks one device. Run it without a launcher.")
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            output_dir=folder,
            **vars(options),
            num_generations=_GROUP,
            max_steps=100,
            log_level="warning",
            optim="sgd",
            learning_rate=1e-30,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            loss_type="dapo",
            scale_rewards="none",
        )
        faults = _check(model, args, parser.from_flags | parser.from_recipe)
    if faults:
        raise TrainingError(f"{faults} of these checks failed. Please put all that it printed in a bug report.")
    show("No check failed.")


def _check(model: ModelConfig, args: GRPOConfig, named: set[str]) -> int:
    """Returns how many checks failed."""
    import torch

    from covey import trials
    from covey.check import exactness, machine
    from covey.check.paths import paths_of
    from covey.parallel.choosing import world_of

    device = world_of(args.use_cpu, args.ddp_backend, args.ddp_timeout).device
    work = WORK.get(device.type, WORK["cpu"])
    show(*machine.description(device))
    trainer = _trainer(model, args, named, work)
    network = trainer._run.engine.network
    exactness.wake_adapters(network)
    name = model.model_name_or_path or f"Random weights in the shape {work.shape}"
    precision = f"{next(network.parameters()).dtype} weights, computed in {network.compute_type}"
    show(f"{name}, on {device}, {precision.replace('torch.', '')}", "", "Speed")
    try:
        _time(trainer, network, work)
    except torch.OutOfMemoryError:
        show("  The rest does not fit this device's memory.")

    show("", "Against the model's own code, one sequence at a time")
    trainer.args.max_completion_length = 24
    gaps = exactness.gaps_of(trainer, network, trainer.sample(_prompts(network, count=2, length=40, shared=10)))
    show(*(f"  {gap.verdict:7}{gap.what}: {gap.size:.2g}, limit {gap.limit:.2g}" for gap in gaps))
    if any(gap.verdict == "unsure" for gap in gaps):
        show("  At this precision the model's own code is far from its fp32 result. Train it in fp32.")
    show("", "Fast paths")
    show(*(f"  off    {path}: {why}" if why else f"  on     {path}" for path, why in paths_of(network).items()), "")
    return sum(gap.verdict == "WRONG" for gap in gaps) + sum(map(bool, trials.outcomes.values()))


def _trainer(model: ModelConfig, args: GRPOConfig, named: set[str], work: Work) -> Any:
    import torch

    from covey.check.stand_ins import numbered_words, random_model

    policy.check(model, args, named)
    arguments = inputs.trainer_arguments(inputs.Inputs(), model, args, named)
    if model.model_name_or_path is None:
        if loading := named & {"model_revision", "attn_implementation", "load_in_4bit", "load_in_8bit"}:
            raise UsageError(f"{policy.as_flags(loading)} would do nothing without --model_name_or_path.")
        torch.manual_seed(0)
        built = random_model(work.shape).to(getattr(torch, str(model.dtype), torch.float32))
        arguments |= {"model": built, "processing_class": numbered_words(built.config.vocab_size)}
        args.model_init_kwargs = None
    arguments["reward_funcs"] = lambda completions, **_: [0.0] * len(completions)  # each update is given its own
    args.max_completion_length = work.tokens // 4
    return covey.GRPOTrainer(**arguments, train_dataset=[{"input_ids": [1]}])


def _prompts(network: Any, count: int, length: int, shared: int = 0) -> list[dict[str, list[int]]]:
    from covey.models.probe import sample_ids

    ids = list(sample_ids(network.policy, count * length))
    return [{"input_ids": ids[:shared] + ids[start + shared : start + length]} for start in range(0, len(ids), length)]


def _time(trainer: Any, network: Any, work: Work) -> None:
    from covey.check.speed import Roofline, Timing
    from covey.cpu.products import has_instructions_for
    from covey.models.backbone import Capability
    from covey.models.loading import context_of

    def tell(what: str, timing: Timing) -> None:
        share = "" if timing.share is None else f", {timing.share:.2f} of the speed that the device allows"
        show(f"  {what}: {1000 * timing.seconds:,.1f} ms{share}")

    if network.policy.device.type == "cpu" and not has_instructions_for(network.compute_type):
        return show("  Not timed, as this CPU has no instructions for that type. fp32 is far faster on it.")
    roofline = Roofline(network)
    rates = f"{roofline.matrix_rate / 1e12:.3g} TFLOP/s, and reads {roofline.memory_rate / 1e9:,.0f} GB/s"
    show(f"  The device multiplies at {rates}")
    tokens = min(work.tokens, context_of(network.policy.config) or work.tokens)
    if network.policy.has(Capability.PAGED_DECODING):
        tell(f"A decode step, {work.rows} rows of {tokens:,} tokens", roofline.decode_step(work.rows, tokens))
    trainer.args.max_completion_length = tokens // 4
    rollouts = trainer.sample(_prompts(network, work.rows // _GROUP, tokens // 2))
    roofline.update(trainer, rollouts)  # which compiles kernels
    tell(f"An update on {work.rows} completions", roofline.update(trainer, rollouts))
