"""Loads the operators of operators.cpp, and finds the kernels that suit a list."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from bench.harness.results import MissingPeerError

operators = torch.ops.covey_bench


@dataclass(frozen=True)
class Kernel:
    index: int
    family: str
    dtype: str
    alignment: int
    name: str


class PeerLibrary:
    def __init__(self, path: Path) -> None:
        self.kernels: list[Kernel] = []
        self.versions: dict[str, str] = {}
        self._why_missing = "built without the nvidia-cutlass package"
        if not path.exists():
            self._why_missing = f"{path} is not built: run `make bench-build`"
            return
        try:
            torch.ops.load_library(path)  # type: ignore[no-untyped-call]
        except OSError as error:
            self._why_missing = f"{error}: {error.__cause__}"
            return
        self.kernels = [Kernel(i, *operators.describe(i)) for i in range(operators.kernel_count())]
        self.versions = operators.versions()

    def suitable(self, family: str, dtype: str, sizes: list[tuple[int, int, int]]) -> list[Kernel]:
        """The family's kernels for the dtype, at the widest alignment that the sizes allow."""
        kernels = [kernel for kernel in self.kernels if kernel.family == family]
        if not kernels:
            raise MissingPeerError(self._why_missing)
        kernels = [kernel for kernel in kernels if kernel.dtype == dtype]
        if not kernels:
            raise NotImplementedError(f"no {dtype} kernel")
        needed = min(kernel.alignment for kernel in kernels)
        kernels = [
            kernel
            for kernel in kernels
            if all(n % kernel.alignment == k % kernel.alignment == 0 for _, n, k in sizes)
        ]
        if not kernels:
            raise NotImplementedError(f"n and k must be multiples of {needed}")
        widest = max(kernel.alignment for kernel in kernels)
        return [kernel for kernel in kernels if kernel.alignment == widest]


@cache
def load_peers(path: Path) -> PeerLibrary:
    return PeerLibrary(path)
