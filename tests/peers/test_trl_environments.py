"""`environment_factory` through TRL itself, on a policy whose turns are known."""

import functools

import datasets
import pytest

from tests import tiny
from tests.rollout import scripted
from tests.rollout.scripted import call, user

pytestmark = pytest.mark.slow

CALLS = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<assistant>",
    "fields": {
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<eos>", "content": "text"},
    },
}
TEMPLATE = scripted.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for x in m.content or [] %}{{ x.text }}{% endfor %}{% endif %}",
)


class Counter:
    def __init__(self, record, opening=None):
        self.record, self.opening = record, opening
        record.append("made")

    def reset(self, **row):
        self.record.append(f"reset with {sorted(row.items())}")
        self.total = row.get("start", 0)
        return self.opening

    def zero(self) -> int:
        """Is listed after add."""
        return 0

    def add(self, amount: int) -> list:
        """Adds.

        Args:
            amount: How much.
        """
        self.total += amount
        return [{"type": "text", "text": str(self.total)}]

    @staticmethod
    def static() -> int:
        """Is a tool too."""
        return 1

    @classmethod
    def build(cls):
        """Is none."""

    def get_reward(self):
        return self.total


class Doubler(Counter):
    async def add(self, amount: int) -> int:
        """Adds twice.

        Args:
            amount: How much.
        """
        self.total += 2 * amount
        return self.total

    async def get_reward(self):
        return -self.total


def look() -> str:
    """Looks."""
    return "seen"


def played(library, folder, factories, rows, turn, tools):
    """All that the user's code saw in two steps, and what was logged."""
    record = []

    def watch(prompts, completions, completion_ids, environments, **_):
        for prompt, turns, ids, environment in zip(prompts, completions, completion_ids, environments, strict=True):
            results = [turn for turn in turns if turn["role"] == "tool"]
            shown = words.apply_chat_template(prompt, tokenize=False)
            record.append(f"{shown} {ids} {results} {type(environment).__name__} {environment.total}")
        return [1.0] * len(prompts)

    model, words = scripted.policy({"<assistant>": [turn]}).values()
    words.chat_template, words.response_template = TEMPLATE, RESPONSE_TEMPLATE
    makers = {name: functools.partial(kind, record, opening) for name, (kind, opening) in factories.items()}
    settings = {"num_generations": 4, "per_device_train_batch_size": 8, "max_steps": 2, "logging_steps": 1}
    settings |= {"max_completion_length": 100, "max_tool_calling_iterations": 2, "reward_weights": [0.5]}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    trainer = library.GRPOTrainer(
        tiny.saved(folder / "model", model, words),
        watch,
        library.GRPOConfig(str(folder / "run"), **settings),
        rows and datasets.Dataset.from_list(rows),
        processing_class=words,
        tools=tools,
        environment_factory=makers.get(None, makers),
    )
    assert trainer.environments is None
    trainer.train()
    names = ("reward", "tools/call_frequency", "tools/failure_frequency", "completions/mean_length")
    lines = trainer.state.log_history[:2]
    metrics = [{k: v for k, v in line.items() if k in names or k.startswith("rewards/")} for line in lines]
    shown = trainer._env_tools if library.__name__ == "trl" else trainer._builder.datasets.encoder.tools
    record += [
        f"{name} shows {[x.__name__ for x in (shown[name] if isinstance(shown, dict) else shown)]}" for name in makers
    ]
    return sorted(record), sorted(each.total for each in trainer.environments), metrics


ROWS = [{"prompt": [user(text)], "start": start} for text, start in (("ab", 10), ("cab", 20))]
ROUTED = [{"environment": "one", "start": 1}, {"environment": "two", "start": 5}]
BLOCKS = [{"type": "text", "text": " and"}, {"type": "text", "text": " so"}]
ADD = call("add", amount=2)


@pytest.mark.parametrize(
    ("factories", "rows", "turn", "tools"),
    [
        pytest.param({None: (Counter, None)}, ROWS, ADD, None, id="a dataset"),
        pytest.param({None: (Counter, BLOCKS)}, ROWS, ADD + call("look"), [look], id="tools, and blocks from reset"),
        pytest.param({None: (Doubler, "count")}, None, ADD, None, id="async, with no dataset"),
        pytest.param({"one": (Counter, "x"), "two": (Doubler, "y")}, ROUTED, ADD, [look], id="a dict, with no prompts"),
    ],
)
def test_the_users_code_sees_the_same_and_the_same_is_logged(factories, rows, turn, tools, tmp_path):
    import trl

    import covey

    ours, theirs = (played(x, tmp_path / x.__name__, factories, rows, turn, tools) for x in (covey, trl))
    assert ours[:2] == theirs[:2]
    for our_line, their_line in zip(ours[2], theirs[2], strict=True):
        assert our_line == pytest.approx(their_line, rel=1e-4)
