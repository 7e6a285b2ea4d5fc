"""`covey check`, on tiny models."""

import pytest
import torch

from covey import trials
from covey.check import speed, stand_ins
from covey.check.exactness import Gap
from covey.cli import check, main
from covey.cpu import products
from covey.generate import draws
from covey.models.network import Network
from tests import families, tiny


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setitem(stand_ins.SHAPES, "tiny", (64, 32, 48, 2, 2, 1))
    monkeypatch.setitem(check.WORK, "cpu", check.Work("tiny", 4, 64))
    monkeypatch.setattr(speed, "matrix_rate", lambda *_: 1e12)
    monkeypatch.setattr(speed, "memory_rate", lambda *_: 1e9)
    monkeypatch.setattr(trials, "outcomes", {})
    monkeypatch.setattr(trials, "unused", {})
    monkeypatch.setattr(products, "has_instructions_for", lambda _: True)


@pytest.mark.parametrize("flags", [[], ["--bf16", "--use_peft"], ["--dtype", "bfloat16"]])
def test_it_passes_with_no_model_and_tells_of_the_machine_and_the_paths(flags, capsys):
    assert main(["check", "--use_cpu", *flags]) == 0
    out = capsys.readouterr().out
    for expected in (
        f"torch {torch.__version__}",
        "A decode step, 4 rows of 64",
        "on     Tiled head",
        "ok     The gradient",
    ):
        assert expected in out


def test_it_says_why_a_named_models_path_is_off(tmp_path, capsys):
    assert main(["check", "--use_cpu", "--model_name_or_path", tiny.saved(tmp_path, tiny.model("bloom"))]) == 0
    assert "off    Shared prefixes: " in capsys.readouterr().out


def test_it_fails_on_a_wrong_gradient(monkeypatch, capsys):
    def read(*arguments, right=Network.read, **options):
        features, values = right(*arguments, **options)
        return 1.1 * features - 0.1 * features.detach(), values

    monkeypatch.setattr(Network, "read", read)
    assert main(["check", "--use_cpu"]) == 1
    assert "WRONG  The gradient" in capsys.readouterr().out


def test_it_fails_on_wrong_logprobs(monkeypatch, capsys):
    monkeypatch.setattr("covey.generate.decoder.draw", lambda logits, *rest: draws.draw(1.5 * logits, *rest))
    monkeypatch.setattr("covey.wiring.models.probe_decoding", lambda _: None)
    assert main(["check", "--use_cpu"]) == 1
    assert "WRONG  Sampled log-probs" in capsys.readouterr().out


def test_it_fails_on_sampling_that_leaves_an_adapter_out(monkeypatch, capsys):
    monkeypatch.setattr("covey.generate.linears.lora_terms", lambda _: [])
    assert main(["check", "--use_cpu", "--use_peft", "--lora_target_modules", "all-linear"]) == 1
    assert "WRONG  Sampled log-probs" in capsys.readouterr().out


def test_a_path_that_does_not_apply_is_told_of_and_fails_nothing(capsys):
    trials.do_without("A kernel", "the card is old")
    assert main(["check", "--use_cpu"]) == 0
    assert "off    A kernel: the card is old" in capsys.readouterr().out


@pytest.mark.parametrize(("size", "limit", "verdict"), [(1, 3, "unsure"), (0.4, 0.3, "WRONG"), (torch.nan, 3, "WRONG")])
def test_a_limit_that_a_zero_gradient_would_pass_gives_no_ok(size, limit, verdict):
    assert Gap("The gradient", size, limit).verdict == verdict


def test_it_fails_on_a_kernel_that_stepped_down(capsys):
    assert not trials.passes("A kernel", lambda: 1 / 0)
    assert main(["check", "--use_cpu"]) == 1
    assert "off    A kernel: it failed its check: division by zero" in capsys.readouterr().out


@pytest.mark.parametrize("flag", ["--load_in_4bit --use_peft", "--lora_r 4", "--learning_rate 1"])
def test_a_flag_that_would_do_nothing_is_refused(flag):
    assert main(["check", "--use_cpu", *flag.split()]) == 2


@pytest.mark.parametrize(("kind", "applies"), [("llama4", False), ("qwen3_5_moe", False), ("qwen3_5", True)])
def test_a_model_with_experts_is_given_no_least_time(kind, applies):
    assert speed.Roofline(Network(families.model(kind))).applies == applies


def test_the_least_time_of_a_decode_step_counts_a_shared_start_once():
    roofline = speed.Roofline(Network(stand_ins.random_model("tiny")))
    weights = 2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) + 64 * 32
    alone, shared = (roofline.decode_step(4, 128, siblings).least_seconds * 1e9 for siblings in (1, 4))
    per_token = 2 * 2 * 16 * 4
    assert alone == pytest.approx(4 * (weights + 2 * 4 * 64) + 4 * 112 * per_token)  # the median step's pages
    assert alone - shared == pytest.approx(3 * 64 * per_token)
