"""The lines with which a run says what it is about to do."""

from covey.generate.vllm import VLLMGenerator
from covey.generate.vllm_server import ServerGenerator
from covey.models.backbone import Backbone, Batching, Capability
from covey.run.run import Run


def opening_lines(run: Run, steps: int) -> list[str]:
    network = run.engine.network
    world = run.world
    precision = str(network.compute_type).removeprefix("torch.")
    processes = f", {world.size} processes under {run.engine.name}" if world.size > 1 else ""
    sampler = run.sampler.generator
    generator = f"; sampling with {sampler.description}" if isinstance(sampler, VLLMGenerator | ServerGenerator) else ""
    lines = [
        f"Covey {run.algorithm.name.upper()} on {run.model_name or type(network.policy.model).__name__}",
        f"Device: {world.device}, {precision}{processes}",
        f"Path: {_path(network.policy)}{generator}",
        f"Batch: {run.plan}; {steps} steps, into {run.output.output_dir}",
    ]
    for name, teacher in run.measurer.teachers.by_name.items() if run.measurer.teachers else ():
        backbone = teacher.network.policy
        lacks = "".join(f"; no {lacking.value}, as {reason}" for lacking, reason in backbone.lacks.items())
        lines.append(f"{f'Teacher {name}'.strip()}: {teacher.source or type(backbone.model).__name__}{lacks}")
    if network.critic and (reason := network.critic.lacks.get(Capability.SHARED_PREFIXES)):
        lines.append(f"The critic runs on padded rows, as {reason}")
    for name, model in run.scorer.models.items():
        if reason := model.why_padded(run.scorer.runs_alone):
            lines.append(f"The reward model {name} runs on padded rows, as {reason}")
    if (batching := network.policy.batching) is not Batching.PADDED and not generator:
        lines.append(f"Sampling takes {batching.value} at a time, as `generate` goes wrong on it with more")
    balance = run.learner.balance
    if balance.declared and not balance.wanted:
        lines.append(
            f"Experts: no balance loss. router_aux_loss_coef=None adds it at the model's {balance.declared}, "
            "as TRL does by default"
        )
    return lines


def _path(policy: Backbone) -> str:
    kept = ", ".join(capability.value for capability in Capability if policy.has(capability))
    if not policy.lacks:
        return f"fast ({kept})"
    by_reason: dict[str, list[str]] = {}
    for capability in Capability:
        if not policy.has(capability):
            by_reason.setdefault(policy.lacks[capability], []).append(capability.value)
    lost = "; ".join(f"no {' or '.join(names)}, as {reason}" for reason, names in by_reason.items())
    return f"partly fast ({kept}); {lost}" if kept else f"plain; {lost}"
