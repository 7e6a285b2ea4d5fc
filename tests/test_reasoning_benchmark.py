"""How benchmarks/reasoning.py grades a reply, and that its examiner sees the weights that are trained."""

import runpy
from pathlib import Path

import pytest
import torch
from peft import get_peft_model_state_dict

from tests import tiny

SCRIPT = str(Path(__file__).parents[1] / "benchmarks/reasoning.py")


@pytest.mark.parametrize(("reply", "reward"), [("B, a\n", 1), ("b, a, b, a", 0), ("a, b", 0), ("So: b, a", 0), ("", 0)])
def test_only_the_reversed_list_alone_is_right(reply, reward):
    accuracy = runpy.run_path(SCRIPT)["accuracy"]
    assert accuracy([[{"role": "assistant", "content": reply}]], ["b, a"]) == [reward]


def test_the_examiner_has_the_trained_adapter_and_its_time_does_not_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(SCRIPT)
    model = tiny.saved(script["MODEL"])
    examiner = script["Examiner"]([{"prompt": [{"role": "user", "content": "ab"}], "answer": "b"}] * 2, "copy", until=0)
    trainer = tiny.trainer(model=model, peft_config=script["adapter"](), max_steps=20, callbacks=[examiner])
    seconds = trainer.train().metrics["train_runtime"]
    torch.testing.assert_close(*map(get_peft_model_state_dict, (examiner.copy.model, trainer.model)), atol=0, rtol=0)
    first, last = examiner.lines
    assert (first["step"], first["elapsed"], last["step"]) == (0, 0, 5)
    assert trainer.state.log_history[-1]["elapsed"] <= last["elapsed"] < seconds
