"""Everything Covey says to a person. Text from data or models is shown, never interpreted by the terminal."""

import logging
import os
import re
import sys
from contextlib import suppress

from tqdm import tqdm

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with control characters but newline and tab, and any that stdout cannot encode, as escapes."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    shown = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def show(*lines: str) -> None:
    """A command's results, on stdout and at any `log_level`."""
    if is_main_process():
        print(printable("\n".join(lines)), flush=True)


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            prefix = "WARNING: " if record.levelno >= logging.WARNING else ""
            with suppress(OSError):  # the terminal has closed, and the run is being saved
                tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


log = logging.getLogger("covey")
log.setLevel(logging.INFO)
log.addHandler(_AboveProgressBar())
log.propagate = False


def set_level(name: str) -> None:
    """A config's `log_level`, for Covey and for transformers. "passive" leaves both as they are."""
    if name != "passive":
        level = logging.getLevelNamesMapping().get(name.upper(), logging.DEBUG)
        for logger in (log, logging.getLogger("transformers")):
            logger.setLevel(level)


def warn_once(said: set[str], key: str, message: str) -> None:
    if key not in said:
        said.add(key)
        log.warning(message)
