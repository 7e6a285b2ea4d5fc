"""Ops, and forms of ops, that only CUDA has, written for host tensors."""

import torch

aten = torch.ops.aten


def _widening(op):
    """A softmax from fp16 to fp32."""
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _narrowing(op):
    """The backward pass of that."""
    return lambda gradient, output, dim, dtype: op(gradient, output, dim, gradient.dtype).to(dtype)


def _with_out_dtype(product):
    def run(*arguments, out=None, **scales):
        *operands, dtype = arguments
        if dtype not in (operands[-1].dtype, torch.float32) or operands[-2].dtype != operands[-1].dtype:
            raise RuntimeError("The operands must have one type, and out_dtype must be that or fp32.")
        result = product(*(operand.float() for operand in operands), **scales).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return run


def _histogram(x, *bins):
    return aten.histc(x if x.is_floating_point() else x.double(), *bins).to(x.dtype)


STAND_INS = {
    aten._softmax.default: _widening(aten._softmax),
    aten._log_softmax.default: _widening(aten._log_softmax),
    aten._softmax_backward_data.default: _narrowing(aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: _narrowing(aten._log_softmax_backward_data),
    aten.histc.default: _histogram,
    aten.record_stream.default: lambda tensor, stream: None,
} | {
    getattr(product, overload): _with_out_dtype(product)
    for product in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
    for overload in ("dtype", "dtype_out")
}
