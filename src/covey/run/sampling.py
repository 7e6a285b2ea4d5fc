"""A run's calls to its sampler: what they count, and what they keep for the update."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from covey.report.names import IDLE
from covey.run.keeping_outputs import tokens_to_keep
from covey.run.randomness import SAMPLING
from covey.run.run import Run
from covey.trace import Group, Prompt, traces_of


@contextmanager
def generating(run: Run) -> Iterator[None]:
    """Round the calls in which the model computes. Every process must enter it."""
    desk = run.sampler.desk
    computed, waited = desk.tokens_computed, desk.seconds_waited
    with run.sampling():
        yield
    run.meter.count("tokens/computed", sum(run.world.gather(desk.tokens_computed - computed)))
    run.meter.count(IDLE, desk.seconds_waited - waited)


def count_sampled(run: Run, groups: list[Group]) -> None:
    traces = traces_of(groups)
    padded_width = max(len(group.prompt.ids) for group in groups) + max(trace.length for trace in traces) - 1
    run.meter.count("tokens/padded", len(traces) * padded_width)
    run.meter.count("tokens/sampled", sum(trace.policy_length for trace in traces))


def sample_now(run: Run, prompts: list[Prompt], group_size: int | None = None) -> list[Group]:
    """For a loop by hand."""
    group_size = group_size or run.plan.group_size
    with generating(run), keeping_outputs(run, prompts, group_size):
        groups = run.sampler.sample(prompts, group_size, key=(run.seed, SAMPLING, run.counters.draws))
    run.counters.draws += 1
    count_sampled(run, groups)
    return groups


def sample_again(run: Run) -> None:
    """Brings back the kept outputs that a failure has lost, so that the update in hand is the same to the bit."""
    assert run.experience is not None
    batch = run.experience.batch
    first_branches = [branches[0] for branches in batch.rows[:: batch.group_size]]
    prompts = [Prompt(list(branch.ids[: branch.start]), content="") for branch in first_branches]
    if run.counters.draws and run.sampler.can_repeat and _room(run, prompts, batch.group_size):
        with run.signals.interruptible(), keeping_outputs(run, prompts, batch.group_size):
            run.sampler.sample(prompts, batch.group_size, key=(run.seed, SAMPLING, run.counters.draws - 1))


def keeping_outputs(run: Run, prompts: list[Prompt], group_size: int) -> AbstractContextManager[None]:
    return run.engine.network.kept.filling(_room(run, prompts, group_size))


def _room(run: Run, prompts: list[Prompt], group_size: int) -> int:
    if run.refill_factor or run.max_staleness:  # the next update is not on the last draw alone
        return 0
    return tokens_to_keep(run.sampler, run.learner, prompts, group_size)
