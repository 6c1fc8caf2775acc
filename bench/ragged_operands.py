"""A ragged case's random operands, and the check of a result against f64."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from bench.list_operands import DTYPES
from bench.ragged_cases import RaggedCase
from bench.tolerance import tolerance_for

# A larger group is compared in every seventh column, which meets every tile at changing places.
FULL_CHECK_ELEMENTS = 2**20
SAMPLE_STEP = 7


class RaggedOperands:
    """The arguments of grouped_mm. `c`, if there is one, is what the output accumulates onto."""

    def __init__(self, case: RaggedCase, device: torch.device) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=DTYPES[case.dtype], device=device)

        self.case = case
        groups, rows, k, n = len(case.rows), sum(case.rows), case.k, case.n
        self._ends = list(itertools.accumulate(case.rows))
        self.offs: Tensor | None = torch.tensor(self._ends, dtype=torch.int32, device=device)
        self.bias = normal(groups, n) if case.form == "bias" else None
        self.c = normal(groups, n, k).float() if case.form == "dw-f32" else None
        self.out_dtype = DTYPES[case.dtype] if self.c is None else self.c.dtype
        self.out_shape: tuple[int, ...]
        match case.form:
            case "forward" | "bias":
                self.a, self.b = normal(rows, k), normal(groups, n, k).mT
                self.out_shape = rows, n
            case "dx":
                self.a, self.b = normal(rows, n), normal(groups, n, k)
                self.out_shape = rows, k
            case "dw" | "dw-f32":
                self.a, self.b = normal(rows, n).T, normal(rows, k)
                self.out_shape = groups, n, k
            case "dw-k-major":
                self.a, self.b = normal(n, rows), normal(k, rows).T
                self.out_shape = groups, n, k
            case "cut-n":
                self.a, self.b = normal(groups, n, k), normal(rows, k).T
                self.out_shape = n, rows
            case "no-cut":
                self.a, self.b = normal(groups, case.rows[0], k), normal(groups, n, k).mT
                self.out_shape = groups, case.rows[0], n
                self.offs = None
            case _:
                raise ValueError(f"{case.name} has the unknown form {case.form!r}")

    def groups(self, d: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each group's views of A, B and the output `d`."""
        a, b = self.a, self.b
        for group, (start, end) in enumerate(itertools.pairwise([0, *self._ends])):
            match a.dim(), b.dim():
                case 2, 3:
                    yield a[start:end], b[group], d[start:end]
                case 3, 2:
                    yield a[group], b[:, start:end], d[:, start:end]
                case 2, 2:
                    yield a[:, start:end], b[start:end], d[group]
                case _:
                    yield a[group], b[group], d[group]

    def reset(self, d: Tensor) -> None:
        """Readies an output's memory for the call that will be checked."""
        if self.c is None:
            d.fill_(torch.nan)
        else:
            d.copy_(self.c)

    def fault_in(self, d: Tensor, *, rounds_partial_sums: bool = False) -> str | None:
        """Says where `d` differs from the f64 product, or gives None if it does not."""
        if (d.shape, d.dtype) != (self.out_shape, self.out_dtype):
            return (
                f"the output is {d.dtype} {tuple(d.shape)}, not {self.out_dtype} {self.out_shape}"
            )
        for group, views in enumerate(self.groups(d)):
            if fault := self._fault_in_group(group, *views, rounds_partial_sums):
                (m, k), n = views[0].shape, views[1].shape[1]
                return f"group {group} (m={m}, n={n}, k={k}): {fault}"
        return "an element outside the sample is NaN" if d.isnan().any() else None

    def _fault_in_group(
        self, group: int, a: Tensor, b: Tensor, d: Tensor, rounds_partial_sums: bool
    ) -> str | None:
        if d.numel() == 0:
            return None
        step = 1 if d.numel() <= FULL_CHECK_ELEMENTS else SAMPLE_STEP
        a, b, got = a.double(), b[:, ::step].double(), d[:, ::step]
        expected, magnitude = a @ b, a.abs() @ b.abs()
        if (added := self.bias if self.c is None else self.c) is not None:
            term = added[group][..., ::step]
            expected += term
            magnitude += term.abs()
        # The worst case, k roundings, would exceed the result itself where k is 100,000.
        roundings = 2 * math.sqrt(len(b))
        tolerance = tolerance_for(
            d.dtype, expected, magnitude, roundings, rounds_partial_sums=rounds_partial_sums
        )
        right = (got - expected).abs() <= tolerance
        if right.all():
            return None
        wrong = (~right).nonzero()
        row, column = first = tuple(wrong[0].tolist())
        return (
            f"{len(wrong)} of {right.numel()} compared elements are wrong; the first is "
            f"[{row}, {column * step}]: {float(got[first]):.6g}, "
            f"not {float(expected[first]):.6g} +- {float(tolerance[first]):.2g}"
        )
