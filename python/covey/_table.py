"""Products whose records are written by earlier work on the device."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING

from covey import _native
from covey._record import FLOAT_FIELDS, RECORD_WORDS, Fields

if TYPE_CHECKING:
    import torch

_WORD_BYTES = 8
_NOT_TRACEABLE = (
    "covey.gemm_table cannot run under torch.compile, which would not see the tensors that the "
    "records point at; call it from a function under torch.compiler.disable"
)


def new_table(capacity: int, *, device: torch.device | str) -> torch.Tensor:
    """Return an int64 tensor of `capacity` zeroed records, each of which does nothing."""
    import torch

    if not _is_integer(capacity):
        raise TypeError(f"capacity must be an int, not {type(capacity).__name__}")
    if capacity < 0:
        raise ValueError(f"capacity is negative: {capacity}")
    return torch.zeros(capacity, RECORD_WORDS, dtype=torch.int64, device=device)


def table_fields(table: torch.Tensor) -> Fields[torch.Tensor]:
    """Return a 1-D view of each field of the table: float64 for alpha and beta, else int64."""
    import torch

    words = _as_words(table)
    views = {name: words[:, word] for name, word in _native.RECORD_OFFSETS.items()}
    return Fields(**views | {name: views[name].view(torch.float64) for name in FLOAT_FIELDS})


def gemm_table(
    table: torch.Tensor,
    count: int | torch.Tensor | None = None,
    *,
    dtype: torch.dtype,
    out_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> None:
    """Compute the first `count` records of a table, which a GPU's host never reads.

    Args:
        table: Records, as from `new_table`. Their addresses and extents are trusted.
        count: An int, or an int32 or int64 scalar on the table's device. Defaults to all.
        dtype: Of A and B.
        out_dtype: Of C and D: `dtype` (the default), or float32 for 16-bit inputs.
        bias_dtype: `out_dtype` (the default) or `dtype`.
        kernel: For tests and tuning, a name from `kernels`.

    An invalid record's D becomes NaN, unless D is itself invalid or accumulates, and a later call
    or `check_errors` raises. The call can be captured in a CUDA graph, but not traced or compiled.
    """
    import torch

    if torch.compiler.is_dynamo_compiling():
        # An exception before the break would only make the compiler run this function eagerly.
        torch._dynamo.graph_break(msg=_NOT_TRACEABLE)
        raise RuntimeError(_NOT_TRACEABLE)
    _native.check_modes()

    capacity, count_address, count_is_64_bit = _capacity(table), 0, False
    if isinstance(count, torch.Tensor):
        _check_device_count(count, table)
        count_address, count_is_64_bit = count.data_ptr(), count.dtype == torch.int64
    elif count is not None:
        if not _is_integer(count):
            raise TypeError(f"count must be an int, a tensor or None, not {type(count).__name__}")
        if not 0 <= count <= capacity:
            raise ValueError(f"count is {count}, but the table holds {capacity} records")
        capacity = count
    where = table.get_device(), table.data_ptr(), capacity, count_address, count_is_64_bit
    _native.gemm_table(*where, dtype, out_dtype, bias_dtype, kernel)


def check_errors() -> None:
    """Wait for the current stream of each device that covey has used, and report bad input.

    Any call that computes raises the same error, without waiting, once the faulty work has ended.

    Raises:
        ValueError: Earlier work met a bad record, count, offset or expert index that has not been
            reported yet. The message tells of the first, and the device's others are forgotten.
    """
    _native.check_errors()


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _check_memory(tensor: torch.Tensor, name: str) -> None:
    from covey._torch.inspection import dense, refuse_freed

    refuse_freed(dense(tensor, name), name)
    if tensor.is_neg():
        raise ValueError(f"{name} is a negated view, whose memory does not hold its values")


def _capacity(table: torch.Tensor) -> int:
    """Check a table, and count its records."""
    import torch

    _check_memory(table, "table")
    if table.dtype not in (torch.int64, torch.uint8):
        raise TypeError(f"table has dtype {table.dtype}; it must be torch.int64 or torch.uint8")
    width = RECORD_WORDS * _WORD_BYTES // table.itemsize
    capacity = table.numel() // width
    if table.shape not in ((capacity, width), (capacity * width,)):
        raise ValueError(
            f"table has shape {list(table.shape)}; with {table.dtype} it must be "
            f"[capacity, {width}], or that flattened"
        )
    if not table.is_contiguous():
        raise ValueError(f"table must be contiguous, but has strides {list(table.stride())}")
    if table.data_ptr() % _WORD_BYTES:
        raise ValueError(f"table's address {table.data_ptr():#x} is no multiple of {_WORD_BYTES}")
    return capacity


def _as_words(table: torch.Tensor) -> torch.Tensor:
    import torch

    capacity = _capacity(table)
    return table.view(-1).view(torch.int64).view(capacity, RECORD_WORDS)


def _check_device_count(count: torch.Tensor, table: torch.Tensor) -> None:
    import torch

    _check_memory(count, "count")
    if count.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"count has dtype {count.dtype}; it must be torch.int32 or torch.int64")
    if count.numel() != 1:
        raise ValueError(f"count must have one element, but has shape {list(count.shape)}")
    if count.device != table.device:
        raise ValueError(f"count is on {count.device}, but table is on {table.device}")
