"""An episode as completions.jsonl holds it: its turns, where it branches, and why it ended."""

from collections.abc import Iterator
from typing import Any

from covey.generate.text import decoded
from covey.run.transcripts import calls_of, content_of, pictures_of, reasoning_of
from covey.trace import Ending, Message, Trace

Record = dict[str, Any]
_PROMPT = 0  # turns are numbered from 1


def episode_record(trace: Trace, tokenizer: Any) -> Record:
    if trace.turns and trace.turns[0].chat is not None:
        turns = _Tree(trace).turns
    elif len(trace.turns) <= 1 < len(trace.segments):
        turns = list(_from_tokens(trace, tokenizer))
    else:
        turns = [_turn(turn.message, turn.reward) for turn in trace.turns]
        if turns and not turns[-1]["reward"] and (trace.failure or trace.ending is Ending.LENGTH):
            turns[-1]["reward"] = None  # the environment never answered it
    return ({"turns": turns} if turns else {}) | ({"ending": trace.ending.value} if trace.ending else {})


def _turn(message: Message, reward: float | None = None) -> Record:
    optional = {"reasoning": reasoning_of(message), "calls": calls_of(message), "name": message.get("name")}
    record = {"role": str(message.get("role")), "text": content_of(message), "reward": reward}
    return record | {name: value for name, value in optional.items() if value} | pictures_of([message])


def _from_tokens(trace: Trace, tokenizer: Any) -> Iterator[Record]:
    """A `rollout_func` or a loop by hand gives no messages, only who wrote each token."""
    for segment in trace.segments:
        text = decoded(tokenizer, segment.ids, skip_special_tokens=True)
        yield _turn({"role": "assistant" if segment.by_policy else "reply", "content": text})


class _Tree:
    """An agent's calls, with each message once. An agent may rewrite its history, go back in it or begin another.

    A turn that does not go on from the one above it has `follows`: a turn's number, 0 for the prompt, or None.
    """

    def __init__(self, trace: Trace) -> None:
        self.turns: list[Record] = []
        self._numbers: dict[tuple[int | None, str], int] = {}  # by what a message follows and what it says
        self._prompt = trace.content if isinstance(trace.content, list) else []
        for turn in trace.turns:
            if turn.chat is not None:
                self._add(turn.message, follows=self._end_of(turn.chat))

    def _end_of(self, chat: list[Message]) -> int | None:
        """The number of its last message. Those that are new are added."""
        has_prompt = list(map(_gist, chat[: len(self._prompt)])) == list(map(_gist, self._prompt))
        last = _PROMPT if has_prompt else None
        for message in chat[len(self._prompt) if has_prompt else 0 :]:
            last = self._numbers.get((last, _gist(message))) or self._add(message, last, is_given=True)
        return last

    def _add(self, message: Message, follows: int | None, is_given: bool = False) -> int:
        record = _turn(message)
        if self.turns and follows != len(self.turns):
            record["follows"] = follows
        if is_given and record["role"] == "assistant":
            record["by_agent"] = True
        self.turns.append(record)
        self._numbers[follows, _gist(message)] = len(self.turns)
        return len(self.turns)


def _gist(message: Message) -> str:
    """What stays the same when a client sends a message back. Most leave out its reasoning."""
    pictures = [id(picture) for picture in pictures_of([message]).get("pictures", ())]
    return repr([message.get("role"), content_of(message).strip(), calls_of(message), pictures])
