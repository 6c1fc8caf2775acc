"""Orthogonalises many matrices at once, in bfloat16. For a wide X, each step is

    gram = X Xᵀ        polynomial = b gram + c gram gramᵀ        X = a X + polynomial X

The first two are symmetric. They are computed in strips of rows that end at the diagonal, and then
mirrored. A stack is [matrices, rows, columns].
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from covey._gemm import gemm

# A strip's height is a multiple of this, so that it fills the GPU's largest tiles.
STRIP = 256
# A product gets a strip for each this many multiply-adds. With less, a strip would save less than
# it costs to launch and to mirror.
STRIP_VOLUME = 2**31
_DTYPE = torch.bfloat16
_ALIGNED_PITCH = 8  # Elements. The fastest kernels need it.


def working_bytes(rows: int, columns: int) -> int:
    """For one matrix: X before and after a step, and the two symmetric products."""
    side = min(rows, columns)
    return 2 * (rows * _pitch(columns) + side * _pitch(side)) * _DTYPE.itemsize


class NewtonSchulz:
    """The buffers for stacks of given shapes, and the views by which they are multiplied.

    Making the views takes the host as long as the products take a GPU. So they are kept, and only
    their storage comes and goes.
    """

    @torch.inference_mode(False)  # A later step may run outside that mode.
    def __init__(self, shapes: Sequence[Sequence[int]], device: torch.device) -> None:
        self._buffers = [[_new_stack(shape, device) for shape in shapes] for _ in range(2)]
        wide = [[x.mT if x.shape[1] > x.shape[2] else x for x in each] for each in self._buffers]
        self._gram = gram = _Symmetric(wide[0])
        self._polynomial = polynomial = _Symmetric(gram.stacks)
        self._gram_factors = [gram.factors(x) for x in wide]
        self._polynomial_terms = *polynomial.factors(gram.stacks), polynomial.strips_of(gram.stacks)
        self._multipliers = _matrices(polynomial.stacks)
        self._X = [_matrices(x) for x in wide]

        owners = *self._buffers[0], *self._buffers[1], *gram.stacks, *polynomial.stacks
        storages = [x.untyped_storage() for x in (*owners, gram.eye, polynomial.eye)]
        self._sizes = [(storage, storage.nbytes()) for storage in storages]

    @contextmanager
    def borrowed(self) -> Iterator[Sequence[Tensor]]:
        """Holds the memory, and gives the stacks to fill. No tensor may be used afterwards."""
        try:
            for storage, size in self._sizes:
                if storage.nbytes() < size:
                    storage.resize_(size)
            for eye in self._gram.eye, self._polynomial.eye:
                torch.eye(len(eye), out=eye)
            yield self._buffers[0]
        finally:
            for storage, _ in self._sizes:
                storage.resize_(0)

    def orthogonalize(
        self, scales: Sequence[float], coefficients: Sequence[float], steps: int, eps: float
    ) -> Sequence[Tensor]:
        """Each stack's result, times its scale."""
        scaled = list(zip(self._buffers[0], scales, strict=True))
        for stack, _ in scaled:
            stack.div_(torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp_(min=eps))
        if steps <= 0:
            return [stack.mul_(scale) for stack, scale in scaled]
        a, b, c = coefficients
        for step in range(steps):
            old, new = self._X[step % 2], self._X[1 - step % 2]
            self._gram.compute(*self._gram_factors[step % 2])
            self._polynomial.compute(*self._polynomial_terms, c, b)
            if step < steps - 1:
                gemm(self._multipliers, old, old, 1.0, a, out=new)
            else:
                alpha = [scale for stack, scale in scaled for _ in range(len(stack))]
                gemm(self._multipliers, old, old, alpha, [a * x for x in alpha], out=new)
        return self._buffers[steps % 2]


class _Symmetric:
    """Holds Y Yᵀ for each matrix Y of some stacks."""

    def __init__(self, models: Sequence[Tensor]) -> None:
        device = models[0].device
        self.stacks = [_new_stack((len(y), y.shape[1], y.shape[1]), device) for y in models]
        self._strips = [(at, *x) for at, y in enumerate(models) for x in _strips(*y.shape[1:])]
        self._lower = self.strips_of(self.stacks)
        mirrored = [(self.stacks[at], top, end) for at, top, end in self._strips if top > 0]
        self._below = _matrices([x[:, top:end, :top].mT for x, top, end in mirrored])
        self._above = _matrices([x[:, :top, top:end] for x, top, end in mirrored])
        side = _pitch(max((end - top for _, top, end in mirrored), default=0))
        self.eye = torch.empty(side, side, dtype=_DTYPE, device=device)
        self._identities = [self.eye[: x.shape[1], : x.shape[1]] for x in self._above]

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


def _new_stack(shape: Sequence[int], device: torch.device) -> Tensor:
    count, rows, columns = shape
    return torch.empty(count, rows, _pitch(columns), dtype=_DTYPE, device=device)[..., :columns]


def _pitch(columns: int) -> int:
    return _rounded_up(columns, _ALIGNED_PITCH)


def _strips(rows: int, depth: int) -> list[tuple[int, int]]:
    """Each strip's first row and its end."""
    count = max(1, rows * rows * depth // STRIP_VOLUME)
    height = _rounded_up(-(-rows // count), STRIP)
    return [(top, min(top + height, rows)) for top in range(0, rows, height)]


def _rounded_up(length: int, step: int) -> int:
    return -(-length // step) * step


def _matrices(stacks: Sequence[Tensor]) -> list[Tensor]:
    return [matrix for stack in stacks for matrix in stack.unbind()]
