"""The one loop. `train()` runs it to the end, and `update()` runs it on one rollout."""

import math

from covey.run.hooks import Hooks
from covey.run.metrics import Metrics, RunningMeans
from covey.run.run import Run
from covey.run.sampling import sample_again
from covey.run.supply import Supply


def learn(run: Run, hooks: Hooks, supply: Supply, last_step: float = math.inf) -> Metrics:
    """Takes steps until the hooks stop it, or up to `last_step`, and returns the means of their metrics.

    A rollout may feed several steps, and a checkpoint may fall between them, so the run holds those that are left.
    """
    steps = RunningMeans()
    while run.step < last_step and not hooks.should_stop:
        hooks.before_step()
        supply.sample_ahead()  # with max_staleness, for later steps too

        if run.steps_left and run.on_policy:  # its first update was cut short
            sample_again(run)
        while not run.steps_left:
            sampled = supply.take()
            with run.meter.timing("estimate"):  # while the judges work
                batch, measured, model_metrics = sampled.measure()
            if rollout := sampled.scored():
                with run.meter.timing("estimate"):
                    experience, algorithm_metrics = run.algorithm.estimate(batch, measured, rollout.rewards)
                run.plan_steps(rollout, experience, model_metrics | algorithm_metrics)

        with run.meter.timing("update"):
            for minibatch in run.next_minibatches():
                run.count_update(run.learner.step(minibatch))

        steps.add(run.end_step())  # the learning rate, the reference and the counters move on
        hooks.after_step()  # callbacks, logs, evaluation, checkpoints, stopping
    return steps.means()
