"""The backward formula of a ragged product, for eager and traced calls alike.

da = grouped_mm(dd, bᵀ, offs)        db = grouped_mm(aᵀ, dd, offs)        dbias = sum(dd)

These hold in all four forms: the side that is cut only changes its role.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from covey._call import is_unseen
from covey._ragged_call import RaggedCall, compute

Multiply = Callable[[RaggedCall], Tensor]

_ALIGNED_PITCH = 8  # Elements. With it a group of ones starts on 16 bytes, whatever its offset.


class Layout(NamedTuple):
    """torch copies a gradient that is not laid out as its leaf is."""

    shape: torch.Size
    order: list[int]  # The dimensions, from the longest stride to the shortest.


class Record(NamedTuple):
    """What the backward pass keeps besides a, b and offs."""

    cuts_columns: bool
    a_layout: Layout | None  # None if contiguous.
    b_layout: Layout | None
    bias_shape: torch.Size | None  # None if no gradient is needed.
    c_needs: bool


def remember(
    call: RaggedCall, needs: Sequence[bool], eager: bool
) -> tuple[Record, tuple[Tensor | None, ...]]:
    """The tuple has each factor's partner, if it will be used, and offs."""
    a_needs, b_needs, _, bias_needs, c_needs = needs
    record = Record(
        call.a.ndim > call.b.ndim,
        _layout(call.a, eager) if a_needs else None,
        _layout(call.b, eager) if b_needs else None,
        call.bias.shape if call.bias is not None and bias_needs else None,
        c_needs,
    )
    return record, (call.b if a_needs else None, call.a if b_needs else None, call.offs)


def _layout(x: Tensor, eager: bool) -> Layout | None:
    if not eager:
        # A closer look at a traced tensor's strides would add guards.
        by_columns = statically_known_true(x.stride(-2) == 1)
        return Layout(x.shape, [0, 2, 1] if x.ndim == 3 else [1, 0]) if by_columns else None
    if x.is_contiguous():
        return None
    strides = [stride or math.inf for stride in x.stride()]
    return Layout(x.shape, sorted(range(x.ndim), key=strides.__getitem__, reverse=True))


def gradients(
    record: Record, saved: Sequence[Any], dd: Tensor, multiply: Multiply
) -> tuple[Tensor | None, ...]:
    """Of a, b, offs, bias and c. `multiply` is a product that torch can differentiate and trace."""
    b, a, offs = saved
    dd = dense_gradient(dd)
    da = db = dbias = None
    if a is not None or b is not None:
        narrow = dd.to((b if a is None else a).dtype)
        da = None if b is None else _product(narrow, b.mT, offs, record.a_layout, multiply)
        db = None if a is None else _product(a.mT, narrow, offs, record.b_layout, multiply)
    if record.bias_shape is not None:
        dbias = _bias_gradient(record.bias_shape, record.cuts_columns, dd, offs, multiply)
    return da, db, None, dbias, dd if record.c_needs else None


def dense_gradient(dd: Tensor) -> Tensor:
    """A sum's gradient is broadcast, and one copy costs less than the strided kernels would."""
    if dd.is_sparse:
        return dd.to_dense()
    known_strides = [stride for stride in dd.stride()[-2:] if isinstance(stride, int)]
    return dd if min(known_strides, default=0) == 1 else dd.contiguous()


def _product(
    left: Tensor, right: Tensor, offs: Tensor | None, layout: Layout | None, multiply: Multiply
) -> Tensor:
    call = RaggedCall(left, right, offs)
    if layout is None:
        return multiply(call)
    if is_unseen((left, right, offs)):
        return compute(call, torch.empty_permuted(*layout, dtype=left.dtype, device=left.device))
    # torch would not see a write to out. The transposed product gives the one usual other layout.
    if layout.order[-1] == len(layout.order) - 2:
        return multiply(RaggedCall(right.mT, left.mT, offs)).mT
    return multiply(call)


def _bias_gradient(
    shape: torch.Size, cuts_columns: bool, dd: Tensor, offs: Any, multiply: Multiply
) -> Tensor:
    """Partial sums are kept in at least float32. Autograd rounds to the dtype of the bias."""
    wide = torch.promote_types(dd.dtype, torch.float32)
    groups, rows, columns = (shape[0], 1, shape[1]) if len(shape) == 2 else (1, 1, *shape)[-3:]
    if dd.ndim == 3:
        terms = dd if len(shape) == 3 else dd.sum(1, keepdim=True, dtype=wide)
    elif cuts_columns:
        terms = _rows_by_group(dd.mT, offs, (groups, columns, rows), wide, multiply).mT
    else:
        terms = _rows_by_group(dd, offs, (groups, rows, columns), wide, multiply)
    sums = terms.sum_to_size(groups, rows, columns)
    return sums if len(shape) == 3 else sums.reshape(shape)


def _rows_by_group(
    dd: Tensor, offs: Tensor, shape: tuple[int, int, int], wide: torch.dtype, multiply: Multiply
) -> Tensor:
    """Terms that sum to `shape`, where each group has its own rows of dd and no others."""
    one_for_all_groups, one_row, one_column = (guard_or_false(side == 1) for side in shape)
    if one_row:
        ones = dd.new_ones(dd.shape[0], _ALIGNED_PITCH)[:, :1].mT
        return multiply(RaggedCall(ones, dd, offs, out_dtype=wide, true_f32=True))
    ends = offs.long()
    starts = torch.nn.functional.pad(ends, (1, 0))[:-1]
    are_bad = ((ends < starts) | (ends > dd.shape[0])).any()
    row = torch.arange(dd.shape[0], device=dd.device)
    is_own = (starts[:, None] <= row) & (row < ends[:, None]) & ~are_bad
    is_own = is_own.any(0, keepdim=True) if one_for_all_groups else is_own
    terms = dd.sum(1, keepdim=True, dtype=wide) if one_column else dd
    # Bad offsets give NaN, as in a product. The forward pass has reported them.
    elsewhere = terms.new_zeros(()).masked_fill(are_bad, math.nan)
    return torch.where(is_own[:, :, None], terms, elsewhere)
