"""Each family trains exactly on pictures, on the path that docs/models.md says.
`python -m tests.models.test_vision_families` writes that table."""

import copy
import re
from pathlib import Path

import pytest
import transformers
from packaging.version import Version

from tests import plain, plain_sight, tiny, vision, vision_families
from tests.vision_families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs/models.md"
HEADER = "| Family | What it has | Pictures in shared prefixes and paged decoding |\n|---|---|---|\n"
TABLE = re.compile(re.escape(HEADER) + r"(?:\|.*\n)*")
QUICK = {"idefics3", "gemma4", "mllama"}  # tests/trainers/test_images.py has four more
ROWS = [
    vision.ask("how many?", images=[vision.picture(0, 40, 16)]),
    vision.ask("which?", images=[vision.picture(1, 24, 32), vision.picture(2)]),
    vision.ask("only words", images=[]),
]


def trainer_of(kind):
    model, processor = vision_families.built(kind)
    options = {"max_completion_length": 6, "gradient_checkpointing": True, "train_dataset": ROWS}
    return vision.trainer(model=model, processing_class=processor, **options, **tiny.SGD)


def row_of(kind, trainer):
    reasons = set(trainer._run.engine.network.policy.lacks.values())
    return f"| {FAMILIES[kind].title} | {FAMILIES[kind].has} | {f'no: {min(reasons)}' if reasons else 'yes'} |\n"


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in FAMILIES])
def test_a_family_trains_exactly_on_the_path_that_the_docs_give_it(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    try:
        trainer = trainer_of(kind)
    except ImportError:
        assert Version(transformers.__version__) < Version("5.27")
        pytest.skip(f"in transformers {transformers.__version__} its processor needs torchvision")
    assert row_of(kind, trainer) in TABLE.search(PAGE.read_text())[0]
    start = plain_sight.Seeing(copy.deepcopy(trainer.model), trainer.processing_class, map(plain_sight.chat_of, ROWS))
    rollouts = trainer.sample(ROWS)
    rewards = trainer.score(rollouts)
    metrics = trainer.update(rollouts)

    expected = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4))
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4
    plain_sight.assert_same_update(start.inner, trainer.model, expected.inner)


def test_the_table_lists_no_other_family():
    assert TABLE.search(PAGE.read_text())[0].count("\n") == 2 + len(FAMILIES)


if __name__ == "__main__":
    table = HEADER + "".join(row_of(kind, trainer_of(kind)) for kind in FAMILIES)
    PAGE.write_text(TABLE.sub(lambda _: table, PAGE.read_text()))
