"""How a kernel finds the rows of a strided view, such as some columns of a wider product, with no copy of it."""

from typing import NamedTuple

from torch import Tensor


class Rows(NamedTuple):
    """They are numbered through two axes, and row r starts at (r // inner) outer_stride + (r % inner) inner_stride."""

    rows: int
    inner: int
    outer_stride: int
    inner_stride: int
    size: int


def by_rows(x: Tensor, *leading: int) -> Tensor:
    """[*leading, size], with each row in one piece. It is a view wherever one can be."""
    return (x if x.stride(-1) == 1 else x.contiguous()).reshape(*leading, x.shape[-1])


def rows_of(x: Tensor) -> tuple[Tensor, Rows]:
    """x or a copy, and where its rows are. One sequence's heads need no copy, in whichever order they come."""
    size = x.shape[-1]
    if x.is_contiguous():
        return x, Rows(x.numel() // size, 1, size, 0, size)
    x = by_rows(x, -1, x.shape[-2] if x.dim() > 1 else 1)
    return x, Rows(x.numel() // size, x.shape[1], x.stride(0), x.stride(1), size)
