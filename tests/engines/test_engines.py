"""Two real processes on loopback, under each real engine."""

import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from covey import UsageError
from tests import plain, tiny
from tests.engines import sharding, worker
from tests.models import wrapped
from tests.run.test_resume import logs

pytestmark = pytest.mark.slow
ENGINES = ["ddp", "fsdp2", "zero2", "zero3"]
ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
ENVIRONMENT["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # for ninja


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start(launcher, *arguments, module=worker.__name__, **environment):
    command = [sys.executable, "-m", *launcher.split(), "-m", module, *arguments]
    return subprocess.Popen(
        command, cwd=ROOT, env=ENVIRONMENT | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def torchrun(port, processes=2, nodes=1, node=0):
    sizes = f"--nnodes {nodes} --node_rank {node} --nproc_per_node {processes}"
    return f"torch.distributed.run {sizes} --master_addr 127.0.0.1 --master_port {port}"


def accelerate(engine):
    return f"accelerate.commands.launch --config_file launchers/{engine}.yaml --main_process_port {free_port()}"


def finish(process, timeout=600):
    try:
        return process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        process.terminate()
        pytest.fail(process.communicate()[0][-6000:])


def assert_succeeds(process, timeout=600):
    said = finish(process, timeout)
    assert process.returncode == 0, said[-6000:]


@pytest.fixture(scope="module", params=ENGINES)
def launch(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    assert_succeeds(start(accelerate(request.param), "updates", folder))
    return folder, json.loads((folder / "shares.json").read_text())


@functools.cache
def alone(case):
    with tempfile.TemporaryDirectory() as folder:
        return *worker.run_case(case, folder), logs(Path(folder))[0]


@pytest.mark.parametrize("case", worker.CASES)
def test_two_processes_give_the_update_and_the_metrics_of_one(launch, case):
    _, before, after, lines = alone(case)
    ours = load_file(launch[0] / case / "trained.safetensors")
    torch.testing.assert_close(ours, after, atol=1e-5, rtol=0)
    plain.assert_same_update(before, ours, after)
    for line, expected in zip(logs(launch[0] / case)[0], lines, strict=True):
        for name in expected.keys() - {"tokens/computed"}:
            assert line[name] == (None if expected[name] is None else pytest.approx(expected[name], 1e-3, 1e-4)), name


def test_state_is_really_sharded(launch):
    shares = dict(launch[1])
    engine = shares.pop("engine")
    assert launch[0].name.startswith(engine.lower().replace("-", ""))
    assert shares.pop("optimizer") == pytest.approx(1 if engine == "DDP" else 0.5, abs=0.02)
    assert shares == pytest.approx(dict.fromkeys(shares, 1 if engine in ("DDP", "ZeRO-2") else 0.5), abs=0.02)
    assert len(list(launch[0].glob("parts/checkpoint-3/covey_state-*"))) == (1 if engine == "DDP" else 2)


def findings(launch, check):
    """Of each process. Some checks are only for engines that shard the weights."""
    found = json.loads((launch[0] / "findings.json").read_text())
    if check not in found[0]:
        assert launch[1]["engine"] in ("DDP", "ZeRO-2")
        pytest.skip("the weights are whole")
    return [each[check] for each in found]


def test_a_bf16_run_starts_at_no_kl_and_gives_the_update_of_one_process(launch, tmp_path):
    for found in findings(launch, "mixed_precision"):
        kl, with_the_reference_in_fp32 = found["kl"]
        # DeepSpeed's hooks keep fused blocks from the policy alone, which then rounds otherwise than its reference.
        assert kl == with_the_reference_in_fp32 <= (1e-4 if launch[1]["engine"] == "ZeRO-3" else 0)
    (expected := sharding.mixed_precision_trainer(tmp_path)).train()
    saved = load_file(launch[0] / "mixed_precision/model.safetensors")
    assert {weight.dtype for weight in saved.values()} == {torch.float32}
    plain.assert_same_update(tiny.weights(tiny.model()), saved, tiny.weights(expected.model), 0.1)


def test_weights_are_gathered_in_bf16_and_gradients_reduced_in_fp32(launch):
    for found in findings(launch, "mixed_precision"):
        if launch[1]["engine"] == "FSDP2":
            assert (found["read as"], found["reduced as"]) == (["torch.bfloat16"], ["torch.float32"])
        narrowed = 2 + 2 * (12 * 32 + 5 * 32) / tiny.model().num_parameters()  # the embedding and the norms
        assert found["bytes a weight"] == pytest.approx({"FSDP2": 2, "ZeRO-3": narrowed}.get(launch[1]["engine"], 4))


def test_bf16_weights_leave_rotary_frequencies_exact_and_train_a_value_head(launch):
    head = "torch.bfloat16" if launch[1]["engine"].startswith("ZeRO") else "torch.float32"
    for found in findings(launch, "half_weights"):
        assert found == {"rotary is exact": True, "head type": head, "head learnt": True}


def test_the_memory_formula_gives_the_bytes_that_each_process_holds(launch):
    for found in findings(launch, "formula"):
        for case in found.values():
            assert case["real"] == pytest.approx(case["predicted"], rel=0.01)


def test_all_processes_sample_from_the_shards_when_one_has_no_room_to_gather(launch, tmp_path):
    assert findings(launch, "crowded") == [[0, 3], [0, 3]]
    (expected := sharding.crowded_trainer(tmp_path)).train()
    saved = load_file(launch[0] / "crowded/model.safetensors")
    torch.testing.assert_close(saved, tiny.weights(expected.model), atol=2e-5, rtol=0)


def test_bitsandbytes_and_mixed_types_are_refused_at_the_start_where_they_cannot_work(launch):
    if launch[1]["engine"] != "FSDP2":
        pytest.skip("only FSDP2 refuses them")
    for of_the_optimizer, of_the_types in findings(launch, "refusal"):
        assert "optim=adamw_8bit cannot go with FSDP2" in of_the_optimizer and "of several types" in of_the_types


def test_no_process_holds_a_whole_model_while_loading(launch):
    for peak in findings(launch, "loading"):
        assert peak["before sharding"] < 0.4  # of one model, with three loaded
        if launch[1]["engine"] == "FSDP2":
            assert peak["in all"] < 4 / 2 + 0.4
        else:
            assert peak["all but DeepSpeed's own"] < 3 / 2 + 0.4 and peak["whole weights handed to DeepSpeed"] == 0


def test_the_final_model_is_an_ordinary_folder(launch):
    torch.testing.assert_close(
        tiny.weights(AutoModelForCausalLM.from_pretrained(launch[0] / "grpo")),
        tiny.weights(alone("grpo")[0].model),
        atol=1e-5,
        rtol=0,
    )


def test_a_tower_is_saved_as_it_was(launch):
    before = tiny.weights(wrapped.model())
    after = tiny.weights(AutoModelForCausalLM.from_pretrained(launch[0] / "grpo wrapped"))
    assert all(after[name].equal(weight) == wrapped.of_the_tower(name) for name, weight in before.items())


def test_resuming_is_exact_and_works_on_another_number_of_processes(launch, tmp_path):
    folder, shares = launch
    assert logs(folder / "parts") == logs(folder / "whole")
    trainer = worker.resumable(tmp_path)
    if shares["engine"].startswith("ZeRO"):
        with pytest.raises(UsageError, match="ZeRO resumes only as it was saved"):
            trainer.train(folder / "parts/checkpoint-3")
    else:
        trainer.train(folder / "parts/checkpoint-3")
        torch.testing.assert_close(
            worker.whole_weights(trainer), load_file(folder / "whole/trained.safetensors"), atol=1e-5, rtol=0
        )


def test_the_gradient_is_sent_during_the_backward_pass_and_survives_a_retry(tmp_path):
    assert_succeeds(start(torchrun(free_port()), "overlapping", tmp_path))
    (expected := tiny.sgd_trainer("grpo", tmp_path / "alone", prompts_per_step=3)).train()
    for rank in (0, 1):
        ours = load_file(tmp_path / f"{rank}.safetensors")
        torch.testing.assert_close(ours, worker.whole_weights(expected), atol=1e-5, rtol=0)


def test_two_nodes_train_and_resume_on_three_processes(tmp_path):
    for counts, last in (((1, 1), 3), ((2, 1), 6)):
        port = free_port()
        nodes = [
            start(torchrun(port, counts[node], 2, node), "nodes", tmp_path / "run", ACCELERATE_USE_FSDP="true")
            for node in (0, 1)
        ]
        said = [finish(node) for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], said
        assert f"{sum(counts)} processes under FSDP2" in said[0] and logs(tmp_path / "run")[0][-1]["step"] == last
    expected = worker.resumable(tmp_path / "alone", prompts_per_step=4)
    expected.train()
    assert logs(tmp_path / "run")[0][-1]["kl"] == pytest.approx(expected.state.log_history[-1]["kl"], rel=1e-3)


def test_a_reward_that_raises_on_one_process_stops_all_with_a_checkpoint(tmp_path):
    said = finish(process := start(torchrun(free_port()), "raising_reward", tmp_path, ACCELERATE_USE_FSDP="true"), 120)
    assert (
        process.returncode != 0 and "the judge is down" in said and (tmp_path / "checkpoint-2/checkpoint.json").exists()
    )


@pytest.mark.parametrize(("raising", "sharded"), [("1", "false"), ("01", "true")])
def test_a_callback_that_raises_on_one_process_or_on_all_saves_first(raising, sharded, tmp_path):
    def launched(*, fails):
        settings = {"RAISING": raising, "ACCELERATE_USE_FSDP": sharded}
        said = finish(process := start(torchrun(free_port()), "raising_callback", tmp_path / "parts", **settings), 180)
        assert (process.returncode != 0) == fails, said[-6000:]
        return said

    assert "checkpoint-3. To go on" in launched(fails=True)
    launched(fails=False)
    (whole := worker.resumable(tmp_path / "whole", prompts_per_step=4)).train()
    torch.testing.assert_close(
        load_file(tmp_path / "parts/final/model.safetensors"), tiny.weights(whole.model), atol=2e-5, rtol=0
    )


def test_a_failure_ends_a_busy_process_on_another_node_within_a_minute(tmp_path):
    port = free_port()
    nodes = [start(torchrun(port, 1, 2, node), "raising_while_the_other_is_busy", tmp_path) for node in (0, 1)]
    for node in nodes:
        assert "the judge is down" in finish(node, 150) and node.returncode != 0
    assert time.time() - (tmp_path / "run.json").stat().st_mtime < 60
