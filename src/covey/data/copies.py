"""Copies of users' values, so that code which edits what it is handed changes nothing for anyone else."""

import copy
import functools
import gc
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from covey.console import log
from covey.data.images import is_pillow_image, load

# An object is copied for every completion and every function, so one that holds more than this is shared.
MOST_BYTES = 4 << 20
MOST_PARTS = 10_000

_UNCHANGING = frozenset({str, bytes, int, float, bool, complex, types.NoneType, object})
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_BOUND_CODE = (types.MethodType, functools.partial)


def own_copy(value: Any) -> Any:
    return own_copies([value])[0]


def own_copies(values: Iterable[Any]) -> list[Any]:
    """One copy of each, also where one value comes several times."""
    copier = _Copier(copies_objects=True)
    return [copier.copy(value, {}) for value in values]


def picture_copies(values: Iterable[Any]) -> list[Any]:
    """As `own_copies`, but an array that comes several times is copied once."""
    copier = _Copier(copies_objects=True)
    arrays: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if type(value) is list:
            return list(map(copied, value))
        return copier.copy(value, arrays if hasattr(value, "ndim") else {})

    return list(map(copied, values))


def own_containers(value: Any) -> Any:
    """A copy of the lists, tuples and dicts alone, which is cheap enough for every row of a dataset."""
    return _Copier(copies_objects=False).copy(value, {})


def survives_sending(value: Any) -> bool:
    """Whether another process could be given it."""
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:  # a class's own pickling may raise anything
        return False
    return True


class _Copier:
    """Copies containers, and with `copies_objects` all else that is fit to copy. The rest is shared."""

    def __init__(self, copies_objects: bool) -> None:
        self.copies_objects = copies_objects
        self.shared: dict[int, Any] = {}  # objects that were found unfit to copy, by id

    def copy(self, value: Any, made: dict[int, Any]) -> Any:
        """made: the copies so far by their originals' ids, so that a value which holds itself has an end."""
        kind = type(value)
        if kind in _UNCHANGING:
            return value
        if id(value) in made:
            return made[id(value)]
        if kind is tuple:
            return tuple(self.copy(item, made) for item in value)
        if kind is list:
            items = made[id(value)] = []
            items += [item if type(item) in _UNCHANGING else self.copy(item, made) for item in value]
            return items
        if kind is dict:
            entries = made[id(value)] = {}
            entries.update((key, self.copy(item, made)) for key, item in value.items())
            return entries
        if self.copies_objects and not isinstance(value, _CODE + _BOUND_CODE):
            return made.setdefault(id(value), self._object(value))
        return value

    def _object(self, value: Any) -> Any:
        if is_pillow_image(value):
            return _view_of(value)
        if id(value) not in self.shared and _is_fit_to_copy(value):
            try:
                is_tensor = hasattr(type(value), "untyped_storage")  # whose deep copy takes all that it is a view of
                return value.detach().clone() if is_tensor else copy.deepcopy(value)
            except Exception:  # a lock, a connection, or whatever a class of the user's refuses to copy
                pass
        self.shared[id(value)] = value
        if not isinstance(value, np.ndarray):
            _warn_of_sharing(type(value).__name__)
            return value
        view = value.view()
        view.flags.writeable = False
        return view


def _view_of(image: Any) -> Any:
    """It shares the pixels until it is drawn on, when Pillow copies them."""
    load(image, "An image in the data")
    view = image._new(image.im)
    view.readonly = 1
    vars(view).update({name: getattr(image, name) for name in ("format", "filename") if hasattr(image, name)})
    return view


def _is_fit_to_copy(value: Any) -> bool:
    """Whether all that it holds is small, and has no finalizer by which a copy would close the original's resource."""
    seen = {id(value)}
    waiting = [value]
    size = 0
    while waiting:
        part = waiting.pop()
        held = [each for each in gc.get_referents(part) if id(each) not in seen and not isinstance(each, _CODE)]
        seen.update(map(id, held))
        waiting += held
        size += _bytes_of(part)
        if size > MOST_BYTES or len(seen) > MOST_PARTS or hasattr(type(part), "__del__"):
            return False
    return True


def _bytes_of(part: Any) -> int:
    """That a copy would take."""
    if type(part) in _UNCHANGING:
        return 0
    is_array = hasattr(type(part), "nbytes") and not getattr(part, "is_sparse", False)
    return part.nbytes if is_array else sys.getsizeof(part)


@functools.cache
def _warn_of_sharing(kind: str) -> None:
    log.warning(
        f"A {kind} in the data is too large to copy, or cannot be copied. All the functions and completions "
        "that get it share it, so do not edit it."
    )
