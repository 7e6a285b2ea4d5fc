"""The parser that scripts import: the commands' own, with the further methods of TRL's and transformers'."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from covey.config import parser
from covey.config.parser import as_flags, words_of
from covey.errors import UsageError

File = str | os.PathLike[str]


class ArgumentParser(parser.ArgumentParser):
    """Flags, a recipe, a file of flags or a dictionary, into dataclasses. It is also called `TrlParser`."""

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        """One instance per dataclass, and then a namespace if `add_argument` or `set_defaults` gave it anything.

        return_remaining_strings: the recipe's unknown keys and the unknown flags follow, as one list of words.
        fail_with_unknown_args: if false, the recipe's unknown keys are passed over, with a warning.
        separate_remaining_strings: they follow as two lists.
        """
        parsed = self._parse(_words_beside_the_script() + words_of(args), wants_recipe=True)
        return self._outputs(parsed, return_remaining_strings, fail_with_unknown_args, separate_remaining_strings)

    def parse_args_into_dataclasses(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        look_for_args_file: bool = True,
        args_filename: File | None = None,
        args_file_flag: str | None = None,
        *,
        fail_with_unknown_args: bool = True,
    ) -> tuple[Any, ...]:
        """The same, after the flags in `args_filename` or SCRIPT.args, and in each file after `args_file_flag`."""
        words = words_of(args)
        earlier = _words_beside_the_script() if look_for_args_file and not args_filename else []
        files = [args_filename] if args_filename else []
        if args_file_flag:
            finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            finder.add_argument(args_file_flag, dest="files", action="append", default=files)
            found, words = finder.parse_known_args(words)
            files = found.files
        earlier += [word for file in files for word in _text_of(file).split()]
        return self._outputs(self._parse(earlier + words), return_remaining_strings, fail_with_unknown_args)

    def parse_dict(self, args: Mapping[str, Any], allow_extra_keys: bool = False) -> tuple[Any, ...]:
        """One instance per dataclass, from these options alone."""
        self._declare()
        known, unknown = self._sorted_out(args, self._hints, self.prog)
        self._judge(unknown, self.prog, refuse=not allow_extra_keys)
        self.from_flags = set()
        self.from_recipe = set(known)
        return self._instances(known)

    def parse_json_file(self, json_file: File, allow_extra_keys: bool = False) -> tuple[Any, ...]:
        try:
            options = json.loads(_text_of(json_file))
        except json.JSONDecodeError as error:
            raise UsageError(f"{json_file} is not valid JSON: {error}.") from error
        if not isinstance(options, dict):
            raise UsageError(f"{json_file} must hold one object, with a key for each option.")
        return self.parse_dict(options, allow_extra_keys)

    def parse_yaml_file(self, yaml_file: File, allow_extra_keys: bool = False) -> tuple[Any, ...]:
        return self.parse_dict(self._read(yaml_file), allow_extra_keys)

    def set_defaults_with_config(self, **kwargs: Any) -> list[str]:
        """Makes these the defaults, of required arguments too. Returns the unknown ones, as flags."""
        self._declare()
        known, unknown = self._sorted_out(kwargs, self._names(), self.prog)
        self.set_defaults(**known)
        for action in self._own_arguments():
            action.required = action.required and action.dest not in known
        return as_flags(unknown)


def _words_beside_the_script() -> list[str]:
    """transformers' parser takes flags from train.args when it runs train.py."""
    file = os.path.splitext(sys.argv[0])[0] + ".args" if sys.argv else ""
    return _text_of(file).split() if os.path.isfile(file) else []


def _text_of(file: File) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"Could not read {file}: {error}.") from error
