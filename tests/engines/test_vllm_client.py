"""Training against a mock vLLM server. Each test names its own, so none calls the default address."""

import copy
import itertools
import socket
import sys
import threading
import types

import pytest
import torch
from peft import LoraConfig

from covey import GRPOConfig, TrainingError, UsageError
from covey.generate import vllm_client, vllm_server, vllm_transfer
from covey.generate.vllm_client import Client
from covey.generate.vllm_settings import ServerSettings
from covey.run.banner import opening_lines
from covey.wiring.vllm import tell_of_unused_options
from tests import plain, tiny
from tests.engines.mock_vllm import MockServer, Refusal
from tests.engines.test_vllm import GAP
from tests.rollout.test_turns import FourTurns, talker
from tests.run.test_resume import StopAt

COMPLETIONS = "/v1/completions"


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start(model=None, **settings):
        servers.append(MockServer(tmp_path / f"served-{len(servers)}", model, **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def nccl(server, monkeypatch):
    """A trainer on the CPU then sends as one on a GPU does."""
    for name, module in server.library().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(vllm_transfer, "_obstacle_to_nccl", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)


def trainer_on(server, *where, **options):
    return tiny.sgd_trainer(*where, use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url, **options)


def samples(trainer):
    return [row.ids for row in trainer.sample().completions]


def assert_plain_updates(trainer, temperature):
    for _ in range(2):
        start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
        rewards = trainer.score(rollouts)
        assert trainer.update(rollouts)[GAP] < 1e-4
        expected = plain.grpo(start, rollouts, plain.grpo_advantages(rewards, 4), temperature=temperature)
        plain.assert_same_update(start, trainer.model, expected)


def raising(error):
    def route(*_):
        raise error

    return route


def fast_clock(monkeypatch, module):
    """Each look at it takes 1,000 seconds."""
    ticks = itertools.count(step=1000)
    monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: next(ticks), sleep=lambda _: None))


@pytest.mark.parametrize("route", ["a folder", "NCCL"])
@pytest.mark.parametrize("lora", [False, True])
def test_each_update_is_the_plain_one(request, server, tmp_path, route, lora):
    if route == "NCCL":
        request.getfixturevalue("nccl")
    adapter = {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False)} if lora else {}
    trainer = trainer_on(server, "grpo", tmp_path / "run", temperature=1.3, **adapter)
    assert f"{server.url}, which gets weights through {route}" in opening_lines(trainer._run, 1)[2]
    assert_plain_updates(trainer, 1.3)
    assert not list(tmp_path.glob("run/.vllm*"))


def test_the_order_of_a_transfer(server, nccl):
    trainer = trainer_on(server, vllm_group_port=1234)
    server.calls.clear()
    trainer.sample(["a"])
    trainer.sample(["a"])
    blocks = 5  # the embeddings, two layers, the norm and the head
    update = ["/start_weight_update", *["/update_weights"] * blocks, "/finish_weight_update"]
    update += ["/reset_prefix_cache", "/resume", COMPLETIONS]
    joining = ["/get_world_size", "/init_weight_transfer_engine"]
    assert [path for path, _ in server.calls] == ["/pause", *joining, *update, "/pause", *update]
    meeting = {"master_address": "127.0.0.1", "master_port": 1234, "rank_offset": 1, "world_size": 3, "packed": True}
    assert server.bodies("/init_weight_transfer_engine") == [{"init_info": meeting}]
    assert trainer._run.sampler.generator.transfer.group.group.store is None


def test_a_server_is_taken_over_from_another_trainer(server, nccl):
    first, second = trainer_on(server), trainer_on(server, model=tiny.model(seed=2))
    server.update, server.is_paused = {}, True  # as a trainer that was killed leaves it
    for trainer in (first, second, first):
        assert trainer.update(trainer.sample(["a"]))[GAP] < 1e-4
    assert len(server.bodies("/init_weight_transfer_engine")) == 3


def test_siblings_share_a_call_and_batching_changes_no_sample(server):
    together = samples(trainer_on(server))
    assert [body["n"] for body in server.bodies(COMPLETIONS)] == [4, 4, 4]
    assert len(set(map(tuple, together))) > 8

    rows, most, lock = [], [], threading.Lock()

    def counted(body):
        with lock:
            rows.append(body["n"])
            most.append(sum(rows))
        reply = server.complete(body)
        with lock:
            rows.remove(body["n"])
        return reply

    server.routes[COMPLETIONS] = counted
    assert samples(trainer_on(server, local_rollout_forward_batch_size=3)) == together
    assert max(most) == 3


def test_turns_under_ppo(serve):
    server = serve(talker(seed=9))
    options = {"model": talker(), "environment": FourTurns, "reward_funcs": None, "max_completion_length": 30}
    trainer = trainer_on(server, "ppo", per_device_train_batch_size=4, **options)
    trainer.train()
    assert max(line[GAP] for line in trainer.state.log_history) < 1e-4
    assert len(server.bodies(COMPLETIONS)) > 10


def test_a_filter_goes_with_raw_logprobs(serve):
    trainer = trainer_on(serve(logprobs_mode="raw_logprobs"), top_k=2, temperature=0.7)
    start, rollouts = copy.deepcopy(trainer.model), trainer.sample()
    assert trainer.update(rollouts)[GAP] < 1e-4
    for prompt, ids, _ in plain.pairs(rollouts):
        best = plain.distribution(start, prompt, ids).topk(2).indices
        assert (best == torch.tensor(ids)[:, None]).any(1).all()


def test_stop_strings_end_a_turn_where_the_trainer_finds_them(serve):
    options = {"generation_kwargs": {"stop_strings": ["a", "ce"]}}
    server = serve()
    stopped = samples(trainer_on(server, **options))
    assert server.tokens == sum(map(len, stopped))
    blind = serve(skip_tokenizer_init=True)
    assert samples(trainer_on(blind, **options)) == stopped and blind.tokens > server.tokens
    other = serve()
    other.tokenizer = tiny.tokenizer("gfedcba ")
    assert samples(trainer_on(other, **options)) == stopped


def test_a_resume_may_use_another_server(serve, tmp_path, said):
    whole = trainer_on(serve(), max_steps=3)
    whole.train()
    trainer_on(serve(), "grpo", tmp_path / "run", max_steps=3, callbacks=[StopAt(1)]).train()
    address = {"vllm_server_host": "127.0.0.1", "vllm_server_port": serve().port}
    resumed = tiny.sgd_trainer("grpo", tmp_path / "run", max_steps=3, use_vllm=True, vllm_mode="server", **address)
    resumed.train(True)
    torch.testing.assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), atol=0, rtol=0)
    assert "vllm_server" not in said.text


def test_a_server_that_ignores_the_weights_stops_the_run(server):
    server.routes["/collective_rpc"] = lambda _: None
    with pytest.raises(TrainingError, match="not sampling from the present weights"):
        trainer_on(server).train()


@pytest.mark.parametrize(
    ("settings", "options", "advice"),
    [
        ({"logprobs_mode": "raw_logprobs"}, {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ({"logprobs_mode": "raw_logits"}, {}, "--logprobs-mode processed_logprobs"),
        ({}, {"top_p": 0.9}, "--logprobs-mode raw_logprobs"),
        ({"max_model_len": 17}, {}, "--max-model-len 18"),
        ({"override_generation_config": {"max_new_tokens": 4}}, {}, "max_new_tokens"),
        ({"logits_processors": ["mine"]}, {}, "--logits-processors"),
        ({"model": tiny.model(num_hidden_layers=3)}, {}, "num_hidden_layers is 3, not 2"),
        ({"model": tiny.model("qwen3")}, {}, "model_type is 'qwen3', not 'llama'"),
        ({"model": tiny.model(tie_word_embeddings=True)}, {}, "ties the head"),
        ({"hf_overrides": {"vocab_size": 13}}, {}, "vocab_size is 13"),
    ],
)
def test_a_server_that_does_not_fit_is_refused_at_once(serve, settings, options, advice):
    with pytest.raises(UsageError, match=advice):
        trainer_on(serve(**settings), **options)


def test_a_server_without_development_mode_is_refused(server):
    del server.routes["/server_info"]
    with pytest.raises(UsageError, match="VLLM_SERVER_DEV_MODE=1"):
        trainer_on(server)


def test_rows_can_be_cut_to_the_servers_length_and_edits_are_checked(serve, said):
    server = serve(max_model_len=12, dtype="torch.bfloat16")
    trainer = trainer_on(server, vllm_max_model_length=12)
    assert "--dtype float32" in said.text
    trainer.sample()
    assert max(len(body["prompt"]) + body["max_tokens"] for body in server.bodies(COMPLETIONS)) == 12
    trainer.args.top_k = 2
    with pytest.raises(UsageError, match="raw_logprobs"):
        trainer.sample()
    trainer.args.top_k = 0
    trainer.args.vllm_server_timeout = 5
    with pytest.raises(UsageError, match="vllm_server_timeout cannot change"):
        trainer.train()


def test_on_a_gpu_nccl_is_chosen_if_it_can_work(server, monkeypatch, tmp_path, said):
    def route():
        client = Client(server.url, 60)
        return vllm_transfer.choose_transfer(
            client, ServerSettings.of(client), torch.device("cuda", 0), 1, tmp_path
        ).name

    monkeypatch.setitem(sys.modules, "vllm", server.library()["vllm"])
    assert route() == "NCCL"
    sys.modules["vllm"].__version__ = "0.34.0"
    assert route() == "a folder" and "the trainer 0.34.0" in said.text
    server.config["weight_transfer_config"] = None
    assert route() == "a folder" and "--weight-transfer-config" in said.text
    server.config["load_config"]["load_format"] = "dummy"
    with pytest.raises(UsageError, match="--load-format dummy"):
        route()


def test_it_waits_for_a_server_but_not_for_ever(server, monkeypatch):
    statuses = [503, 503]
    server.routes["/health"] = lambda _: statuses and raising(Refusal(statuses.pop()))()
    fast_clock(monkeypatch, vllm_client)
    Client(server.url, 10_000).wait_until_up()
    assert len(server.bodies("/health")) == 3
    with socket.socket() as taken:  # bound, so that the port is ours, and not listening
        taken.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="No vLLM server was ready"):
            Client(f"http://127.0.0.1:{taken.getsockname()[1]}", 2500).wait_until_up()


def test_no_proxy_is_used_on_loopback_and_a_key_is_sent(serve, monkeypatch):
    server, proxy = serve(), serve()
    for name, value in {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": "", "VLLM_API_KEY": "k"}.items():
        monkeypatch.setenv(name, value)
    Client(f"{server.url}/v1/", 60).wait_until_up()
    assert (proxy.calls, server.authorization) == ([], "Bearer k")


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        (COMPLETIONS, ConnectionError(), "down or out of reach"),
        (COMPLETIONS, Refusal(401), "VLLM_API_KEY"),
        ("/collective_rpc", FileNotFoundError(), "under that path"),
    ],
)
def test_a_failure_is_named_and_the_next_try_works(server, tmp_path, path, error, message):
    trainer = trainer_on(server, "grpo", tmp_path / "run")
    working, server.routes[path] = server.routes[path], raising(error)
    with pytest.raises(TrainingError, match=message):
        trainer.sample(["a"])
    assert not list(tmp_path.glob("run/.vllm*"))
    server.routes[path] = working
    assert trainer.update(trainer.sample())[GAP] < 1e-4


def test_a_completion_that_the_server_broke_off_is_not_trained_on(server):
    server.routes[COMPLETIONS] = lambda body: server.complete(body | {"max_tokens": 2})
    with pytest.raises(TrainingError, match="at 2 tokens of 9"):
        trainer_on(server).sample()


def test_a_silent_server_is_waited_for_only_while_it_computes(server, monkeypatch):
    trainer = trainer_on(server)
    counts = iter([1, 2, 3, 3])
    server.routes["/metrics"] = lambda _: f"vllm:prompt_tokens_total{{}} {next(counts)}\nvllm:other_total 9\n"
    server.routes[COMPLETIONS] = lambda _: server.released.wait()
    fast_clock(monkeypatch, vllm_server)
    with pytest.raises(TrainingError, match="has computed no token"):
        trainer.sample()
    assert len(server.bodies("/metrics")) == 4


@pytest.mark.parametrize("server_hangs", [False, True])
def test_a_broadcast_that_nobody_receives_is_given_up(server, nccl, server_hangs):
    trainer = trainer_on(server)
    trainer.sample(["a"])
    producers = sys.modules["vllm.distributed.weight_transfer.packed_tensor"]
    producers.packed_nccl_broadcast_producer = lambda *_: server.released.wait()
    server.routes["/update_weights"] = (lambda _: server.released.wait()) if server_hangs else raising(MemoryError())
    client = trainer._run.sampler.generator.client
    if server_hangs:  # from the last call that is answered
        server.routes["/start_weight_update"] = lambda _: setattr(client, "timeout", 0.01)
    with pytest.raises(TrainingError, match="vllm_server_timeout" if server_hangs else "MemoryError"):
        trainer.sample(["a"])
    assert server.bodies("destroy") and server.is_paused


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"use_vllm": False, "vllm_mode": "server"}, "vllm_mode is not used"),
        ({"vllm_server_port": 1}, "vllm_server_port is not used"),
        ({"vllm_mode": "server", "vllm_tensor_parallel_size": 2}, "vllm_tensor_parallel_size is not used"),
        ({"vllm_mode": "server", "vllm_server_base_url": "http://a", "vllm_server_host": "b"}, "vllm_server_host is"),
        ({"vllm_mode": "server", "vllm_server_port": 1, "vllm_group_port": None}, ""),
    ],
)
def test_an_option_with_no_job_in_the_mode_is_told_of(said, options, told):
    tell_of_unused_options(GRPOConfig(**{"use_vllm": True} | options))
    assert told in said.text and len(said.messages) == bool(told)


@pytest.mark.parametrize(("dtype", "limit"), [("torch.float32", 0.01), ("torch.bfloat16", 0.2)])
def test_the_limit_of_the_gap_allows_for_the_servers_type(serve, dtype, limit):
    assert trainer_on(serve(dtype=dtype))._run.measurer.generator.largest_gap == limit


@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_sampling_ahead_weighs_by_the_servers_logprobs(server, kind):
    trainer = trainer_on(server, kind, max_staleness=1, max_steps=3)
    models, minibatches = [], []
    trainer.add_callback(tiny.on("on_step_begin", lambda model, **_: models.append(copy.deepcopy(model))))
    trainer.add_callback(tiny.on("on_pre_optimizer_step", lambda **_: minibatches.append(trainer._run.experience)))
    trainer.train()
    last = minibatches[-1]
    assert last.measured.correction is None
    for (branch,), old in zip(last.batch.rows, last.measured.old, strict=True):
        prompt, ids = list(branch.ids[: branch.start]), list(branch.ids[branch.start :])
        expected = plain.logprobs(models[1], prompt, ids, trainer.args.temperature)
        torch.testing.assert_close(old[: len(ids)], expected, atol=1e-4, rtol=0)


def test_a_server_that_ignores_the_weights_stops_a_run_that_samples_ahead(server):
    trainer = trainer_on(server, max_staleness=2, max_steps=8, learning_rate=0.5)
    generator = trainer._run.sampler.generator
    trainer.add_callback(tiny.on("on_step_end", lambda **_: setattr(generator, "send_weights", lambda network: None)))
    with pytest.raises(TrainingError, match="not sampling from the present weights"):
        trainer.train()
    assert trainer.state.global_step == 1
