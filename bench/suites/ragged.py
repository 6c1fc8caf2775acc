"""Ragged products: the cases, their check against f64, and the ways to compute them."""

import importlib
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import covey
from bench.harness.cases import ELEMENT_BYTES, Measure, Settings, floor_us, read_workloads
from bench.harness.checking import DTYPES, tolerance_for
from bench.harness.results import Entry, MissingPeerError, absent_entry, timed_entry
from bench.harness.timing import (
    BURSTS_PER_ROUND,
    Job,
    host_times_us,
    replayed,
    scratch_bytes,
    take_turns,
)

RAGGED_HOST_CASE = "ragged-host"
# A larger group is compared in every seventh column, which meets every tile at changing places.
FULL_CHECK_ELEMENTS = 2**20
SAMPLE_STEP = 7
DEEPGEMM_ROW_STEP = 128
DEEPGEMM_K_STEP = 64
# L2 does not always evict its oldest line, so a rotation touches several times its size.
L2_FILLS_PER_ROTATION = 4
# Enough to hide the graph's launch.
LEAST_CALLS_PER_GRAPH = 20


@dataclass(frozen=True)
class Routing:
    """Each token picks `top_k` different groups; the r-th most popular has weight 1 / r^skew."""

    tokens: int
    top_k: int
    groups: int
    skew: float

    def draw(self, seed: int) -> list[int]:
        """Each group's number of rows."""
        generator = random.Random(f"{self} {seed}")
        weights = [rank**-self.skew for rank in range(1, self.groups + 1)]
        generator.shuffle(weights)
        cumulative = list(itertools.accumulate(weights))
        rows = [0] * self.groups
        for _ in range(self.tokens):
            picked: set[int] = set()
            while lacking := self.top_k - len(picked):
                picked.update(
                    generator.choices(range(self.groups), cum_weights=cumulative, k=lacking)
                )
            for group in picked:
                rows[group] += 1
        return rows


# Fitted to the listed group sizes.
ROUTINGS = {
    "mixtral-up": Routing(4096, 2, 8, 0.3),
    "deepseek-up": Routing(4096, 8, 32, 0.3),
    "qwen3-up": Routing(8192, 8, 128, 0.3),
    "qwen3-down": Routing(8192, 8, 128, 0.3),
    "qwen3-skewed": Routing(2048, 8, 128, 1.2),
    "qwen3-decode": Routing(32, 8, 128, 0.3),
    "qwen3-token": Routing(1, 8, 128, 0.3),
    "mixtral-decode": Routing(16, 2, 8, 0.3),
    "lora-shrink": Routing(4096, 1, 32, 1.0),
    "lora-expand": Routing(4096, 1, 32, 1.0),
}


@dataclass(frozen=True)
class RaggedCase:
    """One product of the layer Y = X W^T, where X is [sum(rows), k] and W is [groups, n, k]."""

    name: str
    dtype: str
    k: int
    n: int
    rows: list[int]
    form: str = "forward"  # RaggedOperands lists the forms.
    in_graph: bool = False

    @property
    def problems(self) -> int:
        return len(self.rows)

    @property
    def measure(self) -> str:
        return "ragged-host" if self.name == RAGGED_HOST_CASE else "ragged"

    @property
    def touched_bytes(self) -> int:
        """An idle group's weights are not read, but its gradient is written."""
        element_bytes = ELEMENT_BYTES[self.dtype]
        busy = sum(rows > 0 for rows in self.rows)
        if self.form == "dw-f32":
            weight_bytes = busy * 2 * ELEMENT_BYTES["f32"]  # Read, then written.
        else:
            weight_bytes = (len(self.rows) if self.form.startswith("dw") else busy) * element_bytes
        return sum(self.rows) * (self.k + self.n) * element_bytes + self.k * self.n * weight_bytes

    @property
    def floor_us(self) -> float:
        operations = 2 * sum(self.rows) * self.k * self.n
        return floor_us(self.dtype, operations, self.touched_bytes)

    def as_form(self, form: str) -> "RaggedCase":
        """The same layer's other product, with the group sizes that the form needs."""
        rows = self.rows
        if form == "no-cut":
            rows = [sum(rows) // len(rows)] * len(rows)
        elif form in ("cut-n", "dw-k-major"):
            # These cut a contiguous side, where torch asserts that groups start on 16 bytes.
            rows = _sizes([-(-end // 8) * 8 for end in itertools.accumulate(rows)])
        return replace(self, name=f"{self.name}:{form}", form=form, rows=rows)

    def measures(self, settings: Settings) -> dict[str, Measure]:
        run = partial(run_measure, self, device=settings.device, rounds=settings.rounds)
        return {self.measure: Measure(variants_of(self, settings.variants), run)}


def _sizes(ends: list[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise([0, *ends])]


def _further_cases(listed: dict[str, RaggedCase], seed: int) -> list[RaggedCase]:
    adapters = Routing(64, 1, 8, 1.0).draw(seed)
    edges = 1_000_000
    segments = _sizes([*sorted(random.Random(seed).sample(range(edges), 7)), edges])
    graph_layer = RaggedCase("gnn", "f32", 64, 64, segments)
    return [
        *map(listed["qwen3-up"].as_form, ["cut-n", "no-cut", "bias", "dw-f32", "dw-k-major"]),
        RaggedCase("lora-decode", "bf16", 4096, 16, adapters, in_graph=True),
        graph_layer,
        graph_layer.as_form("dw"),
        RaggedCase(RAGGED_HOST_CASE, "bf16", 64, 64, adapters),
    ]


def load_cases(seed: int | None = None) -> dict[str, RaggedCase]:
    """A seed redraws every case's group sizes."""
    layers = read_workloads("ragged")
    cases: dict[str, RaggedCase] = {}
    for name, layer in layers.items():
        rows = layer["rows"] if seed is None else ROUTINGS[name].draw(seed)
        trained = layer["train"]
        forward = RaggedCase(
            name, layer["dtype"], layer["k"], layer["n"], rows, in_graph=not trained
        )
        gradients = [forward.as_form("dx"), forward.as_form("dw")] if trained else []
        cases |= {case.name: case for case in [forward, *gradients]}
    return cases | {case.name: case for case in _further_cases(cases, seed or 0)}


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


@dataclass(frozen=True)
class Call:
    name: str
    run: Callable[[], Tensor]
    unpad: Callable[[Tensor], Tensor] = lambda output: output
    rounds_partial_sums: bool = False  # cuBLAS may, so torch's dense products may.


def _covey(operands: RaggedOperands) -> Call:
    run = partial(covey.grouped_mm, operands.a, operands.b, operands.offs)
    if operands.bias is not None:
        run = partial(run, operands.bias)
    if operands.c is not None:
        run = partial(run, out=operands.c.clone(), accumulate=True)
    return Call("covey.grouped_mm", run)


def _addmm_loop(operands: RaggedOperands) -> Call:
    """Its output and its views are made in advance, from sizes that the host knows."""
    out = operands.a.new_zeros(operands.out_shape, dtype=operands.out_dtype)
    steps = [
        partial(torch.addmm, d, a, b, out_dtype=d.dtype, out=d)
        if operands.bias is None
        else partial(torch.addmm, operands.bias[group], a, b, out=d)
        for group, (a, b, d) in enumerate(operands.groups(out))
    ]

    def run() -> Tensor:
        for step in steps:
            step()
        return out

    return Call("torch.addmm loop", run, rounds_partial_sums=True)


def _torch(operands: RaggedOperands) -> Call:
    a, b, offs = operands.a, operands.b, operands.offs
    if operands.c is not None and not a.is_cuda:
        raise NotImplementedError("it has no bf16 product with an f32 output on the CPU")
    if operands.bias is not None or operands.c is not None:
        return _addmm_loop(operands)
    if offs is None:
        return Call("torch.bmm", partial(torch.bmm, a, b), rounds_partial_sums=True)
    # Wherever it has no fused kernel, the operator is a loop of torch.mm.
    run = partial(torch._grouped_mm, a, b, offs)
    return Call("torch._grouped_mm", run, rounds_partial_sums=True)


def _deepgemm(operands: RaggedOperands) -> Call:
    """Its contiguous layout names each row's group, and -1 for padding."""
    try:
        multiply = importlib.import_module("deep_gemm").m_grouped_bf16_gemm_nt_contiguous
    except ImportError as error:
        raise MissingPeerError(str(error)) from error
    case, weights = operands.case, operands.b.mT
    if case.k % DEEPGEMM_K_STEP:
        raise NotImplementedError(f"k must be a multiple of {DEEPGEMM_K_STEP}")
    owners = []
    for group, rows in enumerate(case.rows):
        owners += [group] * rows + [-1] * (-rows % DEEPGEMM_ROW_STEP)
    layout = torch.tensor(owners, dtype=torch.int32, device=weights.device)
    padded, out = weights.new_zeros(len(owners), case.k), weights.new_empty(len(owners), case.n)
    padded[layout >= 0] = operands.a

    def run() -> Tensor:
        multiply(padded, weights, out, layout)
        return out

    return Call("m_grouped_bf16_gemm_nt_contiguous", run, lambda output: output[layout >= 0])


CALLS = {"covey": _covey, "torch": _torch, "deepgemm": _deepgemm}


def variants_of(case: RaggedCase, chosen: list[str]) -> list[str]:
    for_deepgemm = (case.measure, case.form, case.dtype) == ("ragged", "forward", "bf16")
    return [name for name in CALLS if name in chosen and (for_deepgemm or name != "deepgemm")]


def operand_sets(case: RaggedCase, device: torch.device) -> list[RaggedOperands]:
    """One set; or for a graph, so many that each has left L2 before its next turn."""
    count = 1
    if case.in_graph and device.type == "cuda":
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        count = max(2, math.ceil(L2_FILLS_PER_ROTATION * l2_bytes / case.touched_bytes))
    torch.manual_seed(0)
    return [RaggedOperands(case, device) for _ in range(count)]


def checked_job(calls: list[Call], first: RaggedOperands) -> tuple[Job, str | None]:
    """A job of one call on each operand set, and any fault in its result for the first set."""
    outputs: list[Tensor] = []

    def rotate() -> None:
        # Outputs live for a whole rotation, or all calls would write one block that stays in L2.
        outputs.clear()
        outputs.extend(call.run() for call in calls)

    job = Job(rotate, first.a.device)
    if len(calls) > 1:
        rotations = math.ceil(LEAST_CALLS_PER_GRAPH / len(calls))
        job = replace(replayed(rotate, rotations), calls_per_run=rotations * len(calls))
    # Twice, because the first run may grow the pool and so change which block comes next.
    for _ in range(2):
        job.run()
        first.reset(outputs[0])
    job.run()
    result = calls[0].unpad(outputs[0])
    return job, first.fault_in(result, rounds_partial_sums=calls[0].rounds_partial_sums)


def run_measure(
    case: RaggedCase,
    variants: list[str],
    device: torch.device,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Entry]:
    """A variant that is missing, refuses the case or gets it wrong is reported and not timed."""
    sets = operand_sets(case, device)
    entries: dict[str, Entry] = {}
    jobs = {}
    for variant in variants:
        announce(variant)
        try:
            calls = [CALLS[variant](operands) for operands in sets]
        except (MissingPeerError, NotImplementedError) as error:
            entries[variant] = absent_entry(error)
            continue
        entry = entries[variant] = Entry(kernel=calls[0].name)
        job, fault = checked_job(calls, sets[0])
        if fault:
            entry |= {"absent": "wrong", "reason": fault}
            continue
        if device.type == "cuda":
            entry["scratch_bytes"] = scratch_bytes(calls[0].run)
        if case.measure == "ragged-host":
            entry |= timed_entry(host_times_us(calls[0].run, device, rounds * BURSTS_PER_ROUND))
        else:
            jobs[variant] = job

    times = take_turns(jobs, rounds, case.floor_us, announce, short=not case.in_graph)
    return entries | {variant: entries[variant] | timed_entry(times[variant]) for variant in jobs}
