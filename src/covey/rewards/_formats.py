"""Rewards for the shape of a completion: 1 if it has it, else 0."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from covey.digests import made_from
from covey.errors import UsageError
from covey.rewards._contract import Reward, Text, answer_text, first_text

_TAG_IN_PATTERN = re.compile(r"(?<!\?P)</?[\w|]+>")
_STOP_TOKEN = re.compile(r"(<[^<>\s]+>|\[/?\w+\])\Z")


def regex_format(pattern: str, *, search: bool = False) -> Reward:
    """1 if the whole completion, outer whitespace aside, matches. With `search`, any part may. `.` matches newlines.

    Tags that the pattern spells out count even if they are special tokens, or if the prompt ends with the first.
    """
    regex = compiled(pattern, "regex_format")
    tags = _TAG_IN_PATTERN.findall(regex.pattern.replace("\\", ""))
    return made_from(_format_reward("regex_format", tags, regex.search if search else regex.fullmatch), regex, search)


def tag_format(*tags: str) -> Reward:
    """1 if the completion is each of these blocks once, in order, with only whitespace outside them.

    The default is `<think>...</think><answer>...</answer>`. The tags may be special tokens, and the prompt may end
    with the first.
    """
    if not all(isinstance(tag, str) and re.fullmatch(r"[^<>\s]+", tag) for tag in tags):
        raise UsageError(f"tag_format got {tags!r}. Give bare names, as in tag_format('think', 'answer').")
    marks = [mark for tag in tags or ("think", "answer") for mark in (f"<{tag}>", f"</{tag}>")]
    splitter = re.compile(f"({'|'.join(map(re.escape, marks))})")

    def matches(text: str) -> bool:
        parts = splitter.split(text)  # outside, opening tag, inside, closing tag, outside, ...
        return parts[1::2] == marks and not "".join(parts[::4]).strip()

    return _format_reward("tag_format", marks, matches)


def valid_json(keys: Sequence[str] = ()) -> Reward:
    """1 if the completion is one JSON object or array and nothing else. With `keys`, an object that has them all."""
    wanted = {keys} if isinstance(keys, str) else set(keys)

    def matches(text: str) -> bool:
        try:
            value = json.loads(text, parse_constant=int)  # int() refuses NaN and Infinity, as JSON does
        except (ValueError, RecursionError):
            return False
        return wanted <= value.keys() if isinstance(value, dict) else isinstance(value, list) and not wanted

    return made_from(_format_reward("valid_json", [], matches), wanted)


def think_format_reward(completions: list[Text], **_: Any) -> list[float]:
    """1 if the completion begins with its only `<think>`, and closes it. This is TRL's, and a reward as it stands."""
    texts = map(first_text, completions)
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in texts]


def compiled(pattern: str, reward: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.DOTALL)
    except (re.error, TypeError, ValueError) as error:
        raise UsageError(f"{reward} needs a regular expression as a string, and got {pattern!r}: {error}.") from error


def _format_reward(name: str, tags: list[str], matches: Callable[[str], object]) -> Reward:
    def reward(
        completions: list[Text], raw_prompts: Sequence[str] = (), raw_completions: Sequence[str] = (), **_: Any
    ) -> list[float]:
        blank = [""] * len(completions)
        rows = zip(completions, raw_prompts or blank, raw_completions or blank, strict=True)
        return [float(bool(matches(_with_tags(tags, *row).strip()))) for row in rows]

    reward.__name__ = name
    return reward


def _with_tags(tags: list[str], completion: Text, raw_prompt: str, raw: str) -> str:
    """The answer's text, with the tags that decoding dropped or that the prompt supplied put back."""
    text = answer_text(completion)
    one_turn = isinstance(completion, str) or len(completion) == 1
    if any(tag in raw and tag not in text for tag in tags):
        stop = _STOP_TOKEN.search(raw)
        if stop and stop[0] not in tags and stop[0] not in text:
            raw = raw[: stop.start()]
        text = raw if one_turn else raw[max(raw.rfind(tags[0]), 0) :]
    if tags and one_turn and raw_prompt.rstrip().endswith(tags[0]):
        text = raw_prompt[raw_prompt.rindex(tags[0]) :] + text
    return text
