"""TRL's switch for a quiet script."""

import logging

from covey.console import log


def init_zero_verbose() -> None:
    """From here on, other libraries log only errors, Python's warnings are hidden, and Covey says only its warnings."""
    logging.basicConfig(level=logging.ERROR, format="%(message)s")
    logging.captureWarnings(True)
    log.setLevel(logging.WARNING)
