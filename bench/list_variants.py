"""The ways to compute a list of products. A variant offers candidates, and its fastest is timed."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import covey
from bench.list_operands import Operands
from bench.peer_library import Kernel, MissingPeerError, PeerLibrary, operators
from bench.timing import Job, replayed

# cuBLAS, which torch.mm calls too, may split K and round each part to the output's dtype.
ROUNDS_PARTIAL_SUMS = {"torch", "cublas"}


def _kernels(variant: str, operands: Operands, library: PeerLibrary) -> list[Kernel]:
    if operands.device.type != "cuda":
        raise MissingPeerError("it needs a GPU")
    if variant != "cublas" and torch.cuda.get_device_capability() != (9, 0):
        raise MissingPeerError("the CUTLASS kernels are compiled for Hopper GPUs only")
    return library.suitable(variant.removesuffix("-copy"), operands.case)


def whole_calls(
    variant: str, operands: Operands, library: PeerLibrary
) -> dict[str, Callable[[], list[Tensor]]]:
    """Calls that make and return their outputs."""
    a, b = operands.a, operands.b
    if variant == "covey":
        return {"covey.gemm": partial(covey.gemm, a, b)}
    if variant == "shared":
        return {"covey.gemm": partial(covey.gemm, a, b, share_storage=True)}
    if variant == "torch":
        return {"torch.mm": lambda: list(map(torch.mm, a, b))}
    kernels = _kernels(variant, operands, library)
    operator = operators.call_with_copy if variant.endswith("-copy") else operators.call_pooled
    return {kernel.name: partial(operator.default, kernel.index, a, b) for kernel in kernels}


def _calls_per_graph(operands: Operands) -> int:
    """Enough to hide the graph's launch, while a replay stays short and a loop's graph small."""
    by_time = int(4_000 / operands.case.floor_us)
    by_nodes = 16_384 // len(operands.a)
    return max(2, min(20, by_time, by_nodes))


def torch_loop(a: list[Tensor], b: list[Tensor], out: list[Tensor]) -> None:
    for left, right, product in zip(a, b, out, strict=True):
        torch.mm(left, right, out=product)


def table_of(a: list[Tensor], b: list[Tensor], out: list[Tensor]) -> Tensor:
    """The records of the products, in the list's order, on the operands' device."""
    table = covey.new_table(len(a), device="cpu")
    fields = covey.table_fields(table)
    fields.m[:], fields.k[:] = torch.tensor([left.shape for left in a]).T
    fields.n[:] = torch.tensor([right.shape[1] for right in b])
    for name, matrices in {"a": a, "b": b, "d": out}.items():
        columns = torch.tensor([(matrix.data_ptr(), *matrix.stride()) for matrix in matrices]).T
        for suffix, column in zip(("", "_row_stride", "_col_stride"), columns, strict=True):
            getattr(fields, name + suffix).copy_(column)
    fields.alpha.fill_(1)
    return table.to(a[0].device)


def resident_jobs(
    variant: str, operands: Operands, library: PeerLibrary, out: list[Tensor]
) -> dict[str, Job]:
    """Jobs that write into `out`, and leave the host as little to do as the variant allows."""
    a, b = operands.a, operands.b
    calls = _calls_per_graph(operands)
    if variant == "covey":
        return {"covey.gemm": replayed(partial(covey.gemm, a, b, out=out), calls)}
    if variant == "plan":
        return {"plan.run": replayed(covey.plan(a, b, out=out).run, calls)}
    if variant == "table":
        call = partial(covey.gemm_table, table_of(a, b, out), dtype=operands.dtype)
        return {"covey.gemm_table": replayed(call, calls)}
    if variant == "torch":
        return {"torch.mm": replayed(partial(torch_loop, a, b, out), calls)}

    kernels = _kernels(variant, operands, library)
    # Whoever keeps a table can also sort it, which often balances the load better.
    deepest_first = sorted(range(len(a)), key=lambda i: -a[i].shape[1])
    jobs = {}
    for suffix, order in {"": list(range(len(a))), ", sorted by k": deepest_first}.items():
        on_host = operators.host_table(*([side[i] for i in order] for side in (a, b, out)))
        on_device = on_host.to(operands.device)
        for kernel in kernels:
            launch = partial(operators.launch_resident.default, kernel.index, on_host, on_device)
            # cuBLAS takes its sizes from host arrays on every call, so it is called directly.
            direct = variant == "cublas"
            job = Job(launch, operands.device) if direct else replayed(launch, calls)
            jobs[kernel.name + suffix] = job
    return jobs
