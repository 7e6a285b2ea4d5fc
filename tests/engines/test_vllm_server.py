"""A real `vllm serve`, of the CPU build, on a free loopback port."""

import contextlib
import subprocess
import sys

import psutil
import pytest
import torch
from peft import LoraConfig

from covey import TrainingError, UsageError
from covey.generate import vllm_transfer
from covey.generate.vllm_client import Client
from tests import tiny
from tests.engines.test_engines import ROOT, free_port
from tests.engines.test_vllm import GAP, SIZES
from tests.engines.test_vllm_client import assert_plain_updates, samples
from tests.engines.test_vllm_processes import ENVIRONMENT, launch
from tests.rollout.test_turns import FourTurns
from tests.run.test_resume import StopAt

pytestmark = pytest.mark.vllm
FLAGS = """--host 127.0.0.1 --dtype float32 --enforce-eager --kv-cache-memory-bytes 67108864
    --gpu-memory-utilization 0.05 --logprobs-mode processed_logprobs --weight-transfer-config {"backend":"nccl"}
    --worker-extension-cls tests.engines.vllm_cpu.Extension"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It starts with other weights than any trainer's, and with defaults that would change every draw."""
    folder = tmp_path_factory.mktemp("served")
    model = tiny.model(seed=9, **SIZES)
    model.generation_config.update(do_sample=True, temperature=0.2, top_k=2, top_p=0.5, repetition_penalty=2.0)
    tiny.saved(folder, model)
    with served(folder) as process:
        yield process


@contextlib.contextmanager
def served(folder, *flags):
    port = free_port()
    command = [sys.executable, "-m", "tests.engines.vllm_cpu", "serve", str(folder), "--port", str(port)]
    command += [*FLAGS.split(), *flags]
    environment = ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"}
    with open(folder / "log", "w") as log:
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
    process.url = f"http://127.0.0.1:{port}"
    try:
        Client(process.url, 400).wait_until_up()
        yield process
    finally:
        kill(process)


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            each.kill()
    process.wait()


def trainer_on(server, *where, **options):
    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
    return tiny.sgd_trainer(*where, **{"model": tiny.model(**SIZES)} | settings | options)


def test_each_update_is_the_plain_one(server):
    assert_plain_updates(trainer_on(server, temperature=1.3), 1.3)


def test_vllms_transfer_engine_takes_the_weights_with_a_socket_for_nccl(server, monkeypatch):
    from tests.engines.vllm_cpu import without_cuda

    client = Client(server.url, 60)
    client.post("/collective_rpc", {"method": "do_without_cuda"})
    monkeypatch.setattr(vllm_transfer, "_obstacle_to_nccl", lambda *_: None)
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    port = free_port()
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    with without_cuda():
        first = trainer_on(server, vllm_group_port=port)
        assert_plain_updates(first, 1.0)
        client.post("/start_weight_update")  # as a trainer that was killed leaves it
        assert_plain_updates(trainer_on(server, vllm_group_port=port, peft_config=lora), 1.0)
        assert first.update(first.sample())[GAP] < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "rloo", "peft_config": LoraConfig(target_modules="all-linear")},
        {"kind": "ppo", "environment": FourTurns, "max_completion_length": 30},
    ],
    ids=["rloo with lora", "ppo with turns"],
)
def test_it_follows_the_trainer_through_a_resume(server, tmp_path, options):
    trainer_on(server, folder=tmp_path, max_steps=3, callbacks=[StopAt(2)], **options).train()
    trainer = trainer_on(server, folder=tmp_path, max_steps=3, **options)
    trainer.train(True)
    gaps = [line[GAP] for line in trainer.state.log_history]
    assert len(gaps) == 3 and max(gaps) < 1e-4


def test_batching_siblings_changes_no_sample(server):
    together = samples(trainer_on(server))
    assert samples(trainer_on(server, local_rollout_forward_batch_size=1)) == together
    assert len(set(map(tuple, together))) > 8


def test_the_server_stops_at_a_string(server):
    client = Client(server.url, 60)
    start = client.tokens_so_far()
    whole = samples(trainer_on(server, max_completion_length=60, stop_token_id=1))
    middle = client.tokens_so_far()
    options = {"max_completion_length": 60, "stop_token_id": 1, "generation_kwargs": {"stop_strings": ["c", "f"]}}
    ends = [next((at + 1 for at, token in enumerate(ids) if token in (6, 9)), None) for ids in whole]
    assert samples(trainer_on(server, **options)) == [ids[:end] for ids, end in zip(whole, ends, strict=True)]
    assert 0 < client.tokens_so_far() - middle < middle - start


def test_stale_weights_stop_the_run(server):
    trainer = trainer_on(server, learning_rate=0.5)
    trainer.update(trainer.sample())
    trainer._run.sampler.generator.send_weights = lambda network: None
    with pytest.raises(TrainingError, match="not sampling from the present weights"):
        trainer.update(trainer.sample())


def test_its_settings_are_read(server):
    with pytest.raises(UsageError, match="--logprobs-mode raw_logprobs"):
        trainer_on(server, top_k=2)
    with pytest.raises(UsageError, match="hidden_size is 128, not 32"):
        trainer_on(server, model=tiny.model())
    with pytest.raises(UsageError, match="--max-model-len 209"):
        trainer_on(server, model=tiny.model(max_position_embeddings=256, **SIZES), max_completion_length=200)


def test_two_processes_under_fsdp2_give_the_update_of_one(server, tmp_path):
    launch("real_server", tmp_path, SERVER=server.url)
    alone = trainer_on(server, prompts_per_step=3)
    alone.train()
    torch.testing.assert_close(tiny.weights(type(alone.model).from_pretrained(tmp_path)), tiny.weights(alone.model))


def test_a_server_that_is_paused_or_killed_stops_the_run(server):
    """The last test, as it ends the server."""
    trainer = trainer_on(server)
    generator = trainer._run.sampler.generator
    generator.client.post("/pause")
    generator.client.timeout = 3
    generator.send_weights = lambda network: None
    with pytest.raises(TrainingError, match="has computed no token"):
        trainer.sample()
    kill(server)
    with pytest.raises(TrainingError, match="down or out of reach"):
        trainer.sample()
