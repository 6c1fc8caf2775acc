"""What the extension needs from NumPy, and its slow path for unusual arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey import _native

ARRAY_TYPE = np.ndarray
DTYPES = tuple(np.dtype(name) if name else None for name in _native.NUMPY_DTYPE_NAMES)
_CODES = {dtype.type: code for code, dtype in enumerate(DTYPES) if dtype is not None}

empty = np.empty


def dtype_code(out_dtype: Any) -> int:
    """The covey_dtype of anything that names one of NumPy's."""
    try:
        return _CODES[np.dtype(out_dtype).type]
    except (TypeError, KeyError):
        raise TypeError(f"out_dtype must be NumPy's {_in_words('or')}, not {out_dtype!r}") from None


def _in_words(conjunction: str) -> str:
    *most, last = filter(None, _native.NUMPY_DTYPE_NAMES)
    return f"{', '.join(most)} {conjunction} {last}"


def _unmasked(array: object, name: str, first: str) -> NDArray[Any]:
    if not isinstance(array, np.ndarray):
        why = f"a numpy.ndarray like {first}"
        why = "a torch.Tensor or a numpy.ndarray" if name == first else why
        raise TypeError(f"{name} must be {why}, not {type(array).__name__}")
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask covey would ignore")
    return array


def integers_in_memory(array: object, name: str, first: str) -> NDArray[Any]:
    """Return `array`, or a copy if it is not contiguous, aligned and native; or refuse it."""
    array = _unmasked(array, name, first)
    if array.dtype.kind != "i" or array.itemsize not in (4, 8):
        raise TypeError(f"{name} has dtype {array.dtype}; it must be int32 or int64")
    if array.ndim != 1 and name not in ("top_k_index", "page_table"):
        raise ValueError(f"{name} must be 1-D, not {array.ndim}-D")
    return np.require(array, array.dtype.type, ["C_CONTIGUOUS", "ALIGNED"])


def in_memory(
    array: object, argument: str, index: int, first: str, may_be_mask: bool = False
) -> NDArray[Any]:
    """Return a plain view of `array`, or a copy if the library cannot read it; or refuse it."""
    name = argument if index < 0 else f"{argument}[{index}]"
    array = _unmasked(array, name, first)
    if may_be_mask and array.dtype == bool:
        return np.asarray(array)
    if name == "key_mask":
        raise TypeError(f"{name} has dtype {array.dtype}; it must be bool")
    if array.dtype.type not in _CODES:
        taken = "bool, " * may_be_mask + _in_words("and")
        raise TypeError(f"{name} has dtype {array.dtype}; covey takes {taken}")
    if argument == "out":
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only")
        if not (array.flags.aligned and array.dtype.isnative):
            raise ValueError(f"{name} is misaligned or byte-swapped, which covey cannot write")
    # The view drops a byte order that is spelled out but native.
    native = np.dtype(array.dtype.type)
    return np.asarray(np.require(array, native, ["ALIGNED"]).view(native))
