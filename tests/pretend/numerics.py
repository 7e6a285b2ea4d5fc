"""Gives Triton's interpreter the arithmetic of a card.

numpy has no bf16, so the interpreter keeps its bits in integers, and then adds and multiplies those. Here a bf16
value is an fp32 array that is rounded whenever it is made, and is 16 bits only in memory and in a bit cast.
"""

import functools

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_usual_numpy_type = functools.cache(interpreter._get_np_dtype)


def _is_bf16(dtype) -> bool:
    return dtype.scalar.name == "bf16"


def _numpy_type(dtype) -> np.dtype:
    if dtype.scalar.is_ptr():
        return np.dtype(np.uint64)
    return np.dtype(np.float32) if _is_bf16(dtype) else _usual_numpy_type(dtype.scalar)


def _keep_bits(values: np.ndarray, mask: int) -> np.ndarray:
    return (values.view(np.uint32) & np.uint32(mask)).view(np.float32)


def _round_to_bf16(values: np.ndarray) -> np.ndarray:
    """To the nearest, and from a tie to the even one."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    rounded = _keep_bits(bits + np.uint32(0x7FFF) + ((bits >> 16) & 1), 0xFFFF0000)
    return np.where(np.isnan(values), np.float32("nan"), rounded)


def _to_bits(value: TensorHandle) -> TensorHandle:
    return TensorHandle((value.data.view(np.uint32) >> 16).astype(np.uint16), tl.uint16)


def _from_bits(bits: np.ndarray) -> TensorHandle:
    return TensorHandle((bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32), tl.bfloat16)


def _new_handle(handle: TensorHandle, data: np.ndarray, dtype, attr=None) -> None:
    is_number = data.dtype != np.bool_  # a comparison's result is labelled with the type of its operands
    handle.data = _round_to_bf16(data) if is_number and _is_bf16(dtype) else data
    handle.dtype = dtype
    handle.attr = attr or {}


class CardBuilder(InterpreterBuilder):
    def get_bf16(self, value):
        return TensorHandle(np.array([value], np.float32), tl.bfloat16)

    def create_masked_load(self, pointers, mask, other, *args, **kwargs):
        dtype = pointers.get_element_ty()
        if other is None and dtype.is_standard_floating():  # such lanes are undefined
            other = TensorHandle(np.full(pointers.data.shape, np.nan, _numpy_type(dtype)), dtype)
        if not _is_bf16(dtype):
            return super().create_masked_load(pointers, mask, other, *args, **kwargs)
        pointers = TensorHandle(pointers.data, tl.pointer_type(tl.uint16))
        return _from_bits(super().create_masked_load(pointers, mask, _to_bits(other), *args, **kwargs).data)

    def create_masked_store(self, pointers, value, *args, **kwargs):
        value = _to_bits(value) if _is_bf16(pointers.get_element_ty()) else value
        return super().create_masked_store(pointers, value, *args, **kwargs)

    def create_atomic_rmw(self, operation, pointers, *args):
        if _is_bf16(pointers.get_element_ty()):
            raise NotImplementedError("The pretend device has no atomics on bf16.")
        return super().create_atomic_rmw(operation, pointers, *args)

    def cast_impl(self, source, dtype):
        return TensorHandle(source.data.astype(_numpy_type(dtype)), dtype.scalar)

    def create_fp_to_fp(self, source, dtype, rounding):
        if source.dtype.scalar.is_fp8():
            source = super().create_fp_to_fp(source, tl.float32, None)
        source = self.cast_impl(source, tl.float32)
        truncates = rounding == ir.ROUNDING_MODE.RTZ
        if truncates and _is_bf16(dtype):
            return TensorHandle(_keep_bits(source.data, 0xFFFF0000), tl.bfloat16)
        if truncates or dtype.scalar.is_fp8():
            return super().create_fp_to_fp(source, dtype, rounding)
        return self.cast_impl(source, dtype)

    def create_bitcast(self, source, dtype):
        source = _to_bits(source) if _is_bf16(source.dtype) else source
        return _from_bits(source.data) if _is_bf16(dtype) else super().create_bitcast(source, dtype)

    def create_fabs(self, value):
        return self.unary_op(value, np.abs) if _is_bf16(value.dtype) else super().create_fabs(value)

    def create_dot(self, left, right, total, precision, *args):
        if left.dtype.scalar.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
            left, right = (TensorHandle(_keep_bits(x.data, 0xFFFFE000), tl.float32) for x in (left, right))
        return super().create_dot(left, right, total, precision, *args)


def install() -> None:
    def fits(data, dtype, usual=interpreter._validate_np_data_size):
        return _is_bf16(dtype) or usual(data, dtype)

    interpreter._get_np_dtype = _numpy_type
    interpreter._validate_np_data_size = fits
    TensorHandle.__init__ = _new_handle
    builder = interpreter.interpreter_builder
    builder.__class__ = CardBuilder
    builder.codegen_fns["min_dot_size"] = lambda left, right: (1, 1, 16)
