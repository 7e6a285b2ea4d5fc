"""A real vLLM engine."""

import importlib
import os

import psutil
import pytest
import torch
from peft import LoraConfig

from covey import TrainingError
from tests import tiny
from tests.models import wrapped
from tests.rollout.test_turns import FourTurns
from tests.run.test_resume import StopAt

pytestmark = pytest.mark.vllm
GAP = "sampling/sampling_logp_difference/max"
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64, "initializer_range": 0.05}


def colocated():
    engine = {"enforce_eager": True}
    if not torch.cuda.is_available():
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        importlib.import_module("tests.engines.vllm_cpu")
        engine["kv_cache_memory_bytes"] = 64 << 20
    settings = {"use_vllm": True, "vllm_engine_kwargs": engine, "vllm_gpu_memory_utilization": 0.05}
    return settings | {"bf16": False, "use_cpu": False}


def vllm_trainer(folder, kind="grpo", family="llama", **options):
    model = wrapped.model(family, **SIZES) if family in wrapped.FAMILIES else tiny.model(family, **SIZES)
    return tiny.trainer(kind, folder, model=model, **colocated() | {"max_steps": 4, "learning_rate": 3e-3} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8},
        {
            "kind": "rloo",
            "family": "qwen3",
            "peft_config": LoraConfig(target_modules="all-linear"),
            "top_k": 3,
            "temperature": 0.7,
        },
        {"kind": "ppo", "environment": FourTurns, "max_completion_length": 30},
        {"family": "gemma3"},
        {"family": "llava_next", "peft_config": LoraConfig(target_modules="all-linear")},
    ],
    ids=["grpo", "rloo with lora and a filter", "ppo with turns", "with a tower", "lora with a tower"],
)
def test_it_follows_the_trainer_through_training_and_a_resume(tmp_path, options):
    first = vllm_trainer(tmp_path, callbacks=[StopAt(2)], **options)
    frozen = {name: p.clone() for name, p in first.model.named_parameters() if not p.requires_grad}
    first.train()
    assert all(first.model.get_parameter(name).equal(p) for name, p in frozen.items())
    trainer = vllm_trainer(tmp_path, **options)
    trainer.train(True)
    gaps = [line[GAP] for line in trainer.state.log_history]
    print("largest gaps:", gaps)
    assert len(gaps) == 4 and max(gaps) < 1e-3
    listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert all(ip in ("127.0.0.1", "::1", "::ffff:127.0.0.1") for ip in listening), listening


def test_stale_weights_stop_the_run(tmp_path):
    trainer = vllm_trainer(tmp_path)
    assert trainer.update(trainer.sample())["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
    trainer._run.sampler.generator.send_weights = lambda network: None
    with pytest.raises(TrainingError, match="not sampling from the present weights"):
        trainer.update(trainer.sample())
