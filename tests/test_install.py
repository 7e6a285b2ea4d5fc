import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_a_built_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    def run(*command, **environment):
        done = subprocess.run(
            [sys.executable, *command], cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    shutil.copytree(ROOT / "src/covey", tmp_path / "source/src/covey")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "source")
    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", next(tmp_path.glob("dist/*.whl")))
    site = {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run("-c", "import covey; print(covey.__file__)", **site)
    model = tiny.saved(
        tmp_path / "model", tiny.model(vocab_size=104, max_position_embeddings=256), tiny.text_tokenizer()
    )
    said = run("site/bin/covey", "demo", "--model_name_or_path", model, "--max_steps", "1", **site)
    assert "Held-out pass rate" in said and "without Covey's CPU kernels" not in said
    assert (tmp_path / "runs/demo/report.html").exists()
