import subprocess
import sys

import datasets
import pytest

from covey.data.rows import load_split, open_rows
from covey.errors import UsageError
from tests.data.tiny import Stream

ROWS = [{"prompt": "a", "n": 1}, {"prompt": "b", "n": 2}, {"prompt": "c", "n": 3}]


def contents(rows):
    return [row for _, row in rows]


class Indexed:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return ROWS[index % 3]


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: ROWS, 3),
        (Indexed, 3),
        (lambda: datasets.Dataset.from_list(ROWS), 3),
        (lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(), None),
        (lambda: Stream(ROWS), None),
    ],
)
def test_every_kind_of_dataset_gives_the_same_rows(make, size):
    rows = open_rows(make())
    assert rows.size == size
    assert contents(rows) == contents(rows) == contents(rows.head(9)) == ROWS
    assert contents(rows.head(2)) == ROWS[:2]
    assert rows.head(2).size == (size and 2)
    assert open_rows(rows) is rows


def test_plain_strings_are_prompts():
    assert contents(open_rows(["a", "b"])) == [{"prompt": "a"}, {"prompt": "b"}]


def test_a_mapped_column_becomes_the_prompt_and_the_dataset_is_untouched():
    dataset = [{"question": "a", "prompt": "other"}]
    assert contents(open_rows(dataset, prompt_column="question")) == [{"question": "a", "prompt": "a"}]
    assert dataset == [{"question": "a", "prompt": "other"}]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([], "has no rows"),
        (Stream([]), "has no rows"),
        (None, "is None"),
        (iter(ROWS), "only once"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), r"DatasetDict with the keys \['train'\]"),
        ([{"question": "a", "answer": "b"}], r"\['question', 'answer'\].*--prompt_column question"),
        ([*ROWS, 7], r"row 4 \(index 3\) is of type int"),
    ],
)
def test_what_cannot_hold_prompts_is_refused(dataset, message):
    with pytest.raises(UsageError, match=f"eval_dataset.*{message}"):
        open_rows(dataset, name="eval_dataset")


def test_a_row_that_contains_itself_is_refused():
    row = {"prompt": "a"}
    row["self"] = row
    with pytest.raises(UsageError, match="nested deeper"):
        open_rows([row])


@pytest.mark.parametrize("name", ["promts.jsonl", "prompts.jsnl", "prompts", "data/nothing", "./nothing", "a/b/c"])
def test_a_mistyped_file_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", None)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}')
    (tmp_path / "data").mkdir()
    hint = "Did you mean prompts.jsonl" if name.startswith("p") else "Check the path"
    with pytest.raises(UsageError, match=f"There is no file .*{hint}"):
        load_split(name)


def test_a_hub_name_goes_to_datasets_with_its_options(monkeypatch):
    calls = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **options: calls.append((args, options)) or ROWS)
    assert contents(load_split("owner/name", config="main", split="test", streaming=True)) == ROWS
    assert calls == [(("owner/name", "main"), {"split": "test", "streaming": True})]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dataset_folder_has_splits(tmp_path, monkeypatch, streaming):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "set"
    folder.mkdir()
    (folder / "train.jsonl").write_text('{"prompt": "a"}\n')
    (folder / "test.jsonl").write_text('{"prompt": "b"}\n')
    rows = load_split(str(folder), split="test", streaming=streaming)
    assert (contents(rows), rows.size) == ([{"prompt": "b"}], None if streaming else 1)
    with pytest.raises(UsageError, match=r"split 'dev'.*train"):
        load_split(str(folder), split="dev", streaming=streaming)


def test_a_folder_from_save_to_disk_loads(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path)
    assert contents(load_split(str(tmp_path))) == ROWS
    with pytest.raises(UsageError, match=r"its splits are \['train'\]"):
        load_split(str(tmp_path), split="test")


def test_a_local_file_loads_no_heavy_library(tmp_path):
    (tmp_path / "a.txt").write_text("a\n")
    code = (
        "import sys, covey.data.stream, covey.data.rows as rows; rows.load_split('a.txt');"
        "print({'torch', 'datasets', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set()\n"


def test_an_index_comes_before_any_iterator():
    class OwnIterator(Indexed):
        def __iter__(self):
            return self

        def __next__(self):
            raise AssertionError("it was iterated")

    assert contents(open_rows(OwnIterator())) == ROWS
