"""What completions.jsonl and the terminal show of an episode."""

import json
from dataclasses import replace

import pytest

from covey.rollout.rewards import RewardRule, Rewards
from covey.run.files import to_json
from covey.run.group_records import group_records
from covey.run.terminal import completion_rows, show_completions
from covey.run.transcripts import text_of
from tests import tiny
from tests.learn.episodes import CAUSE, crashed, group, played, unjudged


def records_of(*episodes):
    groups = [group(*episodes)]
    return json.loads(to_json(group_records(groups, Rewards(groups, RewardRule({})), tiny.tokenizer())))


def after(content, episode):
    return replace(episode[0], content=content), episode[1]


def test_a_record_has_its_turns_its_cause_and_a_prompt_that_is_its_own():
    (record,) = records_of(after("ab", played(2, 3)), after("ab!", crashed(played(2))), unjudged(played(2)))
    sound, *failed = record["completions"]
    assert sound["turns"] == [
        {"role": "assistant", "text": "cd", "reward": 2},
        {"role": "user", "text": "go on", "reward": None},
        {"role": "assistant", "text": "cd", "reward": 3},
    ]
    assert [row.get("prompt") for row in record["completions"]] == [None, "ab!", None] and "failure" not in sound
    assert [(row["failure"], row["reward"], len(row["turns"])) for row in failed] == [(CAUSE, None, 1)] * 2


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"content": None, "tool_calls": [{"function": {"name": "add", "arguments": {"é": 2}}}]}, 'add({"é": 2})'),
        (
            {"content": "So", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}, {"name": "g"}]},
            "So\nf({})\ng()",
        ),
        ({"reasoning_content": "hm", "content": "4"}, "<think>hm</think>\n4"),
        ({"content": [{"type": "text", "text": "a"}, {"type": "image"}]}, "a\n[picture]"),
        ({"content": 0, "tool_calls": ["odd"]}, "0\nodd"),
    ],
)
def test_a_message_is_readable_as_text(message, text):
    assert text_of(message) == text


def test_the_terminal_shows_turns_and_failures_as_plain_text(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    hostile = replace(played(1)[0], failure="[red]down[/red] \x1b[2J"), played(1)[1]
    show_completions("Step 1", completion_rows(records_of(played(2, 0), after("own prompt", hostile))))
    shown = capsys.readouterr().out
    for text in ("assistant (+2): cd", "user: go on", "own prompt", r"[failed: [red]down[/red] \x1b[2J]"):
        assert text in shown
    assert "\x1b" not in shown
