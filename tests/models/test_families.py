"""Each family trains exactly, on the paths that docs/models.md says. `python -m tests.models.test_families` writes
that table."""

import copy
import re
from collections import Counter
from pathlib import Path

import pytest
import transformers

from covey.models.backbone import Capability
from tests import families, plain, tiny

PAGE = Path(__file__).parents[2] / "docs/models.md"
HEADER = "| Family | What it has | Shared prefixes | Paged decoding | Tiled head |\n|---|---|---|---|---|\n"
TABLE = re.compile(re.escape(HEADER) + r"(?:\|.*\n)*")
PROMPTS = ["ab", "cabbage " * 5, "cabbage " * 5 + "beef cafe, a bad egg" * 2]  # under a convolution, and over a chunk


def trainer_of(kind):
    options = {"max_completion_length": 6, "gradient_checkpointing": True}
    return tiny.sgd_trainer(model=families.model(kind), temperature=1.3, **options)


def row_of(kind, trainer):
    family = families.FAMILIES[kind]
    lacks = trainer._run.engine.network.policy.lacks
    has = ", ".join(filter(None, [family.has, family.tower and "a vision tower"]))
    cells = [f"no: {lacks[capability]}" if capability in lacks else "yes" for capability in Capability]
    cells[1] = "no: the same" if cells[1] == cells[0] != "yes" else cells[1]
    return f"| {' | '.join([family.title, has, *cells])} |\n"


def count_tokens(model):
    """Of each pass: what leaves the embedding, and each layer that mixes tokens."""
    counts = Counter()
    outlets = [module for name, module in model.named_modules() if name.endswith((".o_proj", ".out_proj"))]
    for module in (model.get_input_embeddings(), *outlets):
        module.register_forward_pre_hook(
            lambda module, given: counts.update({module: given[0].numel() // getattr(module, "in_features", 1)})
        )
    return counts


@pytest.mark.parametrize("kind", families.FAMILIES)
def test_a_family_trains_exactly_on_the_paths_that_the_docs_give_it(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    trainer = trainer_of(kind)
    row = row_of(kind, trainer).replace("deepseek_sparse_attention", "indexed_attention")  # as 5.17 calls it
    assert row in TABLE.search(PAGE.read_text())[0]
    policy = trainer._run.engine.network.policy
    start, counts = copy.deepcopy(trainer.model), count_tokens(trainer.model)
    rollouts = trainer.sample(PROMPTS)
    sampled = max(counts.values())
    counts.clear()
    rewards = trainer.score(rollouts)
    metrics = trainer.update(rollouts)

    expected = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4), temperature=1.3)
    plain.assert_same_update(start, trainer.model, expected)
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4
    once = sum(len(prompt.ids) for prompt in rollouts.prompts[::4]) + sum(len(row.ids) for row in rollouts.completions)
    assert (sampled <= once) == policy.has(Capability.PAGED_DECODING)
    assert (max(counts.values()) <= 2 * once) == policy.has(Capability.SHARED_PREFIXES)  # checkpoints run twice


def test_the_table_lists_no_other_family():
    assert TABLE.search(PAGE.read_text())[0].count("\n") == 2 + len(families.FAMILIES)


if __name__ == "__main__":
    table = HEADER + "".join(row_of(kind, trainer_of(kind)) for kind in families.FAMILIES)
    PAGE.write_text(TABLE.sub(lambda _: table, PAGE.read_text()))
