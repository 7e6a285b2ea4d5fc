"""A mixture of experts' run from the first release, which had no balance loss. It is never written again.

Commit 38dbc8e wrote it, by `PYTHONPATH=<that checkout>/src python -m tests.run.released_experts`.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from tests import tiny
from tests.learn import experts
from tests.run import released

STORED = released.ROOT / "tests/run/format-1-experts"
END = 4


def trainer(until, **options):
    """The first checkpoint falls inside a rollout."""
    options = {"max_steps": END, "num_iterations": 2, "per_device_train_batch_size": 8} | options
    return tiny.sgd_trainer("grpo", "run", model="start", callbacks=[released.StopAt(until)], **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), released.no_draw_on_an_edge():
        tiny.saved("start", experts.model(router_aux_loss_coef=0.5, hidden_size=8, intermediate_size=4, head_dim=4))
        trainer(until=1).train()
        shutil.copytree(".", STORED, ignore=shutil.ignore_patterns(".lock", "report.html"))
        last = trainer(until=END)
        last.train(resume_from_checkpoint=True)
        save_file(tiny.weights(last.model), STORED / "final-weights.safetensors")
        for path in filter(Path.is_file, (STORED / "run").iterdir()):  # the model that the stopped run ended with
            if path.name not in ("run.json", "metrics.jsonl", "completions.jsonl"):
                path.unlink()
