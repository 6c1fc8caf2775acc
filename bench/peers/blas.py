"""The MKL inside torch and the OpenBLAS inside NumPy, called with arguments made in advance."""

import ctypes
import importlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.harness.results import MissingPeerError

ROW_MAJOR, NO_TRANSPOSE = 101, 111
GEMMS = {"f32": ("sgemm", ctypes.c_float), "f64": ("dgemm", ctypes.c_double)}


def _function(module: str, name: str) -> Any:
    """A C function from an extension module, or from a library that the module links."""
    try:
        return ctypes.CDLL(importlib.import_module(module).__file__)[name]
    except (ImportError, AttributeError) as error:
        raise MissingPeerError(f"this {module.partition('.')[0]} has no {name}") from error


def _mkl(name: str) -> Any:
    return _function("torch._C", name)


def _openblas(name: str) -> Any:
    return _function("numpy._core._multiarray_umath", f"scipy_{name}64_")


def _gemm_for(dtype: str) -> tuple[str, Any]:
    if dtype not in GEMMS:
        raise NotImplementedError(f"this call takes no {dtype}")
    return GEMMS[dtype]


def _sizes(A: list[Tensor], B: list[Tensor]) -> list[tuple[int, int, int]]:
    return [(a.shape[0], b.shape[1], a.shape[1]) for a, b in zip(A, B, strict=True)]


def _array(kind: Any, values: Iterable[float]) -> Any:
    listed = list(values)
    return (kind * len(listed))(*listed)


def mkl_batch(
    dtype: str, A: list[Tensor], B: list[Tensor], out: list[Tensor]
) -> Callable[[], object]:
    """cblas_?gemm_batch with a group for each product. torch.set_num_threads sets its threads."""
    gemm, real = _gemm_for(dtype)
    count = len(out)
    m, n, k = (_array(ctypes.c_int, side) for side in zip(*_sizes(A, B), strict=True))
    a, b, d = (_array(ctypes.c_void_p, map(Tensor.data_ptr, side)) for side in (A, B, out))
    plain, group_sizes = (_array(ctypes.c_int, [value] * count) for value in (NO_TRANSPOSE, 1))
    alpha, beta = (_array(real, [value] * count) for value in (1, 0))
    arguments = ROW_MAJOR, plain, plain, m, n, k, alpha, a, k, b, n, beta, d, n, count, group_sizes
    return partial(_mkl(f"cblas_{gemm}_batch"), *arguments)


def openblas_loop(
    dtype: str, A: list[Tensor], B: list[Tensor], out: list[Tensor], blas_loop: Path
) -> Callable[[], object]:
    """cblas_?gemm on each product from blas_loop.c. It gives OpenBLAS torch's thread count."""
    gemm, _ = _gemm_for(dtype)
    threads = torch.get_num_threads()
    _openblas("openblas_set_num_threads")(threads)
    if (granted := _openblas("openblas_get_num_threads")()) != threads:
        raise NotImplementedError(f"it runs on at most {granted} threads")
    try:
        loop = ctypes.CDLL(str(blas_loop.resolve()))[f"loop_{gemm}"]
    except OSError as error:
        raise MissingPeerError(f"{error}; `make build` builds it") from error
    words = [
        word
        for sizes, *matrices in zip(_sizes(A, B), A, B, out, strict=True)
        for word in (*sizes, *map(Tensor.data_ptr, matrices))
    ]
    products = _array(ctypes.c_int64, words)
    return partial(loop, _openblas(f"cblas_{gemm}"), products, ctypes.c_int64(len(out)))


def versions() -> dict[str, str]:
    found = {}
    with suppress(MissingPeerError):
        text = ctypes.create_string_buffer(256)
        _mkl("MKL_Get_Version_String")(text, len(text))
        found["MKL"] = text.value.decode().partition("Version ")[2].partition("-")[0].split()[0]
    with suppress(MissingPeerError):
        configuration = _openblas("openblas_get_config")
        configuration.restype = ctypes.c_char_p
        found["OpenBLAS"] = configuration().decode().split()[1]
    return found
