"""The floating-point dtypes. Nothing else in the package lists them."""

from collections.abc import Sequence
from typing import NamedTuple


class Dtype(NamedTuple):
    name: str  # In torch, and in NumPy if it has the type.
    widens: bool  # Products of it may give float32.
    autocasts: bool  # Autocast converts it.


# In the order of covey_dtype, which counts from 1.
DTYPES = (
    Dtype("float16", widens=True, autocasts=True),
    Dtype("bfloat16", widens=True, autocasts=True),
    Dtype("float32", widens=False, autocasts=True),
    Dtype("float64", widens=False, autocasts=False),
)


def in_words(rows: Sequence[Dtype], conjunction: str) -> str:
    return f"{', '.join(row.name for row in rows[:-1])} {conjunction} {rows[-1].name}"
