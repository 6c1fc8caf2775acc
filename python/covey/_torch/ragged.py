"""A ragged product, d = grouped_mm(a, b, offs) + bias + c.

da = grouped_mm(dd, bᵀ, offs)        db = grouped_mm(aᵀ, dd, offs)        dbias = sum(dd)

These hold in all four forms: the side that is cut only changes its role. c is what `out` held, if a
traced call accumulates.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from covey import _native
from covey._torch import is_unseen, quantized
from covey._torch.autocast import lowered
from covey._torch.operator import Call, Native, Operands, Operator, Options

_PLAIN = (None, False, False)
_ALIGNED_PITCH = 8  # Elements. With it a group of ones starts on 16 bytes, whatever its offset.


class Layout(NamedTuple):
    """torch copies a gradient that is not laid out as its leaf is."""

    shape: torch.Size
    order: list[int]  # The dimensions, from the longest stride to the shortest.


class Record(NamedTuple):
    """What the backward pass keeps besides a, b and offs."""

    dtype: torch.dtype
    cuts_columns: bool
    a_layout: Layout | None  # None if contiguous.
    b_layout: Layout | None
    bias_shape: torch.Size | None  # None if no gradient is needed.
    c_needs: bool


class GroupedMm(Operator):
    """The options are out_dtype, true_f32 (whatever torch's setting) and accumulate."""

    entry, compute, check = _native.grouped_mm, _native.compute_ragged, _native.check_ragged

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        return function(options, out, *operands)

    def suits(self, operands: Operands, options: Options, out: Any) -> bool:
        accumulate = options[-1]
        return accumulate is False or (accumulate is True and out is not None)

    def autocast(self, operands: Operands, options: Options) -> Operands:
        a, b, offs, bias, c = operands
        (a,), (b,), (bias,) = lowered(([a], [b]), ([bias],), options[0])
        return a, b, offs, bias, c

    def to_schema(self, operands: Operands, options: Options, out: Any) -> tuple[Any, ...]:
        operands, scales, formats = quantized.take_apart(operands)
        if out is None:
            return *operands, *options[:-1], scales, formats
        c = out if options[-1] else None
        return *operands[:4], c, options[0] or out.dtype, *options[1:-1], scales, formats

    def from_schema(self, arguments: tuple[Any, ...]) -> Call:
        return quantized.put_together(arguments[:5], *arguments[-2:]), (*arguments[5:-2], False)

    def new_results(self, operands: Operands, options: Options) -> Any:
        dtype, (a, b, offs) = self.check_shapes(operands, options), operands[:3]
        torch._check(a.shape[-1] == b.shape[-2])  # type: ignore[no-untyped-call]
        groups = (a if offs is None else offs).shape[:1] if a.ndim == b.ndim else ()
        return quantized.new_result(a, (*groups, a.shape[-2], b.shape[-1]), dtype)

    def remember(
        self, operands: Operands, options: Options, outputs: Any, needs: Sequence[bool], eager: bool
    ) -> tuple[Record, tuple[Tensor | None, ...]]:
        """Saves each factor's partner, if it will be used, and offs."""
        a, b, offs, bias, _ = operands
        a_needs, b_needs, _, bias_needs, c_needs = needs
        record = Record(
            (a if isinstance(a, Tensor) else outputs).dtype,
            a.ndim > b.ndim,
            _layout(a, eager) if a_needs else None,
            _layout(b, eager) if b_needs else None,
            bias.shape if bias_needs else None,
            c_needs,
        )
        return record, (b if a_needs else None, a if b_needs else None, offs)

    def gradients(self, record: Record, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        b, a, offs = saved
        dd = dense_gradient(incoming[0])
        da = db = dbias = None
        if a is not None or b is not None:
            narrow = dd.to(record.dtype)
            da = None if b is None else _product(narrow, b.mT, offs, record.a_layout)
            db = None if a is None else _product(a.mT, narrow, offs, record.b_layout)
        if record.bias_shape is not None:
            dbias = _bias_gradient(record.bias_shape, record.cuts_columns, dd, offs)
        return da, db, None, dbias, dd if record.c_needs else None


GROUPED_MM = GroupedMm(
    "grouped_mm",
    "(Tensor a, Tensor b, Tensor? offs, Tensor? bias, Tensor? c, ScalarType? out_dtype, "
    f"bool true_f32, {quantized.SCHEMA}) -> Tensor",
    labels={"c": "out"},
)


def _layout(x: Tensor, eager: bool) -> Layout | None:
    if not eager:
        # A closer look at a traced tensor's strides would add guards.
        by_columns = statically_known_true(x.stride(-2) == 1)
        return Layout(x.shape, [0, 2, 1] if x.ndim == 3 else [1, 0]) if by_columns else None
    if x.is_contiguous():
        return None
    strides = [stride or math.inf for stride in x.stride()]
    return Layout(x.shape, sorted(range(x.ndim), key=strides.__getitem__, reverse=True))


def dense_gradient(dd: Tensor) -> Tensor:
    """A sum's gradient is broadcast, and one copy costs less than the strided kernels would."""
    if dd.is_sparse:
        return dd.to_dense()
    known_strides = [stride for stride in dd.stride()[-2:] if isinstance(stride, int)]
    return dd if min(known_strides, default=0) == 1 else dd.contiguous()


def _product(left: Tensor, right: Any, offs: Tensor | None, layout: Layout | None) -> Any:
    operands = left, right, offs, None, None
    if layout is None:
        return GROUPED_MM.run(operands, _PLAIN)
    if is_unseen(operands):
        out = torch.empty_permuted(*layout, dtype=left.dtype, device=left.device)
        return GROUPED_MM.invoke(GROUPED_MM.compute, operands, _PLAIN, out, False)
    # torch would not see a write to out. The transposed product gives the one usual other layout.
    if layout.order[-1] == len(layout.order) - 2 and isinstance(right, Tensor):
        return GROUPED_MM.run((right.mT, left.mT, offs, None, None), _PLAIN).mT
    return GROUPED_MM.run(operands, _PLAIN)


def _bias_gradient(shape: torch.Size, cuts_columns: bool, dd: Tensor, offs: Any) -> Any:
    """Partial sums are kept in at least float32. Autograd rounds to the dtype of the bias."""
    wide = torch.promote_types(dd.dtype, torch.float32)
    groups, rows, columns = (shape[0], 1, shape[1]) if len(shape) == 2 else (1, 1, *shape)[-3:]
    if dd.ndim == 3:
        terms = dd if len(shape) == 3 else dd.sum(1, keepdim=True, dtype=wide)
    elif cuts_columns:
        terms = _rows_by_group(dd.mT, offs, (groups, columns, rows), wide).mT
    else:
        terms = _rows_by_group(dd, offs, (groups, rows, columns), wide)
    sums = terms.sum_to_size(groups, rows, columns)
    return sums if len(shape) == 3 else sums.reshape(shape)


def _rows_by_group(dd: Tensor, offs: Tensor, shape: tuple[int, int, int], wide: torch.dtype) -> Any:
    """Terms that sum to `shape`, where each group has its own rows of dd and no others."""
    one_for_all_groups, one_row, one_column = (guard_or_false(side == 1) for side in shape)
    if one_row:
        ones = dd.new_ones(dd.shape[0], _ALIGNED_PITCH)[:, :1].mT
        return GROUPED_MM.run((ones, dd, offs, None, None), (wide, True, False))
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
