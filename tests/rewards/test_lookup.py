import sys

import pytest

from covey import rewards
from covey.errors import UsageError
from covey.rewards._lookup import is_built_in, resolve


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_scores.py").write_text("def one(**_): return [1]\n")
    (tmp_path / "broken.py").write_text("\nimport a_missing_package\n")
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/my_sibling.py").write_text("VALUE = 2\n")
    (tmp_path / "sub/json.py").write_text("from my_sibling import VALUE\ndef two(**_): return [VALUE]\n")
    yield
    for name in ("my_scores", "my_sibling"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "spec", ["exact_match", "tag_format()", "valid_json", "repetition_penalty", "soft_length_penalty(9)"]
)
def test_a_built_in_is_named_after_its_factory(spec):
    assert is_built_in(spec)
    assert resolve(spec).__name__ == spec.partition("(")[0]


def test_options_are_literals():
    reward = resolve(r"exact_match(column='gold', pattern=r'is: (\d)')")
    assert reward(completions=["is: 4", "is: 5"], gold=["4", "4"]) == [1, 0]


def test_functions_come_from_modules_and_files():
    assert not is_built_in("my_scores:exact_match")
    assert resolve("my_scores:one")() == [1]
    assert resolve("sub/json.py:two")() == [2]
    assert resolve("sub/json.py:two") is resolve("./sub/json.py:two")
    assert resolve("covey.rewards:valid_json")(completions=["{}"]) == [1]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("exact_mach", "Did you mean exact_match"),
        ("exact_match(colum='a')", "Did you mean column"),
        ("exact_match(column=answer)", "text in quotes"),
        ("exact_match(column=str(1))", "literals"),
        ("exact_match('a'", "Cannot read"),
        ("soft_length_penalty", "max_length"),
        ("accuracy_reward(1)", "takes no options"),
        ("my_scores.ones", "Did you mean one"),
        ("my_scores.py", "file.py:function"),
        ("my_score.py:one", "Did you mean my_scores.py"),
        ("my_score:one", "Did you mean my_scores"),
        ("my_scores:ones", "Did you mean one"),
        ("broken:f", r"a_missing_package.*broken.py, line 2"),
        ("broken.py:f", r"a_missing_package.*broken.py, line 2"),
    ],
)
def test_a_bad_spec_says_what_is_wrong(spec, message):
    with pytest.raises(UsageError, match=message):
        resolve(spec)


def test_the_names_that_trls_scripts_take():
    assert resolve("think_format_reward") is rewards.think_format_reward
    assert resolve("covey.rewards.accuracy_reward") is rewards.accuracy_reward
    assert resolve("my_scores.one")() == [1]
    assert resolve("get_soft_overlong_punishment")([[0] * 1024, [0] * 1152]) == [0, -0.5]
    assert resolve("get_soft_overlong_punishment(4, 2)")([[0] * 3]) == [-0.5]
