"""A tensor is cast once, and that changes no number."""

import gc
import weakref

import pytest
import torch

from covey.models.casts import cast_once

HALF = torch.bfloat16


def test_uses_share_one_copy_and_their_gradients_add_in_fp32():
    torch.manual_seed(0)
    x, upstream = torch.randn(50, requires_grad=True), list(torch.randn(3, 50).to(HALF))
    with torch.no_grad():
        early = cast_once(x, HALF)
    uses = [cast_once(x, HALF) for _ in upstream]
    assert {use.data_ptr() for use in uses} == {early.data_ptr()} and early.equal(x.to(HALF))
    expected = torch.autograd.grad([x.to(HALF) for _ in upstream], x, upstream)
    torch.testing.assert_close(torch.autograd.grad(uses, x, upstream), expected, rtol=0, atol=0)
    assert cast_once(x, x.dtype) is x and cast_once(x, torch.float16).dtype == torch.float16


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_in_place_to_either_is_noticed(mode):
    with mode():
        x = torch.ones(2, 2)
        cast_once(x, HALF).zero_()
        assert cast_once(x, HALF).eq(1).all()
        x[0].add_(1)
        assert cast_once(x, HALF).tolist() == [[2, 2], [1, 1]]


def test_a_weight_keeps_no_copy():
    weight = torch.nn.Parameter(torch.ones(2))
    cast_once(weight, HALF)
    weight.data.zero_()
    assert not cast_once(weight, HALF).any()


def test_the_copy_goes_with_its_tensor_without_the_garbage_collector():
    gc.disable()
    try:
        x = torch.ones(2, requires_grad=True) * 2
        copy = weakref.ref(cast_once(x, HALF).untyped_storage())
        assert copy() is not None
        del x
        assert copy() is None
    finally:
        gc.enable()
