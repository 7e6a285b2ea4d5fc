"""The memory formula, held to real tensors. `python -m tests.test_footprint` writes the table in docs/scaling.md."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from covey import GRPOConfig, GRPOTrainer
from covey.cli.footprint import can_run, verdict
from covey.cli.footprint import table as estimate
from covey.footprint import Setup, fits, footprint, kv_cache, sampling_copy, saved_for_backward
from covey.models.classes import skeleton
from covey.models.forest import Reading
from covey.models.network import Network
from covey.parallel.fsdp import FSDP2
from covey.wiring.footprint import size_of
from tests import families, held, tiny, vision

WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "initializer_range": 0.05}
LORA = {"peft_config": LoraConfig(target_modules="all-linear")}
HALF = {"model_init_kwargs": {"dtype": "bfloat16"}}
BF16 = {"bf16": True}
CASES = {
    "fp32": {},
    "bf16": BF16,
    "bf16 weights": HALF | BF16 | {"optim": "rmsprop"},
    "synced": BF16 | {"sync_ref_model": True, "optim": "adagrad"},
    "no reference": {"beta": 0.0, "optim": "sgd"},
    "LoRA": LORA | BF16,
    "LoRA on bf16 weights": LORA | HALF | BF16,
    "8-bit Adam": {"optim": "adamw_8bit"},
    "Lion": {"optim": "lion_32bit"},
    "AdEMAMix": {"optim": "ademamix"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return held.named(tmp_path_factory.mktemp("model"), tiny.model(**WIDE))


def assert_held_as_predicted(trainer, tolerance=1e-9):
    trainer.train()
    assert held.real(trainer) == pytest.approx(held.predicted(trainer), rel=tolerance, abs=300)  # Adam counts its steps


@pytest.mark.parametrize("case", CASES)
def test_what_is_held(case, model):
    gradients = []

    def note(**_):
        gradients.append(sum(weight.grad.nbytes for weight in trainer._run.engine.masters.weights.values()))

    options = {"beta": 0.1, "max_steps": 1, "max_completion_length": 3} | CASES[case]
    trainer = tiny.trainer(model=model, callbacks=[tiny.on("on_pre_optimizer_step", note)], **options)
    assert_held_as_predicted(trainer, 0.06 if "8-bit" in case else 1e-9)  # small tensors' states stay in fp32
    in_half = sum(weight.nbytes for weight in trainer._run.engine.trained.values() if weight.element_size() == 2)
    assert gradients == [footprint(held.setup_of(trainer)).update["gradients"] - in_half]


@pytest.mark.parametrize("options", [{}, LORA], ids=["full", "LoRA"])
def test_what_is_held_when_a_tower_trains(options, tmp_path):
    folder = vision.saved(tmp_path, "idefics3")
    trainer = vision.trainer("idefics3", model=folder, beta=0.1, max_steps=1, max_completion_length=3, **options)
    assert_held_as_predicted(trainer)
    assert "tower's activations" in estimate(held.setup_of(trainer), "a CPU")[-1]


def test_what_is_held_with_a_critic_a_reward_model_and_a_named_reference(model, tmp_path):
    scorer = held.named(tmp_path / "scorer", tiny.classifier(**WIDE | {"num_hidden_layers": 1}))
    tied = held.named(tmp_path / "tied", tiny.model(tie_word_embeddings=True))
    others = {"value_model": scorer, "reward_model": scorer, "ref_model": tied}
    assert_held_as_predicted(tiny.trainer("ppo", model=model, max_steps=1, num_ppo_epochs=1, **BF16, **others))


def test_what_is_held_with_a_teacher(tmp_path):
    names = {
        "model": held.named(tmp_path / "a", tiny.model()),
        "teacher_model": held.named(tmp_path / "b", tiny.teacher()),
    }
    assert_held_as_predicted(tiny.distiller(**names, max_steps=1, **BF16))


def test_what_a_four_bit_model_holds(model, tmp_path):
    args = GRPOConfig(str(tmp_path), use_cpu=True, max_steps=1, max_completion_length=3, beta=0.1, **BF16)
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
    assert_held_as_predicted(GRPOTrainer(model, tiny.count_a, args, tiny.rows(), quantization_config=bits, **LORA))


def setup(model, **changes):
    """On an H100: 32 prompts of 512 tokens, each with 8 completions of 1,024."""
    shape = {"prompts": 32, "rows": 256, "prompt_tokens": 512, "completion_tokens": 1024, "microbatch_tokens": 16384}
    return Setup(size_of(model), 85_000_000_000, tile=256 << 20, **shape | changes)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_5", "lfm2"])
def test_the_cache_has_the_bytes_of_that_of_transformers(kind):
    model = tiny.model(kind) if kind in tiny.FAST else families.model(kind)
    layers = model(input_ids=torch.ones(3, 7, dtype=torch.long), use_cache=True).past_key_values.layers
    expected = sum(each.keys.nbytes + each.values.nbytes for each in layers if getattr(each, "keys", None) is not None)
    assert kv_cache(setup(model, autocast=None, prompts=3, rows=3, prompt_tokens=5, completion_tokens=2)) == expected


@pytest.mark.parametrize("kind", families.FAMILIES)
def test_every_family_has_a_size_from_its_config(kind):
    model = families.model(kind)
    run = setup(skeleton(type(model), model.config))
    assert run.policy == size_of(model) and run.policy.weights == model.num_parameters()
    assert (run.policy.towers > 0) == (families.FAMILIES[kind].tower is not None) and fits(run)


def test_siblings_share_their_prompt_in_the_cache_and_a_window_bounds_it():
    run = setup(tiny.model("qwen2"), prompts=1, rows=4, prompt_tokens=10, completion_tokens=3)
    assert kv_cache(run) == (4 * 5 + 10 + 4 * 3) * 2 * 2 * 8 * 2  # a window of 5; keys and values, of 2 heads of 8


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_the_backward_pass_is_left(dtype, checkpointing):
    """The formula is for the model's own operations, and a fused one keeps less."""
    model = tiny.model(**WIDE | {"num_hidden_layers": 8, "max_position_embeddings": 256}).to(getattr(torch, dtype))
    network = tiny.network(model)
    network.autocast = torch.bfloat16
    own = {weight.data_ptr() for weight in model.parameters()}
    saved = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        saved[storage.data_ptr()] = storage
        return tensor

    with (
        network.running(checkpointing={} if checkpointing else None),
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
    ):
        network(lambda: network.read([Reading((4,) * 200, range(200))]))
    real = sum(storage.nbytes() for address, storage in saved.items() if address not in own)
    expected = saved_for_backward(size_of(model), setup(model, checkpointing=checkpointing, microbatch_tokens=200))
    assert 0.6 * expected < real < 1.05 * expected


QWEN = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
MODELS = {
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12), QWEN | {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "Qwen3-8B": ("qwen3", (4096, 12288, 36, 32), QWEN),
    "Qwen3-14B": ("qwen3", (5120, 17408, 40, 40), QWEN),
    "Qwen3-32B": ("qwen3", (5120, 25600, 64, 64), QWEN),
    "Llama-3.1-70B": ("llama", (8192, 28672, 80, 64), QWEN | {"vocab_size": 128256}),
}


@functools.cache
def hollow(name, lora=False):
    kind, sizes, others = MODELS[name]
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = transformers.AutoConfig.for_model(kind, **dict(zip(names, sizes, strict=True)), **others)
    model = skeleton(transformers.AutoModelForCausalLM, config)
    with torch.device("meta"):
        return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")) if lora else model


def test_worked_numbers_for_a_model_of_known_size():
    run = setup(hollow("Qwen2.5-1.5B"))
    assert run.policy.weights == 1_543_714_304
    assert kv_cache(replace(run, prompts=0, rows=1, completion_tokens=1)) == 28_672
    assert sampling_copy(run) == 2 * (28 * 1536 * (2 * 1536 + 2 * 256 + 3 * 8960) + 151936 * 1536)
    in_half = replace(run, policy=replace(run.policy, weight_bytes=2))
    merged = 2 * 28 * 1536 * (1536 + 2 * 256 + 2 * 8960)
    assert [sampling_copy(replace(in_half, card=card)) for card in (4 * merged, 4 * merged - 1)] == [merged, 0]


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_the_gathered_weights_are_those_of_the_engine(kind):
    model = families.model(kind)
    model._keep_in_fp32_modules_strict = ["model.norm"] if kind != "llama" else None
    network = Network(model, 1.0, torch.bfloat16)
    types = FSDP2(None, 0).types_in_use(network)
    expected = sum(x.numel() * types.get(name, x.dtype).itemsize for name, x in network.named_parameters())
    found = footprint(setup(model, engine="FSDP2", processes=2, copies_reference=True))
    assert found.sampling["gathered weights"] == 2 * found.held["reference"] == expected


def test_the_users_limit_on_the_cache_counts_and_no_refused_change_is_advised():
    assert kv_cache(setup(hollow("Qwen2.5-1.5B"), cache_tokens=100)) == 100 * 28_672
    said = verdict(setup(hollow("Qwen3-32B"), optimizer="adafactor", gathers=False))
    assert said.startswith("IT WILL NOT FIT") and "--fsdp" not in said


def test_the_verdict_says_what_the_run_will_do_or_what_to_change():
    small = setup(hollow("Qwen2.5-1.5B"))
    assert verdict(small).startswith("It fits: ")
    assert verdict(replace(small, completion_tokens=16000)).endswith("but rows will wait for the cache.")
    assert verdict(replace(small, checkpointing=False)).endswith("but micro-batches will shrink.")
    said = verdict(setup(hollow("Qwen3-8B")))
    assert said.startswith("IT WILL NOT FIT") and "--use_peft --dtype bfloat16; " in said
    assert said.endswith("--fsdp full_shard on 4 GPUs.") and "checkpointing" not in said
    assert "only by sampling from the shards" in verdict(setup(hollow("Qwen3-32B"), engine="FSDP2", processes=32))


PAGE = Path(__file__).parents[1] / "docs/scaling.md"
HEADER = "| Model | What trains | GPUs | Engine | Held | Sampling | Update | On 80 GB cards |\n" + "|---" * 8 + "|\n"
TABLE = re.compile(re.escape(HEADER) + r"(?:\|.*\n)*")
ROWS = [
    ("Qwen2.5-1.5B", "All", 1, "DDP"),
    *[("Qwen3-8B", "LoRA", 1, "DDP"), ("Qwen3-8B", "QLoRA", 1, "DDP"), ("Qwen3-8B", "All", 8, "DDP")],
    *[("Qwen3-8B", "All", 8, engine) for engine in ("ZeRO-2", "ZeRO-3", "FSDP2")],
    ("Qwen3-14B", "All", 8, "FSDP2"),
    ("Qwen3-32B", "All", 32, "FSDP2"),
    ("Llama-3.1-70B", "All", 128, "FSDP2"),
]


def row_of(name, trains, processes, engine):
    run = setup(hollow(name, trains != "All"), engine=engine, processes=processes, copies_reference=True)
    run = replace(run, prompts=8, rows=64)
    if trains != "All":
        run = replace(run, policy=replace(run.policy, weight_bytes=2, bits=4 if trains == "QLoRA" else None))
    outcomes = {
        "Fits": fits(run),
        "Fits, in smaller batches": fits(run.at_its_least()),
        "From the shards": can_run(run),
    }
    outcome = next((words for words, holds in outcomes.items() if holds), "Does not fit")
    found = footprint(run)
    figures = [f"{count / 1e9:.0f}" for count in (sum(found.held.values()), found.while_sampling, found.while_updating)]
    return f"| {' | '.join([name, trains, str(processes), engine if processes > 1 else '', *figures, outcome])} |\n"


def table():
    return HEADER + "".join(row_of(*row) for row in ROWS)


def test_the_docs_table_follows_from_the_formula():
    assert TABLE.search(PAGE.read_text())[0] == table()


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
