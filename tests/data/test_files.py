import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.data import files
from covey.data.limits import MAX_NESTING, MAX_ROW_SIZE
from covey.data.rows import open_rows
from covey.errors import UsageError

ROWS = [{"prompt": "Café, please", "answer": "007"}, {"prompt": 'two\n"lines"', "answer": "1.50"}]
CSV = 'prompt,answer\n"Café, please",007\n"two\n""lines""",1.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [row for _, row in open_rows(tmp_path / name, **options)]

    return read


@pytest.mark.parametrize(
    "saved",
    [str, lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n"), lambda text: f"\n{text}\n \n"],
    ids=["clean", "bom", "crlf", "blank-lines"],
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("A.CSV", CSV.replace("prompt,answer", "Prompt,ANSWER")),
        ("semicolons.csv", 'prompt;answer\nCafé, please;007\n;\n"two\n""lines""";1.50\n'),
        ("padded.csv", 'prompt, answer\n"Café, please", 007\n"two\n""lines""", 1.50\n'),
        ("index.csv", ',prompt,answer\n0,"Café, please",007\n1,"two\n""lines""",1.50,\n'),
        ("a.tsv", 'prompt\tanswer\nCafé, please\t007\n"two\n""lines"""\t1.50\n'),
        ("a.jsonl", JSONL),
        ("lines.json", JSONL.replace('"prompt"', '"Prompt"')),
        ("a.json", json.dumps(ROWS)),
        ("indented.json", json.dumps(ROWS, indent=2)),
    ],
)
def test_every_way_of_saving_reads_like_the_clean_file(read, name, text, saved):
    assert read(name, saved(text)) == ROWS


def test_parquet_keeps_types_and_chats(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "hi"}], "answer": "007", "level": 3}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert open_rows(tmp_path / "a.parquet")[0][1] == rows[0]


def test_plain_text_is_one_prompt_a_line(read):
    assert read("a.txt", "\ufeff007 \r\n\r\n  b, c\r\n") == [{"prompt": "007"}, {"prompt": "  b, c"}]


def test_joined_files_read_as_one(read):
    assert read("a.csv", 2 * ("\ufeff" + CSV)) == read("a.jsonl", 2 * ("\ufeff" + JSONL)) == 2 * ROWS


def test_a_missing_key_or_an_empty_cell_is_none(read):
    expected = [{"prompt": "a", "answer": None}, {"prompt": "b", "answer": "1"}]
    assert read("a.jsonl", '{"prompt": "a"}\n{"prompt": "b", "answer": "1"}') == expected
    assert read("a.csv", "prompt,answer\na,\nb,1") == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "My prompts\n\n" + CSV, "header seems to be line 3. Delete the title"),
        ("a.csv", CSV.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", b"abc\n" * 9000 + b"\xe9\n", "line 9001 is not UTF-8"),
        ("a.csv", CSV + "one, two,3\n", r"row 3 \(line 5\) has 3 cells.*double quotes"),
        ("a.csv", CSV + "Exported today\n", r"row 3 \(line 5\) has 1 of the header's 2"),
        ("a.csv", CSV + '"open,1\nb,2\n', r"row 3 \(line 5\) has a stray or unclosed quote"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("a.csv", "question;answer\na;b\n", r"\['question', 'answer'\].*--prompt_column question"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.json", "[]", "has no rows"),
        ("a.jsonl", JSONL + '\n{"prompt": "a"\n' + JSONL, r"row 3 \(line 4\) is not valid JSON"),
        ("a.jsonl", "My prompts\n" + JSONL, "line 1.*title"),
        ("a.jsonl", JSONL + '{"text": "a"}', r"row 3 \(line 3\) has no 'prompt' column"),
        ("a.jsonl", JSONL + "[1]", "row 3.* is of type list"),
        ("a.jsonl", '{"prompt": "a", "n": ' + "9" * 5000 + "}", "number too long"),
        ("a.json", json.dumps(ROWS)[:-1], "no closing"),
        ("a.json", json.dumps(ROWS) * 2, "follows the end"),
        ("a.parquet", b"PAR1 cut short", "not a whole Parquet file"),
        ("a.xlsx", b"PK", "Save it as one of"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_file_is_named_with_its_cause(read, name, content, message):
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '{"prompt": "%s"}'), ("a.csv", "prompt\n%s"), ("a.txt", "%s")])
def test_a_long_row_is_read_and_one_over_the_limit_is_refused(read, name, form):
    assert read(name, form % ("a" * 200_000)) == [{"prompt": "a" * 200_000}]
    with pytest.raises(UsageError, match="limit of 10,000,000 characters"):
        read(name, form % ("a" * (MAX_ROW_SIZE + 1)))


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 600, 100_000])
def test_deep_nesting_is_refused(read, depth):
    with pytest.raises(UsageError, match=r"row 1 .*64 levels"):
        read("a.jsonl", '{"prompt": "a", "x": ' + "[" * depth + "]" * depth + "}")


@given(
    rows=st.lists(
        st.fixed_dictionaries({"prompt": st.text(max_size=5), "x": st.none() | st.floats(0, 1)}), min_size=1, max_size=4
    ),
    indent=st.sampled_from([None, 1]),
    piece=st.integers(130, 200),
)
def test_a_json_array_reads_the_same_wherever_it_is_split(tmp_path, rows, indent, piece):
    (tmp_path / "a.json").write_text(json.dumps(rows * 5, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "MAX_ROW_SIZE", piece)
        assert [row for _, row in open_rows(tmp_path / "a.json")] == rows * 5


def test_rows_are_not_held_in_memory_and_outlive_the_file(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"{i:5000}"}) + "\n" for i in range(2000)))
    tracemalloc.start()
    rows = open_rows(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    path.unlink()
    assert [int(rows[i][1]["prompt"]) for i in (1999, 0, 7)] == [1999, 0, 7]
