import os
import subprocess
import sys

import pytest

from covey import rewards
from covey.digests import code_digest
from tests import tiny

SOURCE = """
import argparse, functools
LIMIT = 3
calls = 0
seen = []
def helper(x):
    return x in {"p", "q", "r"}
def reward(x, scale=1):
    global calls
    calls += 1
    seen.append(x)
    return [helper(y) * LIMIT for y in x]
def factory(weight):
    return lambda x: weight * len(x)
class Judge:
    def __init__(self, strict):
        self.strict, self.asked, self.client = strict, 0, object()
    def __call__(self, x):
        self.asked += 1
        return len(x) > 5
flags = argparse.Namespace(scale=5, output="here")
def scaled(function, by):
    return functools.wraps(function)(lambda x: by * flags.scale * function(x))
things = [reward, factory(2), functools.partial(reward, scale=[7]), Judge(True), Judge(True).__call__, Judge]
things += [scaled(len, 9)]
"""


def digests(source, use=False):
    space = {"__name__": "mine"}
    exec(source, space)
    for thing in space["things"] if use else ():
        thing("pq")
    return [code_digest(thing) for thing in space["things"]]


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("LIMIT = 3", "LIMIT = 4", [0, 2]),
        ('"r"}', '"s"}', [0, 2]),
        ("scale=1", "scale=2", [0, 2]),
        ("* LIMIT", "+ LIMIT", [0, 2]),
        ("factory(2)", "factory(3)", [1]),
        ("[7]", "[8]", [2]),
        ("Judge(True)", "Judge(False)", [3, 4]),
        ("> 5", "> 6", [3, 4, 5]),
        ("len, 9", "len, -9", [6]),
        ("scale=5", "scale=6", [6]),
        ("here", "there", []),
        ("\ndef ", "\n\n# A comment.\ndef ", []),
        ("    calls += 1", "    calls += (\n1)", []),
    ],
)
def test_a_digest_follows_what_the_code_computes(old, new, changed):
    pairs = zip(digests(SOURCE), digests(SOURCE.replace(old, new)), strict=True)
    assert [place for place, (before, after) in enumerate(pairs) if before != after] == changed


class Judge:
    def __init__(self, strict):
        self.strict = strict

    def __call__(self, completion):
        return self.strict


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (rewards.regex_format, "a.*", ".*"),
        (lambda search: rewards.regex_format("a", search=search), True, False),
        (lambda end: rewards.exact_match(pattern=300 * "a" + end), "b", "c"),
        (rewards.exact_match, "answer", "solution"),
        (rewards.math_answer, "answer", "solution"),
        (rewards.tag_format, "think", "answer"),
        (rewards.valid_json, ["a"], ["b"]),
        (rewards.get_cosine_scaled_reward, 10, 20),
        (rewards.soft_length_penalty, 10, 20),
        (rewards.repetition_penalty, 2, 3),
        (lambda strict: rewards.per_completion(Judge(strict)), True, False),
    ],
)
def test_a_built_in_reward_counts_by_its_arguments(make, one, other):
    assert code_digest(make(one)) == code_digest(make(one)) != code_digest(make(other))


def test_a_classifier_counts_by_its_weights_and_not_by_its_folder(tmp_path):
    folders = [tiny.saved(tmp_path / str(at), tiny.classifier(seed=seed)) for at, seed in enumerate((1, 1, 2))]
    first, moved, other = (code_digest(rewards.classifier(folder, "LABEL_0")) for folder in folders)
    assert first == moved != other


def test_it_is_the_same_after_use_and_in_another_process():
    script = "from tests.test_digests import *; print(digests(SOURCE))"
    elsewhere = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True
    )
    assert elsewhere.strip() == str(digests(SOURCE, use=True))
