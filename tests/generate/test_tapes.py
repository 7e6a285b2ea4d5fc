"""A decode pass that is played back samples what the model's own code does."""

import asyncio
import ctypes
import gc
import weakref

import pytest
import torch
from peft import LoraConfig

from covey.concurrency import run_all
from covey.cpu import blocks
from covey.cpu.recording import Recording
from covey.generate import tapes
from covey.generate.protocol import Request
from covey.models.backbone import Capability
from covey.trace import Segment
from tests import families, plain, tiny
from tests.generate.test_generators import ids_of, paged, sample

pytestmark = pytest.mark.skipif(not blocks.are_built(), reason="no compiler")
PROMPTS, LIMITS = [[4, 5, 6] * 6, [7], [8, 9]], [20, 6, 11]


@pytest.fixture
def played(monkeypatch):
    """(rows, room) of each time."""
    calls, play = [], tapes.Tape.play
    monkeypatch.setattr(tapes.Tape, "play", lambda tape, *x: calls.append((len(x[0]), tape.room)) or play(tape, *x))
    return calls


def assert_are_the_models(model, segments):
    for segment in segments:
        expected = plain.logprobs(model, list(segment.parent.ids), list(segment.ids))
        torch.testing.assert_close(torch.tensor(segment.logprobs), expected.detach().float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [(kind, {}) for kind in families.FAMILIES]
    + [(kind, {"head_dim": 16}) for kind in ("phi3", "qwen3_5", "gemma3n_text", "gemma4")],  # for attention in C
)
def test_every_family_samples_the_same_with_a_tape(kind, changes, played, said):
    network = tiny.trainer(model=families.model(kind, **changes))._run.engine.network
    if not network.policy.has(Capability.PAGED_DECODING):
        pytest.skip("it does not decode on pages")
    requests = [Request(Segment(tuple(ids)), limit, (limit,)) for ids, limit in zip(PROMPTS, LIMITS, strict=True)]
    results = []
    for usable in (True, False):
        generator = paged(stops=())
        generator.tapes.usable = usable
        with generator.serving(network, rows=8):
            results.append(run_all(map(generator.generate, requests)))
    assert ids_of(results[0]) == ids_of(results[1])
    torch.testing.assert_close(*([row.logprobs for row in rows] for rows in results), atol=1e-5, rtol=0)
    has_router = any("expert" in name for name, _ in network.named_parameters())
    assert {rows for rows, _ in played} == (set() if has_router else {1, 2, 3}) and "its check" not in said.text


@pytest.mark.parametrize("head_dim", [8, 16], ids=["attention by torch", "attention in C"])
def test_rows_may_come_and_go(head_dim, played):
    model, generator = tiny.model(head_dim=head_dim), paged(stops=())

    async def late(number):
        while generator.scheduler.tokens_computed < number**2 // 4:
            await asyncio.sleep(0)
        return await generator.generate(Request(Segment((4, 4 + number % 7)), 30 if number else 150, (number,)))

    with generator.serving(tiny.network(model), rows=64):
        segments = run_all(map(late, range(40)))
    assert_are_the_models(model, segments)
    rooms = list(dict.fromkeys(room for _, room in played))
    assert 2 < len(rooms) < 8 and rooms[-1] < max(rooms)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("budget", [None, 160], ids=["growing", "with rows set aside"])
def test_attention_in_c_follows_the_cache_as_it_changes(family, budget, played):
    model, generator = tiny.model(family, head_dim=16), paged(stops=(), max_cache_tokens=budget)
    assert_are_the_models(model, sample(model, PROMPTS, 2, [70, 20, 50], generator=generator)[0])
    assert generator.tapes.usable and len(played) > 60


@pytest.mark.parametrize("dtype", blocks.TYPES)
def test_pythons_part_in_a_pass_does_not_grow_with_the_layers(dtype, monkeypatch):
    monkeypatch.setattr("covey.cpu.products.has_matrix_unit", lambda: False)
    counts, play = set(), Recording.play
    monkeypatch.setattr(Recording, "play", lambda self, rows: counts.add(len(self._calls)) or play(self, rows))
    for layers in (1, 4):
        sample(tiny.model(head_dim=16, num_hidden_layers=layers).to(dtype), [[4]], 2, 20, generator=paged(stops=()))
    assert len(counts) == 1


@pytest.mark.parametrize("first", [*blocks.TYPES, torch.float16, torch.long])
@pytest.mark.parametrize("second", [*blocks.TYPES, torch.float64])
@pytest.mark.parametrize("shape", [(), (1,), (3, 37)])
def test_sums_and_casts_are_played_back_to_the_bit(first, second, shape):
    def work(x, y):
        sums = x + y, y + x, x + 0.1, x + y.sum(), x + y.t().contiguous().t(), torch.add(y, x, alpha=3)
        return *sums, x.to(second, copy=True), x.t().to(second, copy=True), y.clone(), y.t().contiguous()

    torch.manual_seed(0)
    x, y, recording = torch.zeros(shape, dtype=first), torch.zeros(shape, dtype=second), Recording(3)
    with recording.taking():
        outputs = work(x, y)
    x.copy_(9 * torch.randn(shape))
    y.copy_(torch.randn(shape))
    recording.play(3)
    torch.testing.assert_close(outputs, work(x, y), rtol=0, atol=0)


def test_each_rollout_samples_from_the_weights_of_its_time(played):
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    trainer = tiny.sgd_trainer(peft_config=adapter, max_completion_length=20, max_steps=3, learning_rate=1.0)
    trainer.train()
    assert played and max(line["sampling/sampling_logp_difference/max"] for line in trainer.state.log_history) < 1e-4


@pytest.mark.parametrize("head_dim", [8, 16])
@pytest.mark.parametrize("is_autocast", [True, False])
def test_a_tape_changes_no_sample_in_bf16(head_dim, is_autocast, played, monkeypatch):
    model = tiny.model(head_dim=head_dim)
    options = {"model": model, "bf16": True} if is_autocast else {"model": model.bfloat16()}
    taped = tiny.trainer(max_completion_length=20, **options).sample(tiny.PROMPTS)
    assert played
    monkeypatch.setattr(tapes, "_LEAST_STEPS", 99)
    assert ids_of(taped) == ids_of(tiny.trainer(max_completion_length=20, **options).sample(tiny.PROMPTS))


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_a_callers_mode_changes_no_sample(mode, played, said):
    model = with_embedding(lambda x, ids: x @ torch.eye(x.shape[-1]))  # a product that is left to torch
    generator = paged(stops=())
    sample(model, PROMPTS, 2, LIMITS, generator=generator)  # uses up the checks
    played.clear()
    with mode():
        segments = sample(model, PROMPTS, 2, LIMITS, generator=generator)[0]
    assert_are_the_models(model, segments)
    assert played and not said.text


def test_a_view_that_had_to_copy_is_played_back():
    x, recording = torch.zeros(2, 3, dtype=torch.long), Recording(2)
    with torch.inference_mode():
        with recording.taking():
            out = x.T.reshape(-1).to(torch.float32)
        x[0] = 1
        recording.play(2)
    assert out.tolist() == [1, 0, 1, 0, 1, 0]


def with_embedding(change):
    class Embedding(torch.nn.Embedding):
        def forward(self, ids):
            return change(super().forward(ids), ids)

    model = tiny.model()
    model.model.embed_tokens.__class__ = Embedding
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda x, ids: x * 1.0 if ids.max() > 99 else x,
        lambda x, ids: x * torch.tensor(ids.tolist())[..., None],
        lambda x, ids: x * torch.from_numpy(ids.numpy() + 1)[..., None],
        lambda x, ids: x + 0 * len(x[ids == 4]),
    ],
)
def test_code_that_reads_values_is_not_played_back(change, played):
    model = with_embedding(change)
    assert_are_the_models(model, sample(model, PROMPTS, 2, LIMITS, generator=paged(stops=()))[0])
    assert not played


def test_a_constant_that_the_code_changes_starts_afresh(played, said):
    model = with_embedding(lambda x, ids: x * torch.tensor([1.0]).add_(1))
    assert_are_the_models(model, sample(model, PROMPTS, 2, LIMITS, generator=paged(stops=()))[0])
    assert len(played) > 15 and not said.text


def test_work_that_a_recording_cannot_see_fails_the_check(said):
    model = with_embedding(lambda x, ids: x * ctypes.c_int64.from_address(ids.data_ptr()).value)
    sample(model, PROMPTS, 2, LIMITS, generator=(generator := paged(stops=())))
    assert not generator.tapes.usable and "failed its check" in said.text


def test_the_hooks_that_transformers_leaves_do_not_count(played):
    (model := tiny.model())(torch.tensor([[4]]), output_hidden_states=True)
    sample(model, [[4]], 1, 20, generator=paged(stops=()))
    assert played


def test_a_hook_sees_every_pass():
    model, seen = tiny.model(), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: seen.append(1))
    sample(model, [[4]], 1, 20, generator=paged(stops=()))
    assert len(seen) == 20


@pytest.mark.parametrize("head_dim", [8, 16])
def test_a_tape_goes_with_its_rollout(head_dim, monkeypatch):
    made, play = [], tapes.Tape.play
    monkeypatch.setattr(tapes.Tape, "play", lambda tape, *x: made.append(weakref.ref(tape.logits)) or play(tape, *x))
    gc.disable()
    try:
        sample(tiny.model(head_dim=head_dim), [[4]], 1, 20, generator=(generator := paged(stops=())))
        assert generator.tapes.usable and made[0]() is None
    finally:
        gc.enable()
