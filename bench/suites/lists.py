"""Lists of products: the cases, their check against f64, and the ways to compute them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import covey
from bench.harness.cases import ELEMENT_BYTES, Measure, Settings, floor_us, read_workloads
from bench.harness.checking import DTYPES, poison, tolerance_for
from bench.harness.results import (
    RESIDENT_SOURCES,
    VARIANTS,
    Entry,
    MissingPeerError,
    absent_entry,
    family_count,
    timed_entry,
)
from bench.harness.timing import BURSTS_PER_ROUND, Job, host_times_us, replayed, take_turns
from bench.peers.compiled import Kernel, PeerLibrary, load_peers, operators

# Each m, n and k of a case is uniform over these.
SIDES: dict[str, Sequence[int]] = {
    "tiny-8": range(16, 129, 8),
    "pow2-20": (128, 256, 512, 1024),
    "random-15": range(8, 2049, 8),
    "small-256": range(16, 257, 8),
    "swarm-4096": range(8, 65, 8),
    "odd-64": range(1, 501),
    "large-8": range(2048, 6145, 128),
    "f32-128": range(16, 257, 4),
    "f64-512": range(4, 129),
}
# cuBLAS, which torch.mm calls too, may split K and round each part to the output's dtype.
ROUNDS_PARTIAL_SUMS = {"torch", "cublas"}


@dataclass(frozen=True)
class ListCase:
    name: str
    dtype: str
    sizes: list[tuple[int, int, int]]

    @property
    def problems(self) -> int:
        return len(self.sizes)

    @property
    def floor_us(self) -> float:
        operations = sum(2 * m * n * k for m, n, k in self.sizes)
        elements = sum(m * k + k * n + m * n for m, n, k in self.sizes)
        return floor_us(self.dtype, operations, elements * ELEMENT_BYTES[self.dtype])

    def redrawn(self, seed: int) -> "ListCase":
        draw = random.Random(f"{self.name} {seed}").choice
        sides = SIDES[self.name]
        sizes = [(draw(sides), draw(sides), draw(sides)) for _ in self.sizes]
        return ListCase(self.name, self.dtype, sizes)

    def measures(self, settings: Settings) -> dict[str, Measure]:
        operands, library = Operands(self, settings.device), load_peers(settings.peer_library)

        def without(measure: str, left_out: Sequence[str]) -> Measure:
            chosen = [name for name in settings.variants if name in VARIANTS]
            run = partial(
                run_measure, measure, operands=operands, library=library, rounds=settings.rounds
            )
            return Measure([name for name in chosen if name not in left_out], run)

        call = without("call", RESIDENT_SOURCES)
        if settings.device.type != "cuda":
            return {"call": call}
        # These differ from their neighbours only on the host.
        gpu = without("gpu", ("shared", "ampere-copy"))
        return {"call": call, "gpu": gpu, "host": host_measure(self, settings)}


def load_cases(seed: int | None = None) -> dict[str, ListCase]:
    """A seed redraws every case's shapes."""
    cases = [
        ListCase(name, case["dtype"], [(m, n, k) for m, n, k in case["mnk"]])
        for name, case in read_workloads("list").items()
    ]
    return {case.name: case if seed is None else case.redrawn(seed) for case in cases}


def _joined(matrices: Sequence[Tensor]) -> Tensor:
    return torch.cat([matrix.flatten() for matrix in matrices])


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


def _kernels(variant: str, operands: Operands, library: PeerLibrary) -> list[Kernel]:
    if operands.device.type != "cuda":
        raise MissingPeerError("it needs a GPU")
    if variant != "cublas" and torch.cuda.get_device_capability() != (9, 0):
        raise MissingPeerError("the CUTLASS kernels are compiled for Hopper GPUs only")
    return library.suitable(variant.removesuffix("-copy"), operands.case.dtype, operands.case.sizes)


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


def _fastest(jobs: dict[str, Job]) -> str:
    """A variant offers candidates, and only this one is timed."""
    if len(jobs) == 1:
        return next(iter(jobs))
    return min(jobs, key=lambda name: jobs[name].estimate_us())


def _try_call(
    variant: str, operands: Operands, library: PeerLibrary
) -> tuple[str, Job, list[Tensor]]:
    calls = whole_calls(variant, operands, library)
    jobs = {name: Job(call, operands.device) for name, call in calls.items()}
    name = _fastest(jobs)
    # The call makes its own outputs, so poison the blocks that the allocator will hand it next.
    # Twice, because the first call may grow the pool and so change which blocks those are.
    for _ in range(2):
        poison(calls[name]())
    return name, jobs[name], calls[name]()


def _try_resident(
    variant: str, operands: Operands, library: PeerLibrary, out: list[Tensor]
) -> tuple[str, Job, list[Tensor]]:
    jobs = resident_jobs(variant, operands, library, out)
    name = _fastest(jobs)
    poison(out)
    jobs[name].run()
    return name, jobs[name], out


def run_measure(
    measure: str,
    variants: list[str],
    operands: Operands,
    library: PeerLibrary,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Entry]:
    """A variant that is missing, refuses the case or gets it wrong is reported and not timed."""
    attempt: Callable[[str, Operands, PeerLibrary], tuple[str, Job, list[Tensor]]] = _try_call
    if measure == "gpu":
        attempt = partial(_try_resident, out=operands.new_outputs())

    entries: dict[str, Entry] = {}
    jobs = {}
    for variant in variants:
        announce(variant)
        try:
            kernel, job, outputs = attempt(variant, operands, library)
        except (MissingPeerError, NotImplementedError) as error:
            entries[variant] = absent_entry(error)
            continue
        lenient = variant in ROUNDS_PARTIAL_SUMS
        if fault := operands.fault_in(outputs, rounds_partial_sums=lenient):
            entries[variant] = {"kernel": kernel, "absent": "wrong", "reason": fault}
        else:
            entries[variant] = {"kernel": kernel}
            jobs[variant] = job
        del outputs

    for variant, times in take_turns(jobs, rounds, operands.case.floor_us, announce).items():
        entries[variant] |= timed_entry(times)
    return entries


def time_plan_run(case: ListCase, device: torch.device, bursts: int) -> Entry:
    """Its host time. Each input is a tensor of its own, since a run looks at each."""
    a = [torch.ones(m, k, dtype=DTYPES[case.dtype], device=device) for m, _, k in case.sizes]
    b = [torch.ones(k, n, dtype=DTYPES[case.dtype], device=device) for _, n, k in case.sizes]
    plan = covey.plan(a, b)
    entry = timed_entry(host_times_us(plan.run, device, bursts))
    entry["families"] = family_count(plan.explain())
    return entry


def host_measure(case: ListCase, settings: Settings) -> Measure:
    def run(variants: list[str], *, announce: Callable[[str], None]) -> dict[str, Entry]:
        if not variants:
            return {}
        announce("plan")
        return {"plan": time_plan_run(case, settings.device, settings.rounds * BURSTS_PER_ROUND)}

    return Measure([name for name in settings.variants if name == "plan"], run)
