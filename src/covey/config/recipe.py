"""Reading a YAML recipe."""

import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from covey.config.fields import kinds_of
from covey.config.spellings import ALIASES
from covey.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Safe YAML in which 1e-5 is a number."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _refuse_nesting(text: str, path: Path) -> None:
    depth = 0
    anchored = set()
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if isinstance(event, yaml.CollectionStartEvent):
            anchored.add(event.anchor)
        if depth > MAX_DEPTH:
            raise UsageError(f"{path} nests deeper than {MAX_DEPTH} levels.")
        if isinstance(event, yaml.AliasEvent) and event.anchor in anchored:  # these can grow exponentially
            raise UsageError(f"{path}: *{event.anchor} repeats a list or a mapping. Write it out.")


def read_recipe(path: Path, hints: Mapping[str, Any]) -> dict[str, Any]:
    """The options by name. A field's single values stay text, for its own type to interpret."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES >> 20} MB, which no recipe is.")
        text = path.read_text(encoding="utf-8-sig")
        _refuse_nesting(text, path)
        loader = _Loader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} must hold one `option: value` per line.")
        options: dict[str, Any] = {}
        for key, node in root.value:
            name = str(key.value).strip().lstrip("-").replace("-", "_")
            name = name if name in hints else name.lower()
            if name in options:
                raise UsageError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice. Keep one.")
            hint = hints.get(name, hints.get(ALIASES.get(name, "")))
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            if hint and all(isinstance(item, yaml.ScalarNode) and not item.tag.endswith("null") for item in items):
                is_list = isinstance(node, yaml.SequenceNode)
                if is_list and not {typing.get_origin(kind) or kind for kind in kinds_of(hint)} & {list, tuple}:
                    raise UsageError(f"{path}, line {key.start_mark.line + 1}: {name} takes one value, not a list.")
                options[name] = [item.value for item in items] if is_list else node.value
            else:
                options[name] = loader.construct_object(node, deep=True)
        return options
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it with that encoding.") from error
    except OSError as error:
        raise UsageError(f"Could not read the recipe {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
