"""`covey check` and the GPU benchmark, cut down to a tiny model."""

import json
import runpy
from pathlib import Path

import pytest

from covey import trials
from covey.check import speed, stand_ins
from covey.cli import check, main

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def small_and_quick(monkeypatch):
    monkeypatch.setitem(stand_ins.SHAPES, "tiny", (64, 32, 48, 1, 2, 1))
    monkeypatch.setattr(trials, "unused", {})
    monkeypatch.setattr(speed, "_STEPS", 18)
    monkeypatch.setattr(speed, "matrix_rate", lambda *_: 1e12)
    monkeypatch.setattr(speed, "memory_rate", lambda *_: 1e9)


def test_covey_check_passes(monkeypatch, capsys):
    monkeypatch.setitem(check.WORK, "cuda", check.Work("tiny", 4, 32))
    assert main(["check"]) == 0
    out = capsys.readouterr().out
    assert "on cuda:0, float32 weights, computed in bfloat16" in out and "  off " not in out


def test_the_benchmark_gives_a_figure_for_each_target(monkeypatch, capsys):
    benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/synthetic.py"))
    benchmark["gpu"]({}, benchmark["GpuWork"]("tiny", 1, 4, 2, 3, lengths=(40,), peers=()))
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("{")]
    assert [line["what"] for line in lines] == ["a step", "the update", *["a decode step"] * 2, "a plain loop"]
