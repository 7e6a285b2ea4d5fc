"""Several datasets joined into one, as a recipe's `datasets:` lists them."""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any

from covey.errors import UsageError

SPLIT_SEED = 42  # fixed, so that every process, and a resumed run, holds out the same rows


@dataclass
class DatasetConfig:
    """One dataset of a mixture. The first five are arguments of `datasets.load_dataset`."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str] | None = None
    split: str = "train"
    columns: list[str] | None = None  # those to keep; by default all
    fraction: float | None = None  # its share of the mixture, beside the others' fractions


@dataclass
class DatasetMixtureConfig:
    """Datasets to join, one after another."""

    datasets: list[DatasetConfig] = field(
        default_factory=list, metadata={"help": "Datasets to join: a list in a recipe, or one JSON object each."}
    )
    streaming: bool = field(default=False, metadata={"help": "Stream them."})
    test_split_size: float | None = field(
        default=None, metadata={"help": "Rows of them to hold out as the test split; below 1, a share."}
    )

    def __post_init__(self) -> None:
        if not isinstance(self.datasets, list | tuple):
            raise UsageError(f"datasets must be a list, with a `- path: ...` for each, but is {self.datasets!r:.200}.")
        self.datasets = [_as_config(entry, place) for place, entry in enumerate(self.datasets, start=1)]


def _as_config(entry: Any, place: int) -> DatasetConfig:
    if isinstance(entry, DatasetConfig):
        return entry
    keys = [key.name for key in dataclasses.fields(DatasetConfig)]
    if not isinstance(entry, dict) or "path" not in entry or entry.keys() - keys:
        raise UsageError(f"datasets, entry {place}, is {entry!r:.200}. Give a path, and any of {', '.join(keys[1:])}.")
    return DatasetConfig(**entry)


def get_dataset(mixture_config: DatasetMixtureConfig) -> Any:
    """A DatasetDict with the mixture as `train`, and with `test` if `test_split_size` is set."""
    return mixed(mixture_config, with_folders=False)


def mixed(mixture_config: DatasetMixtureConfig, with_folders: bool) -> Any:
    """with_folders: each row of a local file tells where its pictures' paths start from."""
    _check(mixture_config)

    import datasets

    parts = [_load(entry, mixture_config.streaming) for entry in mixture_config.datasets]
    if with_folders:
        parts = list(map(_with_its_folder, parts, mixture_config.datasets))
    if fractions := [entry.fraction for entry in mixture_config.datasets if entry.fraction is not None]:
        parts = _in_proportion(parts, fractions)
    try:
        joined = datasets.concatenate_datasets(parts)
    except (ValueError, TypeError) as error:
        raise UsageError(f"Cannot join the datasets. Keep only the `columns` that they share: {error}") from error
    size = mixture_config.test_split_size
    if size is None:
        return datasets.DatasetDict(train=joined)
    try:
        return joined.train_test_split(test_size=int(size) if size >= 1 else size, seed=SPLIT_SEED)
    except ValueError as error:
        raise UsageError(f"test_split_size is {size}, which cannot split {len(joined)} rows: {error}") from error


def _check(mixture: DatasetMixtureConfig) -> None:
    fractions = [entry.fraction for entry in mixture.datasets if entry.fraction is not None]
    are_shares = all(isinstance(each, int | float) and each >= 0 for each in fractions) and sum(fractions) > 0
    size = mixture.test_split_size
    rules = {
        "The mixture lists no datasets.": not mixture.datasets,
        "Give every dataset a fraction, or none.": 0 < len(fractions) < len(mixture.datasets),
        "Fractions are numbers of 0 or more, and one must be above 0.": fractions and not are_shares,
        "A stream has no length, so it cannot go with a fraction.": mixture.streaming and fractions,
        "A stream has no length, so it cannot go with test_split_size.": mixture.streaming and size is not None,
        "test_split_size is a share below 1, or a whole number of rows.": size and size > 1 and size % 1,
    }
    if broken := [rule for rule, is_broken in rules.items() if is_broken]:
        raise UsageError(" ".join(broken))


def _load(entry: DatasetConfig, streaming: bool) -> Any:
    import datasets

    try:
        dataset = datasets.load_dataset(
            entry.path, entry.name, entry.data_dir, entry.data_files, entry.split, streaming=streaming
        )
        return dataset if entry.columns is None else dataset.select_columns(entry.columns)
    except Exception as error:  # the library has no common base for its network, format and naming errors
        raise UsageError(f"Cannot load {entry}: {error.__cause__ or error}") from error


def _with_its_folder(part: Any, entry: DatasetConfig) -> Any:
    from covey.data.rows import FOLDER_COLUMN, folder_of

    files = {"data_dir": entry.data_dir, "data_files": entry.data_files}
    may_be_local = os.path.isdir(entry.path) or any(files.values())
    if not (may_be_local and (folder := folder_of(entry.path, entry.name, entry.split, **files))):
        return part
    if hasattr(part, "__len__"):
        return part.add_column(FOLDER_COLUMN, [str(folder)] * len(part))
    import datasets

    features = part.features and datasets.Features({**part.features, FOLDER_COLUMN: datasets.Value("string")})
    return part.map(lambda _: {FOLDER_COLUMN: str(folder)}, features=features)


def _in_proportion(parts: list[Any], fractions: list[float]) -> list[Any]:
    """The first rows of each: as many as keep the proportions, with no row twice."""
    shares = [fraction / sum(fractions) for fraction in fractions]
    rows = min(len(part) / share for part, share in zip(parts, shares, strict=True) if share)
    return [part.select(range(round(share * rows))) for part, share in zip(parts, shares, strict=True)]
