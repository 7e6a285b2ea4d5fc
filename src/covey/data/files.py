"""One reader for each file format. Each yields (where, row) and holds one row, or one small batch, at a time."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from covey.data.limits import MAX_ROW_SIZE, too_deep, too_large
from covey.errors import UsageError

Located = tuple[str, Any]  # a row, after the words that name it in an error

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
_DELIMITERS = ",;\t|"
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def read_file(path: Path, prompt_column: str) -> Iterator[Located]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"Cannot tell the format of {path}. Save it as one of: {', '.join(SUFFIXES)}.")
    try:
        if suffix in (".csv", ".tsv"):
            yield from _read_table(path, prompt_column)
        else:
            yield from {".parquet": _read_parquet, ".txt": _read_text}.get(suffix, _read_json)(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error


def _pieces(path: Path) -> Iterator[str]:
    """The file's lines. One that is over the size limit comes in several pieces."""
    line = 1
    fix = "is not UTF-8 text. Save the file with the UTF-8 encoding (in a spreadsheet, as 'CSV UTF-8')."
    with path.open(encoding="utf-8-sig") as file:
        try:
            while piece := file.readline(MAX_ROW_SIZE + 1):
                if "\0" in piece:
                    raise UsageError(f"{path}, line {line} holds a NUL byte, so it {fix}")
                yield piece.removeprefix("\ufeff")  # files joined end to end keep their byte-order marks
                line += piece.endswith("\n")
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise UsageError(f"{path}, line {line} {fix}") from error


def _lines(path: Path) -> Iterator[str]:
    for number, line in enumerate(_pieces(path), 1):
        if len(line) > MAX_ROW_SIZE:
            raise too_large(f"{path}, line {number}")
        yield line


def _read_text(path: Path) -> Iterator[Located]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", line.rstrip()


def _read_json(path: Path) -> Iterator[Located]:
    """JSON Lines, or the items of one JSON array, without loading the whole array."""
    pieces = _pieces(path)
    decode = json.JSONDecoder().raw_decode
    text = ""
    at = 0
    line = 1
    rows = 0
    opened = closed = False
    while True:
        gap = _BETWEEN_ROWS.match(text, at)
        assert gap
        line = line + gap[0].count("\n")
        at = gap.end()
        if at == len(text):
            if (piece := next(pieces, None)) is None:
                break
            text = piece
            at = 0
            continue
        where = f"{path}, row {rows + 1} (line {line})"
        if closed:
            raise UsageError(f'{where} follows the end of a JSON array. Write each row as {{"prompt": ...}}.')
        if text[at] == ("]" if opened else "[") and (opened or not rows):
            opened, closed, at = True, opened, at + 1
            continue
        try:
            row, end = decode(text, at)
        except RecursionError:
            raise too_deep(where) from None
        except json.JSONDecodeError as error:
            unfinished = error.pos > len(text) - 12 or error.msg.startswith("Unterminated")
            if unfinished and len(text) - at > MAX_ROW_SIZE:
                raise too_large(where) from None
            if unfinished and (more := _read_at_least(pieces, len(text) - at)):  # doubling keeps this linear
                text = text[at:] + more
                at = 0
                continue
            near = text[max(at, error.pos - 30) : error.pos + 30].strip()
            raise UsageError(
                f"{where} is not valid JSON ({error.msg.removesuffix(' at')}, near {near!r}). Repair the row, "
                "or delete it if it is a title or a comment."
            ) from error
        except ValueError as error:
            raise UsageError(f"{where} holds a number too long to read. Put it in quotes.") from error
        yield where, row
        line = line + text.count("\n", at, end)
        at = end
        rows = rows + 1
    if opened and not closed:
        raise UsageError(f"{path} ends after row {rows} with no closing ']'. It may be cut short: write it again.")


def _read_at_least(pieces: Iterator[str], size: int) -> str:
    read = []
    while size > 0 and (piece := next(pieces, None)) is not None:
        read.append(piece)
        size -= len(piece)
    return "".join(read)


def _read_table(path: Path, prompt_column: str) -> Iterator[Located]:
    """CSV or TSV. Cells stay text, an empty cell is None, and column names are put in lower case."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = _lines(path)
    top = list(islice(lines, 50))
    delimiter, padded = _table_layout(path, top, prompt_column)
    reader = csv.reader(chain(top, lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    fix = 'Put a cell in double quotes if it holds a separator or a quote, and write a quote inside it as "".'
    header: list[str] = []
    rows = 0
    line = 1
    try:
        for cells in reader:
            where = f"{path}, row {rows + 1} (line {line})"
            line = reader.line_num + 1
            names = [cell.strip().lower() for cell in cells]
            if not any(names) or (names == header and len(header) > 1):
                continue
            if not header:
                header = names
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise UsageError(f"{path} has two columns named {twice[0]!r}. Rename one in the header.")
                continue
            if any(header[len(cells) :]):
                raise UsageError(
                    f"{where} has {len(cells)} of the header's {len(header)} cells. Add the missing ones "
                    "(they may be empty), or delete the row if it is a note."
                )
            if any(names[len(header) :]):
                raise UsageError(f"{where} has {len(cells)} cells, but the header has {len(header)}. {fix}")
            cells = [cell.strip() for cell in cells] if padded else cells
            yield where, {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
            rows += 1
    except csv.Error as error:
        where = f"{path}, row {rows + 1} (line {line})"
        if "field limit" in str(error):
            raise too_large(where) from error
        raise UsageError(f"{where} has a stray or unclosed quote ({error}). {fix}") from error


def _table_layout(path: Path, top: list[str], prompt_column: str) -> tuple[str, bool]:
    """The delimiter that makes the header name the prompt column, and whether spaces pad the cells."""
    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    filled = [(number, line) for number, line in enumerate(top, 1) if line.strip(_DELIMITERS + ' "\n')]
    for number, line in filled:
        for delimiter in delimiters:
            if prompt_column.lower() in (cell.strip().strip('"').lower() for cell in line.split(delimiter)):
                if number == filled[0][0]:
                    return delimiter, f"{delimiter} " in line
                raise UsageError(
                    f"{path} starts with {filled[0][1].strip()[:60]!r}, but its header seems to be line {number}. "
                    "Delete the title lines above the header."
                )
    return max(delimiters, key=(filled[0][1] if filled else "").count), False


def _read_parquet(path: Path) -> Iterator[Located]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(256))
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}). Write it again.") from error
