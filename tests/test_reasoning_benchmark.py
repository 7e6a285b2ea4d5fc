"""How benchmarks/reasoning.py grades a reply, and that its examiner sees the weights that are trained."""

import runpy
from pathlib import Path

import pytest
import torch
from peft import get_peft_model_state_dict

from tests import tiny

SCRIPT = str(Path(__file__).parents[1] / "benchmarks/reasoning.py")


@pytest.mark.parametrize(
    ("reply", "score"),
    [("Reversed: B, a.", 1), ("b, a, b, a", 0.4), ("a, b", 0), ("b, a: no", 0), ("", 0)],
)
def test_only_the_reversed_list_alone_is_right(reply, score):
    script = runpy.run_path(SCRIPT)
    given = [[{"role": "assistant", "content": reply}]], ["b, a"]
    assert (script["score"](*given), script["accuracy"](*given)) == ([score], [score == 1])


def test_the_examiner_has_the_trained_adapter_and_its_time_does_not_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(SCRIPT)
    model = tiny.saved(script["MODEL"])
    examiner = script["Examiner"]([{"prompt": [{"role": "user", "content": "ab"}], "answer": "b"}] * 2, "copy")
    trainer = tiny.trainer(model=model, peft_config=script["adapter"](), max_steps=10, callbacks=[examiner])
    seconds = trainer.train().metrics["train_runtime"]
    torch.testing.assert_close(*map(get_peft_model_state_dict, (examiner.copy.model, trainer.model)), atol=0, rtol=0)
    first, last = examiner.lines
    assert (first["step"], first["elapsed"], last["step"]) == (0, 0, 10)
    assert trainer.state.log_history[-1]["elapsed"] <= last["elapsed"] < seconds
