import contextlib
import logging
import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

from tests import pretend  # imports torch, which reads the number of threads

if pretend.is_asked_for():
    pretend.install()

with contextlib.suppress(ImportError):  # tests/gpu does without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=30,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture
def said(caplog):
    """What Covey has told the user so far: `said.text`, `said.messages`."""
    logger = logging.getLogger("covey")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(autouse=True)
def log_levels_stay():
    """A config's `log_level` holds for the rest of a process, and later tests read what Covey says."""
    levels = [(logger, logger.level) for logger in map(logging.getLogger, ("covey", "transformers"))]
    yield
    for logger, level in levels:
        logger.setLevel(level)
