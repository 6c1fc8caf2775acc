"""A case's random matrices, and the check of a variant's outputs against f64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bench.list_cases import ListCase
from bench.tolerance import tolerance_for

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}


def _joined(matrices: Sequence[Tensor]) -> Tensor:
    return torch.cat([matrix.flatten() for matrix in matrices])


def poison(outputs: Sequence[Tensor]) -> None:
    for output in outputs:
        output.fill_(torch.nan)


class Operands:
    """Contiguous row-major A and B, each matrix in an allocation of its own; or `given`."""

    def __init__(
        self,
        case: ListCase,
        device: torch.device,
        given: tuple[list[Tensor], list[Tensor]] | None = None,
    ) -> None:
        self.case = case
        self.device = device
        self.dtype = DTYPES[case.dtype]
        torch.manual_seed(0)
        self.a, self.b = given or (
            [torch.randn(m, k, dtype=self.dtype, device=device) for m, _, k in case.sizes],
            [torch.randn(k, n, dtype=self.dtype, device=device) for _, n, k in case.sizes],
        )

        pairs = [(a.double(), b.double()) for a, b in zip(self.a, self.b, strict=True)]
        self._expected = _joined([a @ b for a, b in pairs])
        self._magnitude = _joined([a.abs() @ b.abs() for a, b in pairs])
        depths = torch.tensor([k for _, _, k in case.sizes], device=device)
        areas = torch.tensor([m * n for m, n, _ in case.sizes], device=device)
        self._depth = depths.repeat_interleave(areas)
        self._ends = areas.cumsum(0)

    def new_outputs(self) -> list[Tensor]:
        return [
            torch.empty(m, n, dtype=self.dtype, device=self.device) for m, n, _ in self.case.sizes
        ]

    def fault_in(
        self, outputs: Sequence[Tensor], *, rounds_partial_sums: bool = False, tf32: bool = False
    ) -> str | None:
        """Says where the outputs differ from the f64 products, or gives None if they do not."""
        wanted = [((m, n), self.dtype) for m, n, _ in self.case.sizes]
        if [(output.shape, output.dtype) for output in outputs] != wanted:
            return "the outputs have the wrong number, shapes or dtype"
        got = _joined(outputs)
        tolerance = tolerance_for(
            self.dtype,
            self._expected,
            self._magnitude,
            self._depth,
            rounds_partial_sums=rounds_partial_sums,
            tf32=tf32,
        )
        wrong = ~((got - self._expected).abs() <= tolerance)  # so that NaN is wrong
        if not wrong.any():
            return None
        first = int(wrong.byte().argmax())
        problem = int((self._ends <= first).sum())
        m, n, k = self.case.sizes[problem]
        row, column = divmod(first - int(self._ends[problem]) + m * n, n)
        return (
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; the first is "
            f"[{row}, {column}] of problem {problem} (m={m}, n={n}, k={k}): {float(got[first]):.6g}"
            f", not {float(self._expected[first]):.6g} +- {float(tolerance[first]):.2g}"
        )
