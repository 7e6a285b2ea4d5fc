"""The program that `_grader.py` runs: math-verify, with one line of JSON in and one out for each answer."""

import faulthandler
import json
import os
import signal
import sys
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

_ONLY_MARKED_UP = LatexExtractionConfig(
    try_extract_without_anchor=False,
    boxed_match_priority=0,
    normalization_config=LatexNormalizationConfig(units=True),
)


def _parse_answer(text: str, marked_up: bool) -> list[Any]:
    if marked_up:
        return parse(text, [_ONLY_MARKED_UP], extraction_mode="first_match", parsing_timeout=10)
    return parse(text, fallback_mode="no_fallback")


@lru_cache(maxsize=1024)  # a group shares its reference
def _parse_reference(text: str, marked_up: bool) -> list[Any]:
    return parse(text, parsing_timeout=10) if marked_up else parse(text, fallback_mode="no_fallback")


def _grade(references: list[str], answer: str, marked_up: bool) -> dict[str, Any]:
    accepted = [parsed for text in references for parsed in _parse_reference(text, marked_up)]
    if not accepted:
        return {"score": None, "reference": "[unparseable]", "answer": "[skipped]"}
    found = _parse_answer(answer, marked_up)
    score = float(verify(accepted, found))
    return {"score": score, "reference": _shown(accepted), "answer": _shown(found)}


def _shown(parsed: list[Any]) -> str:
    try:
        return str(parsed or "[unparseable]")
    except (ValueError, RecursionError):  # Python will not print a number of many thousand digits
        return "[too long]"


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a run that is told to stop still scores its last step
    replies = sys.stdout
    sys.stdout = sys.stderr  # so that what a library prints is no reply
    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            request = json.loads(line)
            # This watchdog needs no GIL, so it also ends arithmetic that runs in C, where no signal is handled.
            faulthandler.dump_traceback_later(request.pop("seconds"), exit=True, file=nowhere)
            reply = _grade(**request)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
