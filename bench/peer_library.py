"""Loads the operators of peers/operators.cpp, and finds the kernels that suit a case."""

from dataclasses import dataclass
from pathlib import Path

import torch

from bench.list_cases import ListCase

operators = torch.ops.covey_bench


class MissingPeerError(Exception):
    """The variant cannot run in this build or on this device."""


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

    def suitable(self, family: str, case: ListCase) -> list[Kernel]:
        """The family's kernels for the case's dtype, at the widest alignment that it allows."""
        kernels = [kernel for kernel in self.kernels if kernel.family == family]
        if not kernels:
            raise MissingPeerError(self._why_missing)
        kernels = [kernel for kernel in kernels if kernel.dtype == case.dtype]
        if not kernels:
            raise NotImplementedError(f"no {case.dtype} kernel")
        needed = min(kernel.alignment for kernel in kernels)
        kernels = [
            kernel
            for kernel in kernels
            if all(n % kernel.alignment == k % kernel.alignment == 0 for _, n, k in case.sizes)
        ]
        if not kernels:
            raise NotImplementedError(f"n and k must be multiples of {needed}")
        widest = max(kernel.alignment for kernel in kernels)
        return [kernel for kernel in kernels if kernel.alignment == widest]
