"""Made-up episodes, some of which have failed, and a step on them."""

import random
from dataclasses import replace
from types import SimpleNamespace

from covey.loop import learn
from covey.run.draw import Rollout
from covey.run.hooks import Hooks
from covey.run.opening import start_schedule
from covey.run.supply import Supply
from covey.trace import Prompt, ScoredGroup, Scores, Segment, Trace, Turn

PROMPT = (4, 5)
CAUSE = "the sandbox is down"


def played(*rewards, finished=True, prompt=PROMPT, ids=None):
    """(trace, scores) of an episode with a turn for each reward, by default of two tokens, and replies of one."""
    segments, turns = [Segment(prompt)], []
    for number, reward in enumerate(rewards):
        if number:
            segments.append(Segment((11,), segments[-1]))
            turns.append(Turn({"role": "user", "content": "go on"}))
        segments.append(Segment(tuple(ids[number]) if ids else (6, 7), segments[-1], by_policy=True))
        end = sum(len(segment.ids) for segment in segments[1:])
        turns.append(Turn({"role": "assistant", "content": "cd"}, reward, end))
    trace = Trace(tuple(segments[1:]), "text", finished, tuple(turns), counts={"turns/mean": len(rewards)})
    return trace, Scores({"environment": sum(rewards)})


def crashed(episode):
    """With all that it had earned."""
    return replace(episode[0], failure=CAUSE, finished=False), episode[1]


def unjudged(episode):
    return episode[0], Scores(dict.fromkeys(episode[1].rewards), failure=CAUSE)


def group(*episodes):
    traces, scores = zip(*episodes, strict=True)
    return ScoredGroup(Prompt(list(traces[0].segments[0].parent.ids), "ab"), traces, scores)


def drawn(*fates):
    """A group for each text, and in it a random episode for each letter: c crashed, j was not judged, . is sound."""
    rng = random.Random(0)

    def episode(prompt, fate):
        ids = [rng.choices(range(4, 12), k=rng.randint(1, 4)) for _ in range(rng.randint(1, 2))]
        sound = played(*(rng.random() for _ in ids), finished=rng.random() < 0.7, prompt=prompt, ids=ids)
        return {"c": crashed, "j": unjudged, ".": tuple}[fate](sound)

    return [group(*(episode((4 + place, 5, 6), fate) for fate in text)) for place, text in enumerate(fates)]


def survivors(groups):
    """Of each group, in the form that the plain loops read."""
    return [
        [
            SimpleNamespace(prompt=each.prompt, ids=trace.ids, written=trace.by_policy, trace=trace)
            for trace, scores in zip(each.traces, each.scores, strict=True)
            if not (trace.failure or scores.failure)
        ]
        for each in groups
    ]


def as_rollouts(kept):
    rows = [row for siblings in kept for row in siblings]
    return SimpleNamespace(prompts=[row.prompt for row in rows], completions=rows)


def step(trainer, groups):
    """All the updates that the groups feed. Returns their metrics."""
    run = trainer._run
    if not run.schedule.started:
        start_schedule(run, None)
    rollout = Rollout.of(groups, run.reward_rule, {})
    return learn(run, Hooks(), Supply(run, rollout), last_step=run.step + run.plan.steps_per_rollout)
