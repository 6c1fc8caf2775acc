"""Checks what offsets are made from, without waiting for a GPU."""

from torch import Tensor

from covey._torch import is_eager

Faults = dict[str, Tensor]  # For each thing that may be wrong, its description and where it is so.


def checked(offsets: Tensor, faults: Faults) -> Tensor:
    """Where the host cannot look, a fault spoils the offsets, so that the product reports it."""
    can_look = offsets.is_cpu and is_eager([offsets])
    for description, places in faults.items():
        if not can_look:
            offsets = offsets.masked_fill(places.any(), -1)
        elif places.any():
            raise ValueError(f"{description}, first at position {places.nonzero()[0].item()}")
    return offsets
