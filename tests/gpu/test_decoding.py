"""The decode step on a card: its kernels against fp64, and whole rollouts against one sequence at a time."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from covey import trials
from covey.concurrency import run_all
from covey.generate.draws import Filters, draw_on_gpu
from covey.generate.graphs import Graphs
from covey.generate.paged import PagedGenerator
from covey.generate.paged_attention import by_triton, check_kernel
from covey.generate.pages import PAGE, LayerPages, pages_for
from covey.generate.parts import Table
from covey.generate.protocol import Request
from covey.models.attention import Layer
from covey.trace import Segment
from tests import plain, tiny

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("dtype", "group", "size", "value_size"),
    [(torch.bfloat16, 6, 128, 128), (torch.float16, 71, 64, 64), (torch.float32, 1, 24, 12)],
)
def test_attention_is_right_for_any_heads_and_kind_of_layer(dtype, group, size, value_size):
    check_kernel(by_triton, CUDA, dtype, group, size, value_size)


@pytest.mark.parametrize(("spread", "window"), [(1, None), (1, 150), (100, None)])
def test_attention_of_siblings_is_that_of_each_row_alone_also_with_pythias_scores(spread, window):
    """18 siblings are more than a part takes, their prompt is cut in two, and the last row is spare."""
    torch.manual_seed(0)
    lengths = [10 * PAGE + row for row in range(18)] + [0]
    pages = np.zeros((19, 16), dtype=np.int64)
    for row, length in enumerate(lengths[:-1]):
        pages[row, : pages_for(length + 1)] = [*range(1, 11), 11 + 2 * row, 12 + 2 * row][: pages_for(length + 1)]
    shared = spread * torch.randn(16)  # scores then differ by a few units, around 40,000
    keys = (torch.randn(48, 1, 16, PAGE) + shared[:, None]).bfloat16()
    values = torch.randn(48, 1, PAGE, 16).bfloat16()
    query, key, value = (torch.randn(19, 6, 16) + shared).bfloat16().split([4, 1, 1], 1)

    store = LayerPages(keys.to(CUDA), values.to(CUDA))
    new = torch.cat([query, key, value], 1).to(CUDA).split([4, 1, 1], 1)  # slices, as of a merged product
    table = Table.of(pages, CUDA, in_parts=True)
    found = by_triton(Layer(None, 0.25, window), *new, store, table, torch.tensor(lengths, device=CUDA)).cpu()

    for row, length in enumerate(lengths):
        own_keys = torch.cat([keys[pages[row], 0].mT.flatten(0, 1)[:length], key[row]])[-(window or 999) :].double()
        own_values = torch.cat([values[pages[row], 0].flatten(0, 1)[:length], value[row]])[-(window or 999) :].double()
        expected = (query[row].double() @ own_keys.T * 0.25).softmax(-1) @ own_values
        torch.testing.assert_close(found[row].double(), expected, atol=0.03, rtol=0.01)


@pytest.mark.parametrize(("vocabulary", "top_k"), [(1, 0), (5, 2), (2048, 0), (2049, 1), (9000, 0), (9000, 7)])
def test_a_draw_inverts_the_distribution_and_tells_the_whole_ones_logprob(vocabulary, top_k):
    torch.manual_seed(0)
    raw = (3 * torch.randn(8, vocabulary)).bfloat16()
    filtered = Filters(top_k=top_k)(raw)
    uniforms = torch.cat([torch.rand(6), torch.tensor([0, 1 - 2**-24])])
    found = draw_on_gpu(raw.to(CUDA), filtered.to(CUDA), uniforms.to(CUDA), slope=1.25)
    tokens, logprobs, entropy = (x.cpu() for x in found)

    weights = (1.25 * filtered.double()).softmax(-1)
    share, end = (x[range(8), tokens] for x in (weights, weights.cumsum(-1)))
    assert (share > 0).all() and (end - share - 1e-6 <= uniforms).all() and (uniforms <= end + 1e-6).all()
    whole = (1.25 * raw.double()).log_softmax(-1)
    torch.testing.assert_close(logprobs.double(), whole[range(8), tokens], atol=1e-5, rtol=0)
    torch.testing.assert_close(entropy.double(), -(whole.exp() * whole).sum(-1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_a_real_token_with_a_logprob_that_shows_it(bad):
    raw = torch.zeros(1, 3000, device=CUDA)
    raw[0, 2500] = bad
    tokens, logprobs, _ = draw_on_gpu(raw, raw, torch.full((1,), 0.1, device=CUDA))
    assert 0 <= tokens.item() < 3000 and not logprobs.isfinite().item()


def assert_samples_are_the_models(model, autocast=None, tolerance=1e-4, expected_model=None):
    """Under graphs, with two siblings that share a page and a row alone."""
    prompts = [(4, 5, 6) * 6, (4, 5, 6) * 6, (7,)]
    expected_model = expected_model or tiny.nudged(model, 0)
    network = tiny.network(model.to(CUDA))
    network.autocast = autocast
    generator = PagedGenerator(Filters(), [], graphs=Graphs())
    with generator.serving(network, rows=3):
        segments = run_all(generator.generate(Request(Segment(ids), 4, (row,))) for row, ids in enumerate(prompts))
    assert generator.graphs.usable
    for ids, segment in zip(prompts, segments, strict=True):
        expected = plain.logprobs(expected_model, list(ids), list(segment.ids)).tolist()
        assert segment.logprobs == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2", "gpt_neox", "phi3"])
def test_merged_layers_and_folded_lora_give_the_models_samples(family):
    config = LoraConfig(init_lora_weights=False, target_modules="all-linear")
    assert_samples_are_the_models(get_peft_model(tiny.model(family), config))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "short_factor": [2.0] * 4, "long_factor": [9.0] * 4, "factor": 2.0},
    ],
)
def test_graphs_stay_on_with_rotary_frequencies_that_follow_the_length(rope):
    rope = rope | {"rope_theta": 100.0, "original_max_position_embeddings": 64}
    assert_samples_are_the_models(tiny.model(num_hidden_layers=1, rope_parameters=rope))


@pytest.mark.parametrize(("autocast", "tolerance"), [(None, 1e-4), (torch.bfloat16, 0.1)])
def test_graphs_stay_on_with_experts(autocast, tolerance):
    assert_samples_are_the_models(tiny.model("qwen3_moe", num_hidden_layers=1), autocast, tolerance)


@pytest.mark.parametrize("room", [0.25, 0])
def test_graphs_stay_on_with_4_bit_weights_unpacked_or_not(room, tmp_path, monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("covey.generate.linears.SHARE_FOR_COPIES", room)
    expected = tiny.model(num_hidden_layers=1, hidden_size=64, head_dim=16, intermediate_size=64, initializer_range=0.1)
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
    folder = tiny.saved(tmp_path, expected)
    packed = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=bits, device_map="cuda:0", use_kernels=False
    )
    for name, layer in packed.named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            values = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            expected.get_submodule(name).weight.data = values.cpu()
    packed, expected = (get_peft_model(model, LoraConfig(init_lora_weights=False)) for model in (packed, expected))
    expected.load_state_dict({name: x for name, x in packed.state_dict().items() if "lora_" in name}, strict=False)
    assert_samples_are_the_models(packed, torch.bfloat16, 0.05, expected)


def test_a_model_too_large_to_copy_keeps_its_own_weights(monkeypatch):
    monkeypatch.setattr("covey.generate.linears.SHARE_FOR_COPIES", 0)
    monkeypatch.setattr("covey.generate.linears.dithered", None)
    model = get_peft_model(tiny.model(num_hidden_layers=1).bfloat16(), LoraConfig(init_lora_weights=False))
    assert_samples_are_the_models(model, torch.bfloat16, tolerance=0.1)
    assert "over a quarter of the card" in trials.unused["Merging linear layers and folding LoRA"]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_graphs_stay_on_after_pictures(family):
    pytest.importorskip("PIL")
    from tests.generate.scenes import Scene, groups, mixed_contexts

    scene, generator = Scene(family, use_cpu=False, bf16=False), PagedGenerator(Filters(), [], graphs=Graphs())
    scene.sample(generator, groups(mixed_contexts(scene)[1:5], size=1, limit=3))
    assert generator.graphs.usable and scene.network.policy.device.type == "cuda"
