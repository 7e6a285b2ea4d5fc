"""Rewards that compare a completion with a reference column."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from covey.errors import UsageError
from covey.rewards._contract import NOT_COLUMNS, Reward, Text, answer_text
from covey.rewards._formats import compiled
from covey.rewards._grader import grade, need_math_verify

_USUAL_COLUMNS = ("answer", "solution", "ground_truth")
# "####" also starts a Markdown heading, so it marks an answer only before a bare number or on the last line.
_HASH_ANSWER = re.compile(r"####[ \t]*(-?\$?-?[\d.,/]+%?(?=[ \t]*$)|(?![a-zA-Z]{3})\S.{0,200}\Z)", re.MULTILINE)
_PROSE = re.compile(r"(?<![\\a-zA-Z{])([a-zA-Z]{3}|[a-zA-Z]{2} +\w)|: |\d +\d")
_DELIMITED = re.compile(r"\$|\\boxed|\\[(\[]")


def exact_match(column: str | None = None, *, pattern: str | None = None, ignore_case: bool = False) -> Reward:
    """1 if the completion equals the reference (or one of a list), outer whitespace aside, else 0.

    column: the references; by default `answer`, `solution` or `ground_truth`. A row without one scores None.
    pattern: compare the last match of this regular expression (its first group, if any), not the whole completion.
    """
    regex = None if pattern is None else compiled(pattern, "exact_match")

    def plain(value: Any) -> str:
        text = unicodedata.normalize("NFC", str(value)).strip()  # an accent can be stored in two ways
        return text.casefold() if ignore_case else text

    def score(text: str, reference: Any) -> float | None:
        if not (accepted := [plain(one) for one in _alternatives(reference)]):
            return None
        found = [match[min(regex.groups, 1)] or "" for match in regex.finditer(text)] if regex else [text]
        return float(bool(found) and plain(found[-1]) in accepted)

    def exact_match(completions: list[Text], **columns: Any) -> list[float | None]:
        references = _references(columns, column, "exact_match")
        return [score(answer_text(c), reference) for c, reference in zip(completions, references, strict=True)]

    return exact_match


def math_answer(column: str | None = None) -> Reward:
    """1 if the completion's final answer is mathematically equal to the reference (or one of a list), else 0.

    column: the references; by default `answer`, `solution` or `ground_truth`. Each is a number, LaTeX, or a worked
    solution that ends in `#### 72` or `\\boxed{72}`. A reference that is missing or cannot be parsed scores None.
    """
    need_math_verify("math_answer")

    def score(text: str, reference: Any) -> float | None:
        accepted = [_final_answer(one, alone=True) for one in reference_texts(reference)]
        return grade(accepted, _final_answer(text, alone="\n" not in text.strip()), marked_up=False).score

    def math_answer(completions: list[Text], **columns: Any) -> list[float | None]:
        references = _references(columns, column, "math_answer")
        return [score(answer_text(c), reference) for c, reference in zip(completions, references, strict=True)]

    return math_answer


def _final_answer(text: str, alone: bool) -> str:
    """The part of the text for math-verify to read. alone: the text may be an answer and nothing else."""
    text = re.sub(r"(?<![\w)])\*\*([^*\n]+)\*\*", r"\1", text.rpartition("</think>")[2]).strip()  # Markdown bold
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
        alone = True
    marks = list(_HASH_ANSWER.finditer(text))
    if marks and "\\boxed" not in text[marks[-1].end() :]:
        text = marks[-1][1].strip()
        alone = True
    # math-verify reads LaTeX only between delimiters, and would read words between them as products of letters.
    if alone and not _PROSE.search(text) and not _DELIMITED.search(text):
        text = f"${text.removesuffix('.')}$"
    return text


def reference_texts(reference: Any) -> list[str]:
    """Each accepted answer as text, with no exponent in a number."""
    return [f"{Decimal(str(one)):f}" if isinstance(one, float) else str(one) for one in _alternatives(reference)]


def _alternatives(reference: Any) -> list[Any]:
    options = reference if isinstance(reference, (list, tuple)) else [reference]
    return [one for one in options if one is not None and one == one and str(one).strip()]  # NaN is a blank cell too


def _references(columns: dict[str, Any], column: str | None, reward: str) -> list[Any]:
    names = [name for name in columns if name not in NOT_COLUMNS]
    wanted = _USUAL_COLUMNS if column is None else (column,)
    by_lower_case = {name.lower(): name for name in names}
    for name in wanted:
        if found := name if name in names else by_lower_case.get(name.lower()):
            return columns[found]
    raise UsageError(
        f"{reward} found no column {' or '.join(map(repr, wanted))} in the dataset, whose other columns are {names}. "
        f"Name the one that holds the references, as in {reward}(column='NAME')."
    )
