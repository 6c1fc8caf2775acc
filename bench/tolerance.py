"""How far a product of normal data may lie from its f64 value."""

import torch
from torch import Tensor

TF32_EPS = 2**-10


def tolerance_for(
    dtype: torch.dtype,
    expected: Tensor,
    magnitude: Tensor,
    roundings: Tensor | float,
    *,
    rounds_partial_sums: bool = False,
    tf32: bool = False,
) -> Tensor:
    """One rounding of the result, plus `roundings` of the running sum. `magnitude` is |A| |B|."""
    output = torch.finfo(dtype)
    sum_eps = min(output.eps, torch.finfo(torch.float32).eps)
    tolerance = output.eps * (expected.abs() + output.tiny)
    tolerance += sum_eps * magnitude * roundings
    if rounds_partial_sums:
        # A partial sum of normal data is about the root of the sum of its terms' magnitudes.
        tolerance += 8 * output.eps * magnitude.sqrt()
    if tf32:
        tolerance += 2 * TF32_EPS * magnitude  # Either factor may be truncated.
    return tolerance
