"""The layout of the C header's covey_gemm_problem, in 64-bit words."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from covey import _native

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class Fields(Generic[T]):
    """One value for each field of a record. a, b, c, bias and d are the matrices' addresses."""

    m: T
    n: T
    k: T
    a: T
    a_row_stride: T
    a_col_stride: T
    b: T
    b_row_stride: T
    b_col_stride: T
    c: T
    c_row_stride: T
    c_col_stride: T
    bias: T
    bias_row_stride: T
    bias_col_stride: T
    d: T
    d_row_stride: T
    d_col_stride: T
    alpha: T
    beta: T


RECORD_WORDS: int = _native.RECORD_WORDS
RECORD_OFFSETS: Fields[int] = Fields(**_native.RECORD_OFFSETS)
FLOAT_FIELDS = ("alpha", "beta")
