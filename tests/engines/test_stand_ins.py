"""The stand-ins for a layer's parts, where something else also takes hold of the model."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch._dynamo.utils import counters

from covey.models.backbone import layers_of
from covey.models.forest import Reading
from covey.models.network import Network
from tests import tiny
from tests.block_checks import Operators

pytestmark = pytest.mark.slow

READINGS = [Reading((4, 5, 6, 7, 8), range(5)), Reading((4, 5, 9), range(3))]


def network_of(lora):
    model = tiny.model("qwen3", head_dim=16)
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    return Network(model, autocast=torch.bfloat16)


def gradients(network, **options):
    with network.running(**options), Operators([]) as seen:
        network(lambda: network.read(READINGS)[0].sin().sum()).backward()
    return {name: weight.grad for name, weight in network.named_parameters() if weight.grad is not None}, seen.names


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("gathered_as", "checkpointing"), [(None, None), (torch.bfloat16, None), (torch.bfloat16, {})])
def test_fsdp2_gives_the_gradient_of_whole_weights(mesh, lora, gathered_as, checkpointing):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    sharded = network_of(lora)
    whole = copy.deepcopy(sharded)
    for weight in whole.parameters():
        weight.data = weight.data.to(gathered_as or weight.dtype)
    precision = MixedPrecisionPolicy(gathered_as, torch.float32, cast_forward_inputs=False)
    for unit in (*layers_of(sharded), sharded):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=precision)
    gradients(copy.deepcopy(whole))  # for the trials
    found, operators = gradients(sharded, checkpointing=checkpointing)
    found = {name: grad.full_tensor() for name, grad in found.items()}
    torch.testing.assert_close(found, gradients(whole)[0], rtol=0, atol=0, check_dtype=False)
    assert "rsqrt" not in operators and ("addmm_" in operators) == lora


@pytest.mark.parametrize("lora", [False, True])
def test_torch_compile_takes_each_part_whole_and_only_once(lora):
    torch._dynamo.reset()
    counters.clear()
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False) if lora else None
    trainer = tiny.sgd_trainer(torch_compile=True, bf16=True, peft_config=adapter, max_tokens_per_microbatch=40)
    rollouts = trainer.sample()
    assert trainer.update(rollouts)["sampling/sampling_logp_difference/mean"] < 0.03
    graphs = counters["stats"]["unique_graphs"]
    trainer.update(trainer.sample())
    assert 0 < counters["stats"]["unique_graphs"] == graphs <= 4 and not counters["graph_break"]
