"""What each process of a launch runs: `python -m tests.engines.worker JOB FOLDER`. The launcher names the engine."""

import json
import os
import sys
import tempfile
import threading
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch.nn.utils import get_total_norm

from covey.parallel.shards import full, local
from tests import families, held, tiny
from tests.engines import sharding
from tests.models import wrapped
from tests.run.test_resume import StopAt

RANK = int(os.environ.get("RANK", 0))


def one_group_counts(completion_ids, prompts, log_metric):
    """So that one process has nothing to train on, and only one logs."""
    if "cabbage" in prompts:
        log_metric("only_here", 1)
    return [score * (prompt == "cabbage") for score, prompt in zip(tiny.count_a(completion_ids), prompts, strict=True)]


def out_of_memory_once(model):
    """On one process, at the end of the step's last backward pass, when most of the gradient has been sent."""
    failed = []

    def fail(_):
        if RANK == 1 and not failed:
            failed.append(True)
            raise torch.OutOfMemoryError

    model.get_input_embeddings().weight.register_hook(fail)
    return failed


_SCRATCH = tempfile.TemporaryDirectory()


def named(model):
    """The first process's folder, as transformers saves on no other."""
    folder = [held.named(Path(tempfile.mkdtemp(dir=_SCRATCH.name), "named"), model) if RANK == 0 else None]
    if torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(folder)
    return folder[0]


SPLIT = {"max_tokens_per_microbatch": 25, "local_rollout_forward_batch_size": 3}
SYNC = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}
CASES = {
    "grpo": lambda: (
        SPLIT
        | SYNC
        | {"gradient_checkpointing": True, "max_grad_norm": 0.5, "model": tiny.model(tie_word_embeddings=True)}
    ),
    "grpo idle": lambda: {"reward_funcs": one_group_counts, "shuffle_dataset": False},
    "grpo lora": lambda: {
        "peft_config": LoraConfig(init_lora_weights=False),
        "beta": 0.1,
        "reward_model": tiny.classifier(),
    },
    "grpo named": lambda: {  # whose experts transformers joins as it loads
        "model": named(tiny.model("mixtral", tie_word_embeddings=True, **sharding.WIDE)),
        "ref_model": named(tiny.model(seed=3, **sharding.WIDE)),
        "beta": 0.01,
    },
    "ppo named": lambda: {
        "model": named(tiny.model(**sharding.WIDE)),
        "peft_config": LoraConfig(init_lora_weights=False),
        "reward_model": named(tiny.classifier(**sharding.WIDE)),
        "value_model": named(tiny.model(**sharding.WIDE)),  # whose head is drawn as it loads
        "num_ppo_epochs": 1,
        "learning_rate": 0.005,
    },
    "grpo plain": lambda: {"model": tiny.model("bloom"), "loss_type": "grpo", "top_entropy_quantile": 0.5},
    "grpo wrapped": lambda: SYNC | {"model": wrapped.model(), "weight_decay": 0.5},
    "grpo wrapped lora": lambda: {
        "model": wrapped.model("qwen3_vl"),
        "peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False),
        "beta": 0.1,
        "reward_model": wrapped.classifier(),
    },
    "grpo hybrid": lambda: (
        SPLIT | {"model": families.model("qwen3_5"), "beta": 0.1, "gradient_checkpointing": True, "max_grad_norm": 0.5}
    ),
    "rloo hybrid": lambda: {
        "model": families.model("falcon_h1"),
        "peft_config": LoraConfig(target_modules=["in_proj"], init_lora_weights=False),
        "ds3_gather_for_generation": False,
    },
    "rloo": lambda: SPLIT | {"ds3_gather_for_generation": False, "normalize_advantages": True},
    "ppo": lambda: {"whiten_rewards": True, "num_ppo_epochs": 2, "num_mini_batches": 2},
    "ppo critic": lambda: (
        SPLIT
        | {"value_model": tiny.classifier(), "num_ppo_epochs": 1, "peft_config": LoraConfig(init_lora_weights=False)}
    ),
}


def whole_weights(trainer):
    engine = trainer._run.engine
    return {name: full(p).clone() for name, p in engine.trained.items()}


def share_of(module):
    """The share of a module's weights that this process holds."""
    parameters = list(module.parameters())
    here = sum(getattr(p, "ds_tensor", local(p)).numel() for p in parameters)
    return here / sum(getattr(p, "ds_numel", p.numel()) for p in parameters)


def run_case(case, folder):
    trainer = tiny.sgd_trainer(
        case.split()[0], folder, prompts_per_step=3, eval_dataset=tiny.rows(["a"]), **CASES[case]()
    )
    start = whole_weights(trainer)
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    return trainer, start, whole_weights(trainer)


def save_each(cases, run_case, folder):
    """For a test file that is its own launch's program. Its `run_case` gives the weights before and after."""
    for case in cases:
        _, weights = run_case(case, Path(folder, case))
        if RANK == 0:
            save_file(weights, Path(folder, case, "trained.safetensors"))


def resumable(folder, **more):
    options = SYNC | {"max_steps": 6, "num_iterations": 2, "num_generations": 2, "per_device_train_batch_size": 4}
    return tiny.trainer("grpo", folder, adam_epsilon=1e-4, **options, **more)


def updates(folder):
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "true"  # the default of accelerate's flag
    shares = {}
    for case in CASES:
        trainer, _, end = run_case(case, folder / case)
        run = trainer._run
        if RANK == 0:
            save_file(end, folder / case / "trained.safetensors")
        if case == "grpo lora":
            shares["reward"] = share_of(run.scorer.sources["reward_model"].model)
        if case == "ppo critic":
            shares |= {
                "critic": share_of(run.engine.network.critic),
                "reference": share_of(run.reference.network),
            }

    ends = []
    for name, callbacks, resume in (("whole", [], None), ("parts", [StopAt(3)], None), ("parts", [], True)):
        trainer = resumable(folder / name, callbacks=callbacks)
        trainer.train(resume)
        ends.append(whole_weights(trainer))
    torch.testing.assert_close(ends[0], ends[2], atol=0, rtol=0)
    engine = trainer._run.engine
    moments = sum(local(state["exp_avg"]).numel() for state in engine.optimizer.state.values())
    shares |= {"policy": share_of(engine.network), "optimizer": moments / sum(x.numel() for x in ends[0].values())}
    findings = sharding.findings(folder, engine)
    if RANK == 0:
        (folder / "findings.json").write_text(json.dumps(findings))
        save_file(ends[0], folder / "whole/trained.safetensors")
        (folder / "shares.json").write_text(json.dumps(shares | {"engine": engine.name}))


def overlapping(folder):
    model, sent, sent_by_then, norms = tiny.model(), [], [], []
    model.get_input_embeddings().weight.register_hook(lambda _: sent_by_then.append(len(sent)))
    failed = out_of_memory_once(model)
    read = tiny.on(
        "on_pre_optimizer_step", lambda **_: norms.append(get_total_norm([p.grad for p in model.parameters()]))
    )
    trainer = tiny.sgd_trainer("grpo", folder, model=model, prompts_per_step=3, callbacks=[read])
    world = trainer._run.engine.world
    world.start_sum_ = lambda tensor: sent.append(1) or type(world).start_sum_(world, tensor)
    trainer.train()
    assert bool(failed) == (RANK == 1) and sent_by_then[0] == len(list(model.parameters())) - 1
    assert [float(norm) for norm in norms] == [line["grad_norm"] for line in trainer.state.log_history]
    save_file(whole_weights(trainer), folder / f"{RANK}.safetensors")


def nodes(folder):
    resume = (folder / "run.json").exists()
    resumable(folder, callbacks=[] if resume else [StopAt(3)]).train(resume)


def raising_reward(folder):
    def reward(completion_ids, trainer_state):
        assert not (RANK == 1 and trainer_state.global_step == 2), "the judge is down"
        return tiny.count_a(completion_ids)

    tiny.trainer("grpo", folder, reward_funcs=reward, max_steps=5).train()


def raising_callback(folder):
    """On the processes that RAISING names. A second start goes on from there."""

    def fail(state, **_):
        assert not (str(RANK) in os.environ["RAISING"] and state.global_step == 3), "the callback failed"

    resume = (folder / "run.json").exists()
    trainer = resumable(folder, callbacks=[] if resume else [tiny.on("on_step_end", fail)], save_strategy="steps")
    trainer.train(resume)
    if trainer.is_fsdp_enabled or trainer.is_world_process_zero():
        trainer.save_model(folder / "final")
    trainer.end()


def raising_while_the_other_is_busy(folder):
    def reward(**_):
        assert RANK == 0, "the judge is down"
        threading.Event().wait(600)

    tiny.trainer("grpo", folder, reward_funcs=reward).train()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
