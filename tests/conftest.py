import logging
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def said(caplog):
    """What Covey has told the user so far: `said.text`, `said.messages`."""
    logger = logging.getLogger("covey")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
