"""What is going wrong in a run, in plain words."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.report.findings import of_episodes, of_falls, of_rewards, of_updates
from covey.report.findings.evidence import Evidence, Finding
from covey.report.findings.history import History
from covey.report.names import changes_of_yardstick

# In the order in which they are told. A cause comes before what it explains.
_RULES = (
    of_episodes.failures,
    of_episodes.held_out_failures,
    of_rewards.no_reward,
    of_rewards.constant_reward,
    of_falls.reward_fell,
    of_falls.held_out_fell,
    of_falls.divergence_rose,
    of_updates.skips,
    of_updates.sampler,
    of_updates.staleness,
    of_updates.ratio,
    of_updates.kl,
    of_updates.entropy,
    of_episodes.cut_off,
    of_episodes.cut_off_wins,
    of_rewards.ties,
    of_episodes.idleness,
)
_EXPLAINS = {
    "no_reward": {"groups_tie"},
    "reward_constant": {"groups_tie"},
    "reward_fell": {"held_out_fell", "groups_tie"},
    "too_stale": {"ratio_far_from_one"},
    "entropy_collapsed": {"groups_tie"},
    "completions_cut_off": {"groups_tie"},
}


def diagnose(
    history: History,
    config: dict[str, Any],
    has_teacher: bool = False,
    folder: Path | None = None,
    changes: Sequence[dict[str, Any]] = (),
) -> list[Finding]:
    """The findings that hold at the end of the history. One that another explains is among that one's consequences.

    folder: the run's, in which a checkpoint to go back to is looked for. changes: as run.json lists them.
    """
    if not history.last:
        return []
    comparable_since = max((change["step"] for change in changes_of_yardstick(changes)), default=-math.inf)
    evidence = Evidence(history, config, has_teacher, folder, comparable_since)
    left = [finding for rule in _RULES if (finding := rule(evidence))]
    causes = []
    while left:
        cause, *left = left
        explained = tuple(each for each in left if each.key in _EXPLAINS.get(cause.key, ()))
        left = [each for each in left if each not in explained]
        causes.append(replace(cause, consequences=explained))
    return causes
