import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PromptTuningConfig

from covey import UsageError
from covey.learning.experience import Experience
from covey.learning.microbatches import cut, whole_groups
from covey.models.network import Network
from covey.models.packing import Piece, check_varlen
from tests import plain, tiny

tokens = functools.partial(st.lists, st.integers(0, 11), min_size=1)
pieces = st.lists(
    st.builds(Piece, tokens(max_size=9), st.lists(tokens(max_size=100), min_size=1, max_size=4)), min_size=1, max_size=3
)
cached_model = functools.cache(tiny.model)


@given(st.sampled_from(["gpt2", "mistral"]), pieces)
def test_packed_rows_see_their_prompt_and_themselves_alone(family, pieces):
    network = Network(model := cached_model(family))
    with network.running():
        ours = network.read(pieces)[0]
    theirs = [
        model.base_model(torch.tensor([p.prompt + c]))[0][0, len(p.prompt) - 1 : -1]
        for p in pieces
        for c in p.completions
    ]
    torch.testing.assert_close(ours, torch.cat(theirs), atol=1e-4, rtol=0)


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 80), st.booleans(), st.integers(1, 9), st.data())
def test_microbatches_hold_every_row_once_within_the_budget(prompts, group, budget, packed, most, data):
    rows = prompts * group
    batch = Experience(
        [data.draw(tokens(max_size=20)) for _ in range(prompts)],
        [data.draw(tokens(max_size=20)) for _ in range(rows)],
        None,
    )
    chosen = sorted(data.draw(st.sets(st.integers(0, rows - 1))))
    groups = whole_groups(batch, chosen)
    parts = cut(groups, budget, most, packed)
    assert sorted(row for part in parts for row in part.rows) == chosen
    for part in parts:
        assert (part.tokens(packed) <= budget or len(part.rows) == 1) and len(part.rows) <= most
        held = [(piece.prompt, ids) for piece in part.pieces for ids in piece.completions]
        assert held == [(batch.prompts[row // group], batch.completions[row]) for row in part.rows]
    if all(group.tokens(packed) <= budget and len(group.rows) <= most for group in groups):
        assert sum(len(part.pieces) for part in parts) == len(groups)


def flash_varlen(query, key, value, query_edges, key_edges, most_queries, most_keys, *, scale, window_size, enable_gqa):
    """What torch's variable-length attention computes, spelt out."""
    out = []
    for i in range(len(query_edges) - 1):
        q = query[query_edges[i] : query_edges[i + 1]]
        k, v = (x[key_edges[i] : key_edges[i + 1]].repeat_interleave(2, 1) for x in (key, value))
        assert len(q) <= most_queries and len(k) <= most_keys
        back = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
        hidden = (back < -window_size[1]) | ((back > window_size[0]) & (window_size[0] >= 0))
        weights = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf).softmax(-1)
        out.append(torch.einsum("hqk,khd->qhd", weights, v))
    return torch.cat(out)


def test_the_single_call_layout_equals_the_block_loop_and_its_check_can_fail():
    check_varlen(flash_varlen, torch.device("cpu"), torch.float32, 8)
    with pytest.raises(AssertionError):
        check_varlen(
            lambda *a, **k: flash_varlen(*a, **k | {"window_size": (-1, 0)}), torch.device("cpu"), torch.float32, 8
        )


def path_line(model, **options):
    return tiny.trainer(model=model, **options)._parts.opening_lines(1)[2]


def test_one_line_says_why_a_model_is_on_the_plain_path():
    assert "fast" in path_line(tiny.model())
    assert "attention interface" in path_line(tiny.model("bloom"))
    assert "sinks" in path_line(tiny.model("gpt_oss"))
    assert "window" in path_line(tiny.model(sliding_window=64))
    odd = tiny.model()
    odd.register_forward_hook(lambda _, __, out: setattr(out, "logits", out.logits * 1.1))
    assert "differs" in path_line(odd)


def test_length_dependent_rope_is_fast_until_the_run_can_reach_the_switch():
    def model():
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        return tiny.model("phi3", original_max_position_embeddings=16, rope_parameters=rope)

    assert "fast" in path_line(model(), max_completion_length=7)
    trainer = tiny.sgd_trainer(model=model())
    assert "rotary" in trainer._parts.opening_lines(1)[2]
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample(["beef cafe ab", "a"])
    trainer.update(rollouts)
    assert not any(len(p.ids) + len(c.ids) == 17 for p, c in zip(rollouts.prompts, rollouts.completions, strict=True))
    plain.assert_same_update(
        start, trainer.model, plain.grpo(start, rollouts, plain.grpo_advantages(trainer.score(rollouts), 4))
    )


def test_prompt_tuning_is_refused():
    with pytest.raises(UsageError, match="prefix tuning"):
        tiny.trainer(peft_config=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def test_the_reference_is_a_copy_of_a_model_edited_in_memory(tmp_path):
    model = tiny.nudged(type(tiny.model()).from_pretrained(tiny.saved(tmp_path)), 0.2)
    trainer = tiny.trainer(model=model, beta=0.1)
    assert trainer.update(trainer.sample())["kl"] < 1e-9
    assert trainer.update(trainer.sample())["kl"] > 1e-5
