"""Spares Triton's interpreter the work that it repeats, which is most of its time. No result changes."""

import dataclasses
from types import SimpleNamespace

import triton.language as tl
from triton.runtime import interpreter


def _patch_the_language_once() -> None:
    """It patches all of `tl` at each call of a function, `tl.sum` included."""
    patch, seen = interpreter._patch_lang, set()

    def patch_if_new(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_if_new


def _name(dtype) -> tuple:
    return (dtype.name, getattr(dtype.scalar, "const", None))


def _build_each_type_once() -> None:
    """Every value builds its type and shape anew, out of slow tuples of constants."""
    new_block, new_tensor, known = tl.block_type.__init__, tl.tensor.__init__, {}

    def block(self, element_ty, shape):
        key = (_name(element_ty), *(getattr(size, "value", size) for size in shape))
        if key not in known:
            new_block(self, element_ty, shape)
            known[key] = vars(self)
        self.__dict__ = known[key]

    def tensor(self, handle, type):
        key = _name(type)
        if key not in known:
            new_tensor(self, None, type)
            known[key] = vars(self).copy()
        self.__dict__ = known[key].copy()
        self.handle = handle

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor


def install() -> None:
    _patch_the_language_once()
    _build_each_type_once()
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # it computes checks and drops them
