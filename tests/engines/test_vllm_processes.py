"""Two real processes that sample with vLLM. Each runs `python -m tests.engines.test_vllm_processes JOB FOLDER`."""

import os
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from covey import TrainingError, UsageError
from tests import tiny
from tests.engines import test_engines
from tests.engines.mock_vllm import MockServer
from tests.engines.test_engines import assert_succeeds, free_port, start, torchrun
from tests.engines.test_vllm import GAP, SIZES, vllm_trainer
from tests.engines.worker import RANK, whole_weights
from tests.rollout.test_turns import FourTurns

ENVIRONMENT = test_engines.ENVIRONMENT | {
    **{"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"},
    **{"VLLM_CPU_OMP_THREADS_BIND": "nobind"},
}
ENGINES = {"ddp": {}, "fsdp2": {"fsdp": "full_shard"}, "zero3": {"deepspeed": "zero3"}}


def launch(job, folder, **environment):
    assert_succeeds(start(torchrun(free_port()), job, folder, module=__name__, **ENVIRONMENT | environment))


def on_server(url, folder, **options):
    settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url, "prompts_per_step": 3}
    return tiny.sgd_trainer("grpo", folder, **settings | options)


def trained(trainer):
    engine = trainer._run.engine
    whole = engine.whole
    engine.whole = lambda for_saving=False: whole(True) if for_saving else pytest.fail("gathered to sample")
    trainer.train()
    assert max(line[GAP] for line in trainer.state.log_history) < 1e-4
    return whole_weights(trainer)


def with_lora(url, folder, **options):
    return on_server(url, folder, peft_config=LoraConfig(init_lora_weights=False), **options)


class FailsOnOne(FourTurns):
    """An error in `reset` would cost only its episodes. The lack of one ends the run."""

    reset = FourTurns.reset if RANK == 0 else None


# The jobs


def mock_server(folder):
    url = os.environ["SERVER"]
    for name, options in ENGINES.items():
        trainer = with_lora(url, folder / name, **options)
        save_file(trained(trainer), folder / f"{name}-{RANK}.safetensors")
        trainer.sample(["a"])  # one process has nothing to ask

        transfer = trainer._run.sampler.generator.transfer
        transfer.send = lambda block: 1 / 0
        with pytest.raises((ZeroDivisionError, TrainingError)[RANK], match="division by zero"):
            trainer.sample()
        with pytest.raises(UsageError, match="has no reset"):
            with_lora(url, folder / "failing", environment=FailsOnOne, **options).sample()


def real_server(folder):
    trainer = on_server(os.environ["SERVER"], folder, model=tiny.model(**SIZES), **ENGINES["fsdp2"])
    trained(trainer)
    trainer.save_model()


def tensor_parallel(folder):
    trainer = turn_trainer(folder / "run", vllm_tensor_parallel_size=2, **ENGINES["fsdp2"])
    (share,) = trainer._run.sampler.generator.engine.apply_model(lambda x: x.model.layers[0].mlp.down_proj.weight.shape)
    assert share == (128, 24)
    save_file(trained(trainer), folder / f"{RANK}.safetensors")
    trainer.sample(["a"])  # one process has nothing to ask


def turn_trainer(folder, **options):
    return vllm_trainer(folder, environment=FourTurns, prompts_per_step=3, max_steps=2, **tiny.SGD, **options)


# The tests


@pytest.mark.slow
def test_two_processes_on_a_server_give_the_update_of_one_and_fail_together(tmp_path):
    server = MockServer(tmp_path / "served")
    try:
        launch("mock_server", tmp_path, SERVER=server.url)
        expected = trained(with_lora(server.url, tmp_path / "alone"))
    finally:
        server.close()
    for name in ENGINES:
        torch.testing.assert_close(load_file(tmp_path / f"{name}-1.safetensors"), expected)


@pytest.mark.vllm
def test_an_engine_split_over_two_processes_gives_the_update_of_one(tmp_path):
    launch("tensor_parallel", tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "1.safetensors"), trained(turn_trainer(tmp_path / "alone")))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
