"""What vLLM is handed, with no vLLM: the weights, and the requests of processes that share an engine."""

import asyncio
import copy
import os
import sys
import threading
import types

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from covey import UsageError
from covey.concurrency import in_thread, run_all
from covey.generate.draws import Filters
from covey.generate.protocol import Request
from covey.generate.vllm import VLLMGenerator
from covey.generate.vllm_sampling import Sampling
from covey.generate.vllm_weights import merged_blocks, merged_weights, ties_embeddings
from covey.models.network import Network
from covey.trace import Segment
from tests import tiny


def deepseek():
    """Its router has a bias that is a buffer."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 2}
    sizes |= {"n_routed_experts": 2, "first_k_dense_replace": 1, "q_lora_rank": 4, "kv_lora_rank": 4}
    config = transformers.DeepseekV3Config(vocab_size=12, num_attention_heads=2, num_key_value_heads=2, **sizes)
    return transformers.DeepseekV3ForCausalLM(config)


@pytest.mark.parametrize(
    ("make", "adapter"),
    [
        (lambda: tiny.model("mixtral"), None),
        (deepseek, None),
        (lambda: tiny.model("gpt_neox"), {"target_modules": "all-linear"}),
        (lambda: tiny.model("gpt2"), {"fan_in_fan_out": True, "use_rslora": True}),
        (tiny.model, {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"]}),
    ],
    ids=["experts", "a buffer", "renamed", "tied and transposed", "embeddings and a saved head"],
)
def test_the_weights_are_a_checkpoint_of_the_merged_model(tmp_path, make, adapter):
    base = make()
    model = tiny.nudged(get_peft_model(base, LoraConfig(**adapter)) if adapter else base)
    before = tiny.weights(model)
    (copy.deepcopy(model).merge_and_unload() if adapter else model).save_pretrained(tmp_path)
    torch.testing.assert_close(dict(merged_weights(model, base)), load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(tiny.weights(model), before, atol=0, rtol=0)


def test_an_adapter_on_a_tied_head_unties_it():
    base = tiny.model(tie_word_embeddings=True)
    assert ties_embeddings(base)
    model = get_peft_model(base, LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
    weights = dict(merged_weights(model, base))
    assert not ties_embeddings(model) and weights["model.embed_tokens.weight"].equal(base.lm_head.weight)
    torch.testing.assert_close(weights["lm_head.weight"].T, base.lm_head(torch.eye(32)))


def test_only_the_block_in_hand_is_gathered():
    model = get_peft_model(base := tiny.model(), LoraConfig(target_modules=["q_proj"]))
    names = {weight: name for name, weight in base.named_parameters()}
    gathered = []
    blocks = merged_blocks(model, base, lambda x: gathered.append(names[x]) or x.detach(), torch.bfloat16)
    next(blocks)
    block = next(blocks)
    assert gathered[0] == "model.embed_tokens.weight"
    assert sorted(gathered[1:]) == sorted(name for name in names.values() if ".layers.0." in name)
    assert {(x.ndim, x.dtype) for x in block.values()} == {(2, torch.bfloat16), (1, torch.float32)}


class Member:
    """A thread in the place of a process: its Team, and its part of an engine that echoes a context's last token."""

    size = 3
    world = types.SimpleNamespace(together=lambda work: work())

    def __init__(self, rank, barrier, slots):
        self.rank, self.barrier, self.slots = rank, barrier, slots
        self.batches = []

    def gather(self, value):
        self.slots[self.rank] = value
        self.barrier.wait()
        values = list(self.slots)
        self.barrier.wait()
        return values

    def generate(self, prompts, settings, use_tqdm):
        self.batches.append((prompts, settings))
        assert self.gather(self.batches[-1]) == [self.batches[-1]] * self.size
        tokens = [prompt["prompt_token_ids"][-1] + 1 for prompt in prompts]
        outputs = [
            types.SimpleNamespace(token_ids=[x], logprobs=[{x: types.SimpleNamespace(logprob=0)}]) for x in tokens
        ]
        return [types.SimpleNamespace(outputs=[x], prompt_token_ids=[0], num_cached_tokens=0) for x in outputs]

    def collective_rpc(self, *_, **__):
        pass

    reset_prefix_cache = collective_rpc


@pytest.fixture
def team(monkeypatch):
    """Runs episodes on three members: for each, (its first token, its turns). It fails where the turns are None."""
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.setattr(transformers.LlamaModel, "do_not_compile", False, raising=False)
    barrier, slots = threading.Barrier(Member.size, timeout=60), [None] * Member.size
    network = Network(tiny.model())
    generators = []
    for rank in range(Member.size):
        member = Member(rank, barrier, slots)

        def engine(_, member=member, **options):
            assert options["tensor_parallel_size"] == 3 and options["enable_extensible_kv_cache"] is False
            return member

        arguments = types.SimpleNamespace(enable_extensible_kv_cache=None)
        library = types.SimpleNamespace(LLM=engine, SamplingParams=dict, EngineArgs=arguments)
        monkeypatch.setitem(sys.modules, "vllm", library)
        generators.append(VLLMGenerator(network, Sampling(Filters(), [0], 1.0), {}, member))

    async def episode(generator, first, turns):
        last = Segment((first,))
        for turn in range(turns or 1):
            last = await generator.generate(Request(last, 1, (first,), turn))
            await asyncio.sleep(0.03 * (first % 2))  # so that a member's episodes fall into different rounds
        if turns is None:
            raise KeyError("the tool failed")
        return last.path()

    def serve(generator, episodes):
        with generator.serving(network, 8):
            return run_all(episode(generator, *each) for each in episodes)

    return lambda *work: [in_thread(lambda x=x: serve(*x)) for x in zip(generators, work, strict=True)]


def test_with_uneven_work_all_submit_the_same_and_each_takes_its_own(team):
    for _ in range(2):
        results = [each.result(60) for each in team([(10, 1)], [], [(21, 3), (30, 2), (40, 1)])]
        assert results == [[(10, 11)], [], [(21, 22, 23, 24), (30, 31, 32), (40, 41)]]


def test_a_member_that_fails_leaves_none_waiting(team):
    first, second, third = team([(10, 3)], [(20, None)], [(30, 1)])
    assert (first.result(60), third.result(60)) == ([(10, 11, 12, 13)], [(30, 31)])
    assert isinstance(second.exception(60), KeyError)


def test_a_size_that_does_not_divide_the_processes_is_refused():
    with pytest.raises(UsageError, match="does not divide the number of processes, 1"):
        tiny.trainer(use_vllm=True, vllm_tensor_parallel_size=2)
