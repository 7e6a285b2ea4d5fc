"""Whatever the user passes as a dataset, opened as rows that have a `prompt` (or `input_ids`)."""

import copy
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from covey.console import is_main_process
from covey.data.copies import own_containers
from covey.data.files import SUFFIXES, Located, read_file
from covey.data.limits import check_limits
from covey.data.messages import with_fillers_marked
from covey.errors import UsageError

Row = dict[str, Any]
FOLDER_COLUMN = "__folder__"  # as `Rows.folder`, where rows are from several files. No user's function gets it
_USUAL_NAMES = ("prompt", "question", "problem", "query", "instruction", "messages", "text")  # of a prompt column


@dataclass(frozen=True)
class Rows:
    """A dataset that can be read again and again. Iterating and indexing both give (where, row)."""

    name: str
    choices: Mapping[str, list[Any]] | None = field(default=None, kw_only=True)  # all that some columns may hold
    size: int | None  # None for a stream, which cannot be indexed
    prompt_column: str
    read: Callable[[], Iterator[Located]]
    read_one: Callable[[int], Located] | None = None
    columns: tuple[str, ...] = ()  # a row that lacks one of these gets None
    features: Mapping[str, Any] | None = None  # None unless the rows come from Arrow; then its types, as far as known
    needs_prompts: bool = True  # if not, a row that lacks one gets None
    folder: Path | None = None  # of a prompt file, where its pictures' paths start from
    read_stored: Callable[[], Iterator[Located]] | None = None  # if `datasets` would decode pictures: without that

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        return map(self._complete, islice(self.read(), self.size))

    def __getitem__(self, index: int) -> tuple[str, Row]:
        assert self.read_one, "a stream has no random access"
        return self._complete(self.read_one(index))

    def as_stored(self) -> "Rows":
        """For a check, which must name the row of a picture that is damaged, and refuse one before it is fetched."""
        return replace(self, read=self.read_stored or self.read)

    def head(self, n: int) -> "Rows":
        """The first n rows. The head of a stream is a stream."""
        if self.size is None:
            return replace(self, read=lambda: islice(self.read(), n))
        return replace(self, size=min(n, self.size))

    def _complete(self, located: Located) -> tuple[str, Row]:
        where, value = located
        row = _as_row(where, value, self.prompt_column, self.needs_prompts)
        row = own_containers(row)  # a stream may reuse its own
        if self.features is not None and isinstance(row.get("prompt"), list):
            row["prompt"] = with_fillers_marked(row["prompt"], self.features.get(self.prompt_column))
        for column, allowed in (self.choices or {}).items():
            if (found := row.get(column)) is None or str(found) not in map(str, allowed):
                raise UsageError(f"{where} has {found!r:.60} in its {column!r} column, which must be one of {allowed}.")
        return where, dict.fromkeys(self.columns) | row


def open_rows(
    dataset: Any, *, prompt_column: str = "prompt", name: str = "train_dataset", needs_prompts: bool = True
) -> Rows:
    """Open a file's path, a sequence, a `datasets` dataset or a stream, and refuse what cannot hold prompts."""
    if isinstance(dataset, Rows):
        return dataset
    if isinstance(dataset, (str, os.PathLike)):
        return _open_file(Path(dataset).expanduser(), prompt_column, needs_prompts)
    if isinstance(dataset, Mapping):
        raise UsageError(
            f"{name} is a {type(dataset).__name__} with the keys {list(dataset)[:20]}, not a dataset. Pass one split, "
            "as in dataset['train'], or a list with one dict for each row."
        )
    kinds = {kind.__name__ for kind in type(dataset).__mro__}  # by name, so that no library has to be imported
    if "DataFrame" in kinds:
        raise UsageError(f"{name} is a DataFrame. Pass datasets.Dataset.from_pandas(frame), or a list of dicts.")
    sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and "IterableDataset" not in kinds
    if not sized and isinstance(dataset, Iterator):
        raise UsageError(f"{name} can be read only once. Pass list(...) of it, or an object whose __iter__ restarts.")
    if not sized and not isinstance(dataset, Iterable):
        raise UsageError(f"{name} is {dataset!r:.60}. Pass a dataset, a list of dicts, or a file's path.")

    def where(index: int) -> str:
        return f"{name}, row {index + 1} (index {index})"

    def read() -> Iterator[Located]:
        # Arrow is far quicker in order. Any other class's own iterator may give other rows than its index does.
        by_index = sized and "DatasetInfoMixin" not in kinds
        rows = (dataset[index] for index in range(len(dataset))) if by_index else dataset
        located = ((where(index), row) for index, row in enumerate(rows))
        return _naming_unread(located, where) if _decoded_images(features) else located

    def read_one(index: int) -> Located:
        return where(index), dataset[index]

    features = (dataset.features or {}) if "DatasetInfoMixin" in kinds else None
    stored = _undecoded(dataset) if sized and _decoded_images(features) else None

    def read_stored() -> Iterator[Located]:
        return read() if stored is None else ((where(index), row) for index, row in enumerate(stored))

    first_tells = not sized or hasattr(dataset, "column_names")
    columns = _columns(islice(read_stored(), 1 if first_tells else None), prompt_column, name, needs_prompts)
    if not sized:
        return Rows(name, None, prompt_column, read, None, columns, features, needs_prompts)
    return Rows(name, len(dataset), prompt_column, read, read_one, columns, features, needs_prompts, None, read_stored)


def _naming_unread(rows: Iterator[Located], where: Callable[[int], str]) -> Iterator[Located]:
    """For pictures that `datasets` decodes, whose errors name no row."""
    count = 0
    try:
        for row in rows:
            yield row
            count += 1
    except OSError as error:
        raise UsageError(f"{where(count)} could not be read. A picture may be missing or damaged: {error}") from error


def _decoded_images(feature: Any) -> list[Any]:
    """The `datasets.Image` features that decode, at any depth."""
    if isinstance(feature, dict):
        return [image for part in feature.values() for image in _decoded_images(part)]
    if type(feature).__name__ == "Image":
        return [feature] if feature.decode else []
    return _decoded_images(feature.feature) if hasattr(feature, "feature") else []


def _undecoded(dataset: Any) -> Any:
    """None if it has a transform, which expects images. A copy of a dataset shares its table."""
    if dataset.format["type"] == "custom":
        return None
    view = copy.deepcopy(dataset)
    for image in _decoded_images(view.info.features):
        image.decode = False
    return view


def load_split(
    name: str,
    *,
    config: str | None = None,
    split: str = "train",
    streaming: bool = False,
    prompt_column: str = "prompt",
    needs_prompts: bool = True,
) -> Rows:
    """Open a local file, a local dataset folder or a Hub dataset. A file is one split, whatever `split` says."""
    path = Path(name).expanduser()
    if not os.path.isdir(path) and _means_a_file(name, path):
        return _open_file(path, prompt_column, needs_prompts)

    import datasets

    try:
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            dataset = datasets.load_from_disk(str(path))
            if isinstance(dataset, Mapping):
                if split not in dataset:
                    raise ValueError(f"its splits are {list(dataset)}")
                dataset = dataset[split]
        else:
            source = str(path) if path.is_dir() else name
            dataset = datasets.load_dataset(source, config, split=split, streaming=streaming)
    except Exception as error:  # the library has no common base for its network, format and naming errors
        raise UsageError(
            f"Cannot load the split {split!r} of {name!r}: {error.__cause__ or error}\n"
            "Check the dataset's name, --dataset_config, and --dataset_train_split or --dataset_test_split."
        ) from error
    rows = open_rows(dataset, prompt_column=prompt_column, name=f"{name} ({split})", needs_prompts=needs_prompts)
    has_no_paths = not path.is_dir() or _decoded_images(rows.features)
    return rows if has_no_paths else replace(rows, folder=folder_of(str(path), config, split) or path.absolute())


def folder_of(path: str, config: str | None, split: str, **files: Any) -> Path | None:
    """The one that holds a split's files, if they are local. The arguments are `load_dataset`'s."""
    import datasets

    with suppress(Exception):  # such as for a saved dataset, or a split that is a sum
        found = datasets.load_dataset_builder(path, config, **files).config.data_files[split.partition("[")[0]]
        if all(map(os.path.isfile, found)):
            return Path(os.path.commonpath(list(map(os.path.dirname, found))))
    return None


def _means_a_file(name: str, path: Path) -> bool:
    """False only for what could be a Hub name, `name` or `owner/name`, and matches nothing here."""
    if os.path.exists(path) or path.suffix.lower() in SUFFIXES or name.startswith((".", "/", "~")) or "\\" in name:
        return True
    if len(path.parts) == 1:
        return bool(path.suffix) or any(os.path.exists(name + suffix) for suffix in SUFFIXES)
    return len(path.parts) != 2 or os.path.isdir(path.parent)


def _open_file(path: Path, prompt_column: str, needs_prompts: bool) -> Rows:
    """Parse the file once into an unnamed temporary file.

    That gives every format random access at 8 bytes of memory a row, and an edit to the file cannot change the run.
    """
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Name a file in it, or pass datasets.load_dataset(folder, split=...).")
    if not os.path.exists(path):
        beside = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
        near = get_close_matches(path.name, beside, 1)
        hint = f"Did you mean {path.with_name(near[0])}?" if near else f"Check the path; it starts from {Path.cwd()}."
        raise UsageError(f"There is no file {path}. {hint}")
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the rows)
    offsets = array("q", [0])

    def keep(located: Located) -> Located:
        check_limits(_as_dict(*located, prompt_column), located[0])  # before pickle, which recurses
        offsets.append(offsets[-1] + spool.write(pickle.dumps(located)))
        return located

    def read_one(index: int) -> Located:
        spool.seek(offsets[index])
        return pickle.loads(spool.read(offsets[index + 1] - offsets[index]))

    weakref.finalize(read_one, spool.close)
    try:
        with progress_bar(read_file(path, prompt_column), "Reading rows") as rows:
            columns = _columns(map(keep, rows), prompt_column, str(path), needs_prompts)
        spool.flush()
    except OSError as error:
        raise UsageError(
            f"Cannot keep a copy of {path} in {tempfile.gettempdir()}: {error}. Set TMPDIR to a folder with room."
        ) from error
    size = len(offsets) - 1
    features: dict[str, Any] | None = {} if path.suffix.lower() == ".parquet" else None
    rest = (read_one, columns, features, needs_prompts, path.absolute().parent)
    return Rows(str(path), size, prompt_column, lambda: map(read_one, range(size)), *rest)


def progress_bar(rows: Iterable[Any], label: str, total: int | None = None, show: bool = True) -> tqdm:
    """A bar that appears only if the work takes over a second."""
    hide = not (show and is_main_process())
    return tqdm(rows, desc=label, total=total, unit=" rows", delay=1, leave=False, disable=hide)


def _columns(rows: Iterable[Located], prompt_column: str, name: str, needs_prompts: bool) -> tuple[str, ...]:
    columns: Row = {}
    for where, row in rows:
        columns |= _as_row(where, row, prompt_column, needs_prompts)
    if not columns:
        raise UsageError(f"{name} has no rows. It needs at least one, with a {prompt_column!r} column.")
    return tuple(columns)


def _as_dict(where: str, value: Any, prompt_column: str) -> Row:
    if isinstance(value, str):
        return {prompt_column: value}
    if not isinstance(value, Mapping):
        raise UsageError(f'{where} is of type {type(value).__name__}. Write each row as {{"{prompt_column}": ...}}.')
    return dict(value)


def _as_row(where: str, value: Any, prompt_column: str, needs_prompt: bool) -> Row:
    """A copy of the row with its prompt under "prompt". A column of another name stays, for rewards that ask for it."""
    row = _as_dict(where, value, prompt_column)
    check_limits(row, where)
    wanted = prompt_column.lower()
    key = prompt_column if prompt_column in row else next((k for k in row if str(k).strip().lower() == wanted), None)
    if key is not None:
        row["prompt"] = row.pop(key) if wanted == "prompt" else row[key]
    elif not needs_prompt and wanted == "prompt":  # a column that was named on purpose must be there
        row["prompt"] = None
    elif "input_ids" not in row or wanted not in ("prompt", "input_ids"):
        names = [str(column) for column in row]
        guess = get_close_matches(prompt_column, names, 1) or [n for n in names if n in _USUAL_NAMES] or ["NAME"]
        raise UsageError(
            f"{where} has no {prompt_column!r} column. Its columns are {names!r:.400}. "
            f"Name the one that holds the prompts with prompt_column (--prompt_column {guess[0]})."
        )
    if wanted == "input_ids":
        row.pop("prompt", None)
    return row
