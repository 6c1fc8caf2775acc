"""A list of products, D = alpha A B + beta C + bias.

dA = alpha dD Bᵀ        dB = alpha Aᵀ dD        dC = beta sum(dD)        dbias = sum(dD)

Each is grouped over the problems that need it. The sums undo broadcasting. Host time rules here,
so the usual case, in which every problem needs the same, runs no Python code for each tensor.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from covey import _native
from covey._torch import as_float, is_eager, is_unseen, quantized
from covey._torch.autocast import cast, lowered
from covey._torch.operator import Call, Native, Operands, Operator, Options, dense, flatten

T = TypeVar("T")


class Record(NamedTuple):
    """What the backward pass keeps besides A and B."""

    dtype: torch.dtype
    widens: bool  # D's dtype is not that of A and B.
    alpha: Sequence[float]
    beta: Sequence[float]  # One for each member of C.
    # torch copies a gradient that is not laid out as its leaf is.
    a_by_columns: list[bool] | None
    b_by_columns: list[bool] | None
    addend_count: int
    addend_shapes: dict[int, torch.Size]  # By place among C and bias, where a gradient is needed.


class Gemm(Operator):
    """The options are alpha, beta, out_dtype and kernel."""

    entry, compute, check = _native.gemm, _native.compute, _native.check

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        return function(options, out, *operands, share_storage)

    def suits(self, operands: Operands, options: Options, out: Any) -> bool:
        alpha, beta = options[0], 0 if options[1] is None else options[1]
        return (
            all(len(x) == len(operands[0]) for x in (alpha, beta) if isinstance(x, (list, tuple)))
            and all(isinstance(x, (int, float)) for x in (*_listed(alpha), *_listed(beta)))
            and (operands[2] is not None or all(x == 0 for x in _listed(beta)))
        )

    def autocast(self, operands: Operands, options: Options) -> Operands:
        return lowered(operands[:2], operands[2:], options[2])

    def settle(self, operands: Operands, options: Options) -> Options:
        count, beta = len(operands[0]), options[1]
        # Not [], since torch.export.save cannot write an empty list of scalars.
        betas = _floats(1.0 if beta is None else beta, count) if operands[2] else None
        return _floats(options[0], count), betas, *options[2:]

    def to_schema(self, operands: Operands, options: Options, out: Any) -> tuple[Any, ...]:
        A, B, C, bias = operands
        out_dtype = options[2] if out is None else options[2] or out[0].dtype
        factors, scales, formats = quantized.take_apart([*B, *A])
        A, B = factors[len(B) :], factors[: len(B)]
        return A, B, C or [], bias or [], *options[:2], out_dtype, *options[3:], scales, formats

    def from_schema(self, arguments: tuple[Any, ...]) -> Call:
        A, B, C, bias = arguments[:4]
        if arguments[-1]:
            factors = quantized.put_together([*B, *A], *arguments[-2:])
            A, B = factors[len(B) :], factors[: len(B)]
        return (A, B, C or None, bias or None), arguments[4:-2]

    def new_results(self, operands: Operands, options: Options) -> list[Tensor]:
        dtype, D = self.check_shapes(operands, options), []
        for a, b in zip(operands[0], operands[1], strict=True):
            torch._check(a.shape[1] == b.shape[0])  # type: ignore[no-untyped-call]
            D.append(quantized.new_result(a, (a.shape[0], b.shape[1]), dtype))
        return D

    def remember(
        self, operands: Operands, options: Options, outputs: Any, needs: Sequence[bool], eager: bool
    ) -> tuple[Record, list[Tensor | None]]:
        """Saves each factor's partner, if it will be used."""
        (A, B, C, bias), (alpha, beta, out_dtype) = operands, options[:3]
        count, addends = len(A), flatten((C, bias))
        dtype = next((a.dtype for a in A if isinstance(a, Tensor)), outputs[0].dtype)
        a_needs, b_needs, addend_needs = needs[:count], needs[count : 2 * count], needs[2 * count :]
        record = Record(
            dtype,
            out_dtype not in (None, dtype),
            alpha,
            beta if C and beta else (),
            # A look at a traced tensor's strides would add guards.
            _by_columns(A, not all(a_needs)) if eager and any(a_needs) else None,
            _by_columns(B, not all(b_needs)) if eager and any(b_needs) else None,
            len(addends),
            {i: x.shape for i, x in compress(enumerate(addends), addend_needs)},
        )
        return record, [*_where(a_needs, B), *_where(b_needs, A)]

    def gradients(self, record: Record, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        count = len(incoming)
        must_narrow = record.widens and any(x is not None for x in saved)
        narrow = _in_dtype(_dense(incoming), record.dtype) if must_narrow else incoming
        dA = _products(record, narrow, saved[:count], _native.FLAG_TRANSPOSE_B)
        dB = _products(record, saved[count:], narrow, _native.FLAG_TRANSPOSE_A)
        return [*dA, *dB, *_addend_gradients(record, incoming)]


# A Scalar may be computed from a dynamic size. A float would be fixed at its traced value.
GEMM = Gemm(
    "gemm",
    "(Tensor[] A, Tensor[] B, Tensor?[] C, Tensor?[] bias, Scalar[] alpha, Scalar[]? beta, "
    f"ScalarType? out_dtype, str? kernel, {quantized.SCHEMA}) -> Tensor[]",
)


def _listed(factor: Any) -> Any:
    return factor if isinstance(factor, (list, tuple)) else [factor]


def _floats(factor: Any, count: int) -> list[float]:
    if isinstance(factor, (list, tuple)):
        return [x if type(x) is float else as_float(x) for x in factor]
    return [factor if type(factor) is float else as_float(factor)] * count


def _where(needs: Sequence[bool], tensors: Sequence[Tensor]) -> Sequence[Tensor | None]:
    if all(needs):
        return tensors
    return [x if need else None for x, need in zip(tensors, needs, strict=True)]


def _by_columns(tensors: Sequence[Any], may_be_quantized: bool) -> list[bool] | None:
    """None if no tensor is column-major."""
    plain = [x for x in tensors if isinstance(x, Tensor)] if may_be_quantized else tensors
    if all(map(Tensor.is_contiguous, plain)):
        return None
    return [isinstance(x, Tensor) and not x.is_contiguous() and x.stride(0) == 1 for x in tensors]


def _dense(tensors: Sequence[Any]) -> list[Any]:
    return [dense(x) for x in tensors]


def _picked(values: Sequence[T], indices: Sequence[int]) -> list[T]:
    """The indices rise, so there are as many as values only if they name all."""
    return list(values) if len(indices) == len(values) else [values[i] for i in indices]


def _put(values: list[T], indices: Sequence[int], new: Sequence[T]) -> list[T]:
    if len(indices) == len(values):
        return list(new)
    for i, value in zip(indices, new, strict=True):
        values[i] = value
    return values


def _in_dtype(grads: Sequence[Tensor | None], dtype: torch.dtype) -> Sequence[Tensor | None]:
    wide = {i: x for i, x in enumerate(grads) if x is not None}
    return _put(list(grads), list(wide), cast(list(wide.values()), [dtype] * len(wide)))


def _products(record: Record, lefts: Sequence[Any], rights: Sequence[Any], transpose: int) -> Any:
    """alpha times left times right, with one side transposed, wherever neither is None."""
    is_dB = transpose == _native.FLAG_TRANSPOSE_A
    by_columns = record.b_by_columns if is_dB else record.a_by_columns
    if not torch.compiler.is_dynamo_compiling():
        usual = _bare(_native.gemm, lefts, rights, record.alpha, transpose, by_columns)
        if usual is not None:
            return usual

    results: list[Tensor | None] = [None] * len(lefts)
    live = [i for i, x in enumerate(lefts) if x is not None and rights[i] is not None]
    if not live:
        return results
    A, B = _dense(_picked(lefts, live)), _dense(_picked(rights, live))
    alpha = _picked(record.alpha, live)
    if is_unseen(A + B):
        by_columns = by_columns and _picked(by_columns, live)
        return _put(results, live, _bare(_native.compute, A, B, alpha, transpose, by_columns))
    A, B = ([x.mT for x in A], B) if is_dB else (A, [x.mT for x in B])
    return _put(results, live, GEMM.run((A, B, None, None), (alpha, None, None, None)))


def _bare(
    function: Native,
    A: Sequence[Any],
    B: Sequence[Any],
    alpha: float | Sequence[float],
    flags: int,
    by_columns: list[bool] | None = None,
) -> Any:
    """Products with no addend, straight from the extension."""
    return function((alpha, None, None, None), None, A, B, None, None, False, flags, by_columns)


def _addend_gradients(record: Record, dD: Sequence[Any]) -> list[Tensor | None]:
    count = len(dD)
    results: list[Tensor | None] = [None] * record.addend_count
    live = [i for i in record.addend_shapes if dD[i % count] is not None]
    if not live:
        return results
    grads = _dense([dD[i % count] for i in live])
    shapes = [record.addend_shapes[i] for i in live]
    factors = [record.beta[i] if i < len(record.beta) else 1.0 for i in live]
    if is_unseen(grads):
        sums = _scaled(_grouped_sums(grads, shapes), factors)
    else:
        sums = [_torchs_sum(grad, shape) for grad, shape in zip(grads, shapes, strict=True)]
        sums = [_times(x, factor) for x, factor in zip(sums, factors, strict=True)]
    return _put(results, live, sums)


def _torchs_sum(grad: Tensor, shape: torch.Size) -> Tensor:
    """Inductor's sums of a million terms lose three more digits than eager ones, so go wider."""
    broadcasts = len(shape) < 2 or any(isinstance(side, int) and side == 1 for side in shape)
    if broadcasts and grad.dtype == torch.float32 and not is_eager([grad]):
        return grad.double().sum_to_size(shape).float()
    return grad.sum_to_size(shape)


def _times(tensor: Tensor, factor: float) -> Tensor:
    """Comparing a traced factor would add a guard."""
    return tensor if isinstance(factor, float) and factor == 1 else tensor * factor


def _scaled(tensors: list[Tensor], factors: list[float]) -> list[Tensor]:
    """It also copies a gradient that came as a piece of a larger one, such as a torch.cat's."""
    chosen = [
        i
        for i, x in enumerate(tensors)
        if factors[i] != 1 or x.untyped_storage().nbytes() > x.nbytes
    ]
    if not chosen:
        return tensors
    products = torch._foreach_mul(_picked(tensors, chosen), _picked(factors, chosen))
    return _put(tensors, chosen, products)


def _needs_sum(grad: Tensor, shape: torch.Size, side: int) -> bool:
    # Even a single row is summed: torch would keep a mere view of dD as the leaf's .grad, and
    # accumulate into memory that others share.
    if side == -2 and len(shape) < 2:
        return True
    return (1, *shape)[side] == 1 and grad.shape[side] != 1


def _grouped_sums(grads: list[Tensor], shapes: list[torch.Size]) -> list[Tensor]:
    """sum_to_size for each, as products with vectors of ones: down the rows, then across."""
    sums = list(grads)
    for side in (-2, -1):
        lengths = {
            i: sums[i].shape[side]
            for i, shape in enumerate(shapes)
            if _needs_sum(sums[i], shape, side)
        }
        if not lengths:
            continue
        longest = grads[0].new_ones(1, max(lengths.values()))
        rows = {length: longest.narrow(1, 0, length) for length in set(lengths.values())}
        ones, terms = [rows[length] for length in lengths.values()], [sums[i] for i in lengths]
        if side == -2:
            products = _bare(_native.compute, ones, terms, 1.0, _native.FLAG_TRUE_F32)
        else:
            flags = _native.FLAG_TRUE_F32 | _native.FLAG_TRANSPOSE_B
            products = _bare(_native.compute, terms, ones, 1.0, flags)
        sums = _put(sums, list(lengths), products)
    return [x if len(shape) == 2 else x.view(shape) for x, shape in zip(sums, shapes, strict=True)]
