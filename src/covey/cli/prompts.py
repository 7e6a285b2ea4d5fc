"""The prompts that a command's flags name: one dataset, or a recipe's mixture."""

from functools import cached_property
from pathlib import Path
from typing import Any

from covey.cli.inputs import Inputs
from covey.compat.mixture import DatasetMixtureConfig, mixed
from covey.errors import UsageError


class Source:
    """Making one refuses the flags that would do nothing for this kind of dataset."""

    def __init__(self, inputs: Inputs, mixture: DatasetMixtureConfig, prompt_column: str) -> None:
        self.inputs = inputs
        self.mixture = mixture
        self.prompt_column = prompt_column
        names = [name for name in (inputs.dataset_name, inputs.eval_dataset_name) if name]
        is_loaded_by_name = not all(_is_file(name) or _is_saved(name) for name in names)
        rules = {
            "Give dataset_name or datasets, not both.": inputs.dataset_name and mixture.datasets,
            "streaming is for a mixture of datasets. For one, use --dataset_streaming.": (
                mixture.streaming and not mixture.datasets
            ),
            "test_split_size is for a mixture. List the dataset under `datasets:`, or give --eval_dataset_name.": (
                mixture.test_split_size is not None and not mixture.datasets
            ),
            "Give test_split_size or eval_dataset_name, not both.": mixture.test_split_size
            and inputs.eval_dataset_name,
            "dataset_config is for a Hub dataset. A file or a saved dataset has none, and a mixture has `name:`.": (
                inputs.dataset_config and not is_loaded_by_name
            ),
            "dataset_streaming is for a Hub dataset. A file is read from disk anyway, and a mixture has `streaming`.": (
                inputs.dataset_streaming and not is_loaded_by_name
            ),
        }
        if broken := [rule for rule, is_broken in rules.items() if is_broken]:
            raise UsageError(" ".join(broken))

    def for_training(self) -> Any:
        return self._rows(self.inputs.dataset_name, self.inputs.dataset_train_split, "train")

    def held_out(self) -> Any:
        """Those that go with the training prompts, and so must be others."""
        inputs = self.inputs
        if not inputs.eval_dataset_name and inputs.dataset_name and _is_file(inputs.dataset_name):
            raise UsageError(f"{inputs.dataset_name} is one file, with no test split. Give --eval_dataset_name.")
        return self._rows(inputs.eval_dataset_name or inputs.dataset_name, inputs.dataset_test_split, "test")

    def for_evaluation(self) -> Any:
        """The same, where nothing is trained: a lone file, or a mixture that is not split, is taken whole."""
        name = self.inputs.eval_dataset_name or self.inputs.dataset_name
        split = self.inputs.dataset_test_split
        is_whole = not name and self.mixture.test_split_size is None and split == "test"
        return self._rows(name, "train" if is_whole else split, "test")

    @cached_property
    def _mixed(self) -> Any:
        return mixed(self.mixture, with_folders=True)

    def _rows(self, name: str | None, split: str, role: str) -> Any:
        """name: None for the mixture. role: train or test."""
        from covey.data.rows import load_split, open_rows

        reading: dict[str, Any] = {
            "prompt_column": self.prompt_column,
            "needs_prompts": not self.inputs.environment_factory,
        }
        if not name:
            if not self.mixture.datasets:
                raise UsageError("There are no held-out prompts. Give --eval_dataset_name.")
            if split not in self._mixed:
                raise UsageError(
                    f"The mixture has no split {split!r}. It has train, and with test_split_size also test. "
                    "To choose a dataset's split, give its entry a `split:`."
                )
            return open_rows(self._mixed[split], name=f"the mixture ({split})", **reading)
        if split not in ("train", "test") and (_is_file(name) or (Path(name).expanduser() / "state.json").is_file()):
            raise UsageError(f"{name} is a single split, so --dataset_{role}_split {split} would do nothing.")
        return load_split(
            name,
            config=self.inputs.dataset_config,
            split=split,
            streaming=self.inputs.dataset_streaming,
            **reading,
        )


def _is_file(name: str) -> bool:
    return Path(name).expanduser().is_file()


def _is_saved(name: str) -> bool:
    """Whether `save_to_disk` wrote it."""
    return any((Path(name).expanduser() / mark).is_file() for mark in ("state.json", "dataset_dict.json"))
