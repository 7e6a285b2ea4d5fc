"""The bytes of a trainer's real tensors, under the names that the memory formula gives them."""

import torch

from covey.footprint import footprint
from covey.parallel.shards import local
from covey.rollout.reward_model import RewardModel
from covey.wiring.footprint import planned_setup
from covey.wiring.teachers import sources_of
from tests import tiny


def setup_of(trainer):
    """As a dry run has it, from the configs alone."""
    builder = trainer._builder
    shared = builder.args, builder.given, builder.engine
    return planned_setup(*shared, builder.loader, builder.datasets, builder.run.plan, sources_of(*shared))


def predicted(trainer):
    found = footprint(setup_of(trainer))
    return found.held | {"gathered weights": found.sampling["gathered weights"]}


def real(trainer):
    """After a step. A tensor counts once, where it is first met."""
    run = trainer._run
    engine = run.engine
    network = engine.network
    met = set()

    def count(tensors):
        parts = [local(getattr(x, "ds_tensor", x)) for x in tensors if isinstance(x, torch.Tensor)]
        fresh = {part.data_ptr(): part.nbytes for part in parts if part.data_ptr() not in met}
        met.update(fresh)
        return sum(fresh.values())

    def with_scales(module):
        states = [getattr(weight, "quant_state", None) for weight in module.parameters()]
        return count([*module.parameters(), *(state.absmax for state in states if state)]) if module else 0

    rewards = [source.model for source in run.scorer.sources.values() if isinstance(source, RewardModel)]
    found = {
        "weights": with_scales(network.policy),
        "critic": with_scales(network.critic) if network.critic else 0,
        "reference": with_scales(run.reference.network) if run.reference else 0,
        "teachers": sum(map(with_scales, getattr(trainer, "teacher_models", {}).values())),
        "reward models": sum(map(with_scales, rewards)),
        "fp32 masters": count(
            (engine.partitions if hasattr(engine, "partitions") else engine.masters.weights).values()
        ),
        "optimizer": count(
            x for state in engine.optimizer.state.values() for key, x in state.items() if "map" not in key
        ),
    }
    with engine.whole() as whole:
        return found | {"gathered weights": count(whole.parameters()) if engine.shards_weights else 0}


def named(folder, built):
    """Stored in bf16, as most models are."""
    return tiny.saved(folder, built.to(torch.bfloat16))
