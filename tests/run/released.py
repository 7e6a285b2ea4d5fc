"""The runs and samples that the first release wrote into format-1, and the script that had it write them.

What is stored is never written again. To add a case, define it here, check out commit 38dbc8e elsewhere, and run

    PYTHONPATH=<that checkout>/src python -m tests.run.released

Every case runs in a copy of format-1 as its working directory, so that the stored files hold relative paths alone.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, TrainerCallback

from tests import tiny

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests/run/format-1"
STOP, END = 3, 7  # the step of the stored checkpoint, and the last one
SMALLEST_MARGIN = 1e-5  # rounding moves a cumulative probability by about 1e-7


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = True
            control.should_training_stop = True


class ThreeTurns:
    def reset(self):
        self.turns = 0

    def step(self, text):
        self.turns += 1
        return "fe" + "d" * self.turns, text.count("a") + len(text) / 10, self.turns == 3


def often_tied(completion_ids):
    return [float(4 in ids[:2]) for ids in completion_ids]


@dataclass
class Run:
    algorithm: str
    options: dict = field(default_factory=dict)
    processes: int = 1
    engine: dict = field(default_factory=dict)  # the options that apply only on several processes


# With a large epsilon, Adam does not blow the rounding in a tiny gradient up into a whole step.
COMMON = {"model": "start", "max_steps": END, "prompts_per_step": 2, "learning_rate": 0.02, "adam_epsilon": 0.01}
SYNCED = {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 2}
TURNS = {"environment": ThreeTurns, "reward_funcs": None, "max_completion_length": 24, "stop_token": "g"}
PPO = {"num_iterations": 2, "num_mini_batches": 2, "vf_coef": 0.5}
RUNS = {
    "inside-a-rollout": Run("grpo", SYNCED | {"steps_per_generation": 2, "num_iterations": 2}),
    "dynamic-sampling": Run("grpo", {"dynamic_sampling": True, "reward_funcs": often_tied}),
    "lora": Run("grpo", SYNCED | {"model": "models/adapter"}),
    # A resume has to draw the same first adapter from the seed, as the checkpoint has the reference's fingerprint.
    "lora-from-the-seed": Run("rloo", {"peft_config": LoraConfig(r=2), "num_mini_batches": 2}),
    "ppo-value-head": Run("ppo", PPO | {"adap_kl_ctrl": True, "horizon": 20}),
    "ppo-critic": Run("ppo", PPO | {"value_model": "models/critic", "seed": 1}),
    "environment": Run("grpo", TURNS | {"beta": 0.1, "num_iterations": 2}),
    "ddp": Run("grpo", SYNCED | {"num_iterations": 2}, processes=2),
    "fsdp2": Run("grpo", SYNCED | {"num_iterations": 2}, processes=2, engine={"fsdp": "full_shard"}),
}


def train(name, until, resume, **more):
    """Trains in `name`/run under the working directory, and saves a checkpoint at the end."""
    run = RUNS[name]
    options = COMMON | run.options | more
    tiny.trainer(run.algorithm, f"{name}/run", callbacks=[StopAt(until)], **options).train(resume)


def train_on_its_processes(name, until, resume):
    if RUNS[name].processes == 1:
        return train(name, until, resume)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc_per_node {RUNS[name].processes}"
    launcher += f" --master_addr 127.0.0.1 --master_port {port}"
    command = [sys.executable, *launcher.split(), "-m", "tests.run.released", name, str(until), str(int(resume))]
    paths = [str(ROOT / path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([*paths, str(ROOT)])
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]


def trained_weights(checkpoint):
    """All that trains, critic and value head included. Under FSDP each process has saved some rows of a weight."""
    parts = [load_file(path) for path in sorted(checkpoint.glob("covey_state-*.safetensors"))]
    names = [name for name in parts[0] if name.startswith("weights/")]
    return {name: torch.cat([part[name] for part in parts if name in part]) for name in names}


def logged_rewards(folder):
    """By step. One that goes on with the rollout in hand logs none."""
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return {str(line["step"]): line["reward"] for line in lines if "reward" in line}


FILTERS = {"temperature": 0.7, "top_k": 8, "top_p": 0.8, "repetition_penalty": 1.5}
SAMPLINGS = {
    "plain": {},
    "another seed": {"seed": 7},
    "filters": FILTERS,
    "min_p": {"min_p": 0.5},
    "environment": TURNS,
    "environment in a chat": TURNS | {"as_chat": True},
    "bloom": {"model": "models/bloom"},
    "bloom with filters": FILTERS | {"model": "models/bloom"},
}


def samples(name):
    """The token ids of two rollouts, and of an evaluation between them."""
    evaluated = []

    def note(prompts, completion_ids):
        evaluated.extend(list(ids) for ids in completion_ids)
        return [0.0] * len(prompts)

    def ids_of(rollouts):
        return {
            "prompts": [group.prompt.ids for group in rollouts.groups],
            "completions": [completion.ids for completion in rollouts.completions],
        }

    options = {"model": "start", "prompts_per_step": 2, "num_generations": 2} | SAMPLINGS[name]
    trainer = tiny.trainer(**options | {"reward_funcs": note})
    first = ids_of(trainer.sample())
    trainer.evaluate(tiny.rows(["ab", "fed"]))
    return {"first": first, "evaluation": evaluated, "second": ids_of(trainer.sample())}


@contextlib.contextmanager
def no_draw_on_an_edge():
    """Fails if another CPU's rounding could change a token. The release draws with `torch.searchsorted`."""
    search = torch.searchsorted

    def checked(cumulative, draws, **options):
        margin = (cumulative - draws).abs().min()
        assert margin > SMALLEST_MARGIN, f"A draw is {margin:.1g} from another token. Give the case another seed."
        return search(cumulative, draws, **options)

    with mock.patch.object(torch, "searchsorted", checked):
        yield


def write_models():
    """The starting models other than format-1/start."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
    tiny.saved("models/critic", tiny.classifier(num_attention_heads=2, num_key_value_heads=1, **sizes))
    tiny.saved("models/bloom", tiny.model("bloom", hidden_size=8, n_layer=1, n_head=2))
    adapter = LoraConfig(r=2, init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained("start"), adapter).save_pretrained("models/adapter")
    Path("models/adapter/README.md").unlink()
    shutil.copytree("models", STORED / "models")


def write_run(name):
    folder, draft = Path(name, "run"), Path("drafts", name)
    train_on_its_processes(name, STOP, resume=False)
    shutil.copytree(folder, draft / "run", ignore=shutil.ignore_patterns(".lock", "report.html"))
    train_on_its_processes(name, END, resume=True)
    save_file(trained_weights(folder / f"checkpoint-{END}"), draft / "final-weights.safetensors")
    (draft / "rewards.json").write_text(json.dumps(logged_rewards(folder)) + "\n")
    shutil.copytree(draft, STORED / name)


def write_samples():
    path = STORED / "samples.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    stored |= {name: samples(name) for name in SAMPLINGS if name not in stored}
    lines = [f"{json.dumps(name)}: {json.dumps(ids)}" for name, ids in stored.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_what_is_missing():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        shutil.copytree(STORED, ".", dirs_exist_ok=True)
        if not (STORED / "models").exists():
            write_models()
        for name in RUNS:
            if not (STORED / name).exists():
                write_run(name)
        write_samples()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        with no_draw_on_an_edge():
            write_what_is_missing()
    else:  # one of a launch's processes
        name, until, resume = sys.argv[1:]
        with contextlib.nullcontext() if "PYTEST_CURRENT_TEST" in os.environ else no_draw_on_an_edge():
            train(name, int(until), resume == "1", **RUNS[name].engine)
