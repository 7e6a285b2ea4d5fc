"""The calls of an episode as one trace: the tokens that are trained on, and the conversation that is scored."""

import itertools
from collections.abc import Sequence

from covey.rollout.endpoint.response import Answer
from covey.trace import Ids, Message, Segment, Turn


def transcript(answers: Sequence[Answer]) -> tuple[list[Segment], list[Turn]]:
    """The first call's context is the prompt. A later call adds its answer, and what is new in its context."""
    segments: list[Segment] = []
    turns: list[Turn] = []
    contexts: set[Ids] = set()
    length = 0
    for place, answer in enumerate(answers):
        context = answer.context.path()
        if place and context not in contexts:  # calls made side by side did not know of each other
            segments += [answer.context] if answer.context.ids else []
            length += len(answer.context.ids)
        if place:
            turns += map(Turn, _new_messages(answer.messages, answers[place - 1].messages))
        contexts.add(context)
        for choice in answer.choices:
            segments.append(choice.segment)
            length += len(choice.segment.ids)
            turns.append(Turn(choice.message, end=length, chat=answer.messages))
    return segments, turns


def _new_messages(messages: list[Message], before: list[Message]) -> list[Message]:
    """Those after the last by the assistant, and after what the call before began with too."""
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(messages, before, strict=False))))
    answered = max((place + 1 for place, each in enumerate(messages) if each["role"] == "assistant"), default=0)
    return messages[max(shared, answered) :]
