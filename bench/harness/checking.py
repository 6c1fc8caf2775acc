"""What the checks of all suites share."""

from collections.abc import Sequence

import torch
from torch import Tensor

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
TF32_EPS = 2**-10


def poison(outputs: Sequence[Tensor]) -> None:
    for output in outputs:
        output.fill_(torch.nan)


def tolerance_for(
    dtype: torch.dtype,
    expected: Tensor,
    magnitude: Tensor,
    roundings: Tensor | float,
    *,
    rounds_partial_sums: bool = False,
    tf32: bool = False,
) -> Tensor:
    """How far a product of normal data may lie from its f64 value.

    That is one rounding of the result, plus `roundings` of the running sum. `magnitude` is |A| |B|.
    """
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
