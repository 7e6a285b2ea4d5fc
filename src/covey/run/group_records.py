"""Groups as completions.jsonl holds them."""

from collections.abc import Sequence
from typing import Any

from covey.learn.batch import Experience
from covey.rollout.rewards import Rewards, is_multi_turn
from covey.run.episode_records import episode_record
from covey.run.transcripts import pictures_of
from covey.trace import ScoredGroup

LOGGED_GROUPS = 4
LOGGED_COMPLETIONS = 16


def group_records(
    groups: Sequence[ScoredGroup],
    rewards: Rewards,
    tokenizer: Any,
    experience: Experience | None = None,
    every: bool = False,
) -> list[dict[str, Any]]:
    """The first few groups, or every one, as completions.jsonl holds them, but with their `pictures` whole."""
    group_size = len(groups[0].traces)

    def advantage(row: int) -> float | None:
        if experience is None or rewards.causes[row] is not None or rewards.rule.is_only_logged:
            return None
        return float(experience.advantages[row].sum() / experience.batch.mask[row].sum().clamp(min=1))

    def completion(place: int, sibling: int) -> dict[str, Any]:
        trace = groups[place].traces[sibling]
        row = place * group_size + sibling
        record = {
            "text": trace.text,
            "reward": float(rewards.totals[place, sibling]),
            "rewards": {name: float(x[place, sibling, 0]) for name, x in rewards.by_function.items()},
            "advantage": advantage(row),
            "finished": trace.finished,
            "extra": dict(groups[place].scores[sibling].extra),
        }
        if trace.content not in (None, groups[place].prompt.content):
            record |= _prompt_record(trace.content)
        if is_multi_turn(trace):
            record |= episode_record(trace, tokenizer)
        if rewards.causes[row] is not None:
            record["failure"] = rewards.causes[row]
        return record

    siblings = range(group_size if every else min(group_size, LOGGED_COMPLETIONS))
    return [
        _prompt_record(group.prompt.content) | {"completions": [completion(place, sibling) for sibling in siblings]}
        for place, group in enumerate(groups if every else groups[: logged_groups(group_size)])
    ]


def logged_groups(group_size: int) -> int:
    return max(LOGGED_GROUPS, 8 // group_size)


def _prompt_record(content: Any) -> dict[str, Any]:
    return {"prompt": content} | pictures_of(content)
