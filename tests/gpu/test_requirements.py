"""A GPU machine often has torch, transformers, peft, accelerate and Triton, and little else. That is enough."""

import importlib.metadata
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.gpu

ROOT = Path(__file__).parents[2]
ENOUGH = ["torch", "transformers", "peft", "accelerate", "triton", "pytest"]


def with_their_requirements(names: list[str]) -> set[str]:
    found, waiting = set(), list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            requirements = map(Requirement, importlib.metadata.requires(name) or [])
            waiting += [x.name for x in requirements if x.marker is None or x.marker.evaluate({"extra": ""})]
    return found


def other_modules() -> list[str]:
    allowed = with_their_requirements(ENOUGH) | {"covey"}
    owners = importlib.metadata.packages_distributions()
    others = {module for module in owners if not allowed & set(map(canonicalize_name, owners[module]))}
    # NVIDIA's libraries come with torch, by way of extras.
    return sorted(others - sys.stdlib_module_names - {"tests", "benchmarks", "nvidia"})


@pytest.mark.parametrize("name", ["synthetic", "loss"])
def test_the_benchmarks_import(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    assert runpy.run_path(str(ROOT / "benchmarks" / f"{name}.py"))["torch"]


def test_every_test_here_is_collected_and_a_run_is_saved_and_resumed_with_all_else_hidden():
    hide = f"import sys; sys.modules.update(dict.fromkeys({other_modules()}))"
    arguments = ["-q", "-m", "gpu", "tests/gpu", "-k", "(a_resumed_step and grpo) or the_benchmarks_import"]
    done = subprocess.run(
        [sys.executable, "-c", f"{hide}; import pytest; sys.exit(pytest.main({arguments}))"],
        cwd=ROOT,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout[-4000:] + done.stderr[-2000:]
