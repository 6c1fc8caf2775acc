"""Orthogonalises many matrices at once, in bfloat16. For a wide X, each step is

    gram = X Xᵀ        polynomial = b gram + c gram gramᵀ        X = a X + polynomial X

The first two are symmetric. They are computed in strips of rows that end at the diagonal, and then
mirrored. A stack is [matrices, rows, columns].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from covey._gemm import gemm

# A strip's height is a multiple of this, so that it fills the GPU's largest tiles.
STRIP = 256
# A product gets a strip for each this many multiply-adds. With less, a strip would save less than
# it costs to launch and to mirror.
STRIP_VOLUME = 2**30
_DTYPE = torch.bfloat16
_ALIGNED_PITCH = 8  # Elements. The fastest kernels need it.


def new_stack(count: int, rows: int, columns: int, device: torch.device) -> Tensor:
    pitch = _rounded_up(columns, _ALIGNED_PITCH)
    return torch.empty(count, rows, pitch, dtype=_DTYPE, device=device)[..., :columns]


def working_bytes(rows: int, columns: int) -> int:
    """For one matrix: X before and after a step, and the two symmetric products."""
    side = min(rows, columns)
    elements = rows * _rounded_up(columns, _ALIGNED_PITCH) + side * _rounded_up(
        side, _ALIGNED_PITCH
    )
    return 2 * elements * _DTYPE.itemsize


def orthogonalize(
    stacks: Sequence[Tensor],
    scales: Sequence[float],
    coefficients: Sequence[float],
    steps: int,
    eps: float,
) -> Sequence[Tensor]:
    """Overwrites stacks from `new_stack`, and gives each one's result times its scale."""
    for stack in stacks:
        stack.div_(torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp_(min=eps))
    if steps <= 0:
        return [stack.mul_(scale) for stack, scale in zip(stacks, scales, strict=True)]

    buffers = stacks, [new_stack(len(x), x.shape[1], x.shape[2], x.device) for x in stacks]
    wide = [[x.mT if x.shape[1] > x.shape[2] else x for x in each] for each in buffers]
    gram = _Symmetric(wide[0])
    polynomial = _Symmetric(gram.stacks)
    gram_factors, squaring = [gram.factors(x) for x in wide], polynomial.factors(gram.stacks)
    addends, multipliers = polynomial.strips_of(gram.stacks), _matrices(polynomial.stacks)
    X = [_matrices(x) for x in wide]

    a, b, c = coefficients
    last_scales = [
        scale for stack, scale in zip(stacks, scales, strict=True) for _ in range(len(stack))
    ]
    for step in range(steps):
        old, new = X[step % 2], X[1 - step % 2]
        gram.compute(*gram_factors[step % 2])
        polynomial.compute(*squaring, addends, c, b)
        if step < steps - 1:
            gemm(multipliers, old, old, 1.0, a, out=new)
        else:
            gemm(multipliers, old, old, last_scales, [a * x for x in last_scales], out=new)
    return buffers[steps % 2]


class _Symmetric:
    """Holds Y Yᵀ for each matrix Y of some stacks, and the views by which it is computed."""

    def __init__(self, models: Sequence[Tensor]) -> None:
        device = models[0].device
        self.stacks = [new_stack(len(y), y.shape[1], y.shape[1], device) for y in models]
        self._strips = [(at, *x) for at, y in enumerate(models) for x in _strips(*y.shape[1:])]
        self._lower = self.strips_of(self.stacks)
        mirrored = [(self.stacks[at], top, end) for at, top, end in self._strips if top > 0]
        self._below = _matrices([x[:, top:end, :top].mT for x, top, end in mirrored])
        self._above = _matrices([x[:, :top, top:end] for x, top, end in mirrored])
        tallest = _rounded_up(max((end - top for _, top, end in mirrored), default=0), STRIP)
        eye = torch.eye(tallest, dtype=_DTYPE, device=device)
        self._identities = _matrices(
            [eye[: end - top, : end - top].expand(len(x), -1, -1) for x, top, end in mirrored]
        )

    def strips_of(self, squares: Sequence[Tensor]) -> list[Tensor]:
        return _matrices([squares[at][:, top:end, :end] for at, top, end in self._strips])

    def factors(self, stacks: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return (
            _matrices([stacks[at][:, top:end] for at, top, end in self._strips]),
            _matrices([stacks[at][:, :end].mT for at, _, end in self._strips]),
        )

    def compute(
        self,
        A: list[Tensor],
        B: list[Tensor],
        C: list[Tensor] | None = None,
        alpha: float = 1.0,
        beta: float | None = None,
    ) -> None:
        gemm(A, B, C, alpha, beta, out=self._lower)
        # A product with the identity is an exact copy, and transposes faster than torch does.
        gemm(self._below, self._identities, out=self._above)


def _strips(rows: int, depth: int) -> list[tuple[int, int]]:
    """Each strip's first row and its end."""
    count = max(1, rows * rows * depth // STRIP_VOLUME)
    height = _rounded_up(-(-rows // count), STRIP)
    return [(top, min(top + height, rows)) for top in range(0, rows, height)]


def _rounded_up(length: int, step: int) -> int:
    return -(-length // step) * step


def _matrices(stacks: Sequence[Tensor]) -> list[Tensor]:
    return [matrix for stack in stacks for matrix in stack.unbind()]
