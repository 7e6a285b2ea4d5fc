"""An import hook that serves the tables of `names.py`. It answers for nothing outside `covey`.

It also explains a name that Covey lacks. When `from covey import X` finds no attribute, Python tries X as a module, and
so comes here. That leaves `hasattr` false, and gives the import an error of our own.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from covey.compat import packages
from covey.compat.names import LACKING, OTHERWISE, PATHS

_REAL = ("models", "trainer")  # Covey has modules of these names itself
_HOMES = {
    "DatasetConfig": "mixture",
    "SIMPLE_CHAT_TEMPLATE": "chats",
    "SIMPLE_QUERY_CHAT_TEMPLATE": "chats",
    "profiling_context": "profiling",
    "profiling_decorator": "profiling",
}
_VALUES: dict[str, Any] = {
    "RewardFunc": str | Callable[..., Any],
    "_SUPPORTS_RESPONSE_TEMPLATE": True,  # so does every transformers that Covey runs on; TRL's tests import it
    **{f"is_{name}_available": functools.partial(packages.is_available, name) for name in packages.PACKAGES},
}


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, folders: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("covey."):
            return None
        path = name.removeprefix("covey.")
        parent, _, last = path.rpartition(".")
        if path in _REAL:
            return _with_trls_names(PathFinder.find_spec(name, folders))
        if path in PATHS:
            return ModuleSpec(name, _TableLoader(), is_package=True)  # type: ignore[arg-type]
        is_trls = parent in PATHS or (not parent and last in LACKING)
        if is_trls and PathFinder.find_spec(name, folders) is None:
            raise ImportError(f"Covey has no counterpart of trl.{path}. {LACKING.get(last, OTHERWISE)}", name=name)
        return None


def _attribute(path: str, name: str) -> Any:
    if f"{path}.{name}" in PATHS:
        return importlib.import_module(f"covey.{path}.{name}")
    if name not in PATHS[path].split():
        raise AttributeError(f"module 'covey.{path}' has no attribute {name!r}. {LACKING.get(name, '')}".strip())
    if name in _HOMES:
        return getattr(importlib.import_module(f"covey.compat.{_HOMES[name]}"), name)
    return _VALUES[name] if name in _VALUES else getattr(sys.modules["covey"], name)


class _TrlModule(ModuleType):
    """One of TRL's paths. It holds no code, so a patch to one of TRL's internals in it is refused."""

    def __getattr__(self, name: str) -> Any:
        path = self.__name__.removeprefix("covey.")
        return PATHS[path].split() if name == "__all__" else _attribute(path, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_child = f"{self.__name__}.{name}".removeprefix("covey.") in PATHS
        if not (name.startswith("__") or is_child or name in self.__all__):
            raise AttributeError(f"Setting {self.__name__}.{name} would change nothing in Covey. {OTHERWISE}")
        super().__setattr__(name, value)


class _TableLoader:
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _TrlModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is nothing to run: each name is loaded when it is asked for."""


class _RealLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).setdefault("__path__", [])  # only a package can have paths below it
        vars(module)["__getattr__"] = functools.partial(_attribute, module.__name__.removeprefix("covey."))


def _with_trls_names(spec: ModuleSpec | None) -> ModuleSpec | None:
    if spec and isinstance(spec.loader, SourceFileLoader):
        spec.loader = _RealLoader(spec.loader.name, spec.loader.path)
    return spec
