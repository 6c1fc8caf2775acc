"""Attention: the cases, their check against f64 on a sample, and the ways to compute them."""

import importlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import covey
from bench.harness.cases import ELEMENT_BYTES, Measure, Settings, floor_us, read_workloads
from bench.harness.checking import DTYPES, poison
from bench.harness.results import Entry, MissingPeerError, absent_entry, timed_entry
from bench.harness.timing import HEAVY_FLOOR_US, Job, replayed, scratch_bytes, take_turns

OTHER_DIMS = (80, 96, 256)
# A kernel rounds each weight to the dtype. Those errors add as independent ones do, to about
# 0.2 eps times the root of the sum of the terms' squares, so this is many standard deviations.
WEIGHT_ROUNDINGS = 4
# The scores, exponentials and sums are f32, and their errors need not be independent.
F32_ROUNDINGS = 64
SAMPLES = 16
# A longer sequence's output is compared in at most this many rows, at an odd step from the last.
SAMPLE_ROWS = 512
# The gradients of K and V need every row's scores.
BACKWARD_SAMPLES = 6
FLASH_DIM_STEP = 8
# Enough to hide the graph's launch.
CALLS_PER_GRAPH = 20


@dataclass(frozen=True)
class AttentionCase:
    """Sequences that share their head counts and dim. A causal mask is anchored bottom-right."""

    name: str
    dtype: str
    heads: int
    kv_heads: int
    dim: int
    q_lengths: list[int]
    k_lengths: list[int]
    causal: bool = False
    window: int | None = None  # With `causal`: how many keys a query sees, counting its own.
    backward: bool = False
    in_graph: bool = False

    @property
    def problems(self) -> int:
        return len(self.q_lengths)

    @property
    def measure(self) -> str:
        return "attention-bwd" if self.backward else "attention"

    @property
    def window_sides(self) -> tuple[int, int]:
        """The mask as the keys seen before and after a query's place; -1 for all."""
        return (self.window - 1 if self.window else -1, 0) if self.causal else (-1, -1)

    @property
    def seen_pairs(self) -> int:
        """How many scores of one head the mask leaves."""
        lengths = zip(self.q_lengths, self.k_lengths, strict=True)
        if not self.causal:
            return sum(queries * keys for queries, keys in lengths)
        return sum(
            min(seen, self.window or seen)
            for queries, keys in lengths
            for seen in range(max(0, keys - queries) + 1, keys + 1)
        )

    @property
    def floor_us(self) -> float:
        products, passes = (5, 2) if self.backward else (2, 1)
        operations = products * 2 * self.seen_pairs * self.heads * self.dim
        rows = 2 * (sum(self.q_lengths) * self.heads + sum(self.k_lengths) * self.kv_heads)
        touched_bytes = passes * rows * self.dim * ELEMENT_BYTES[self.dtype]
        return floor_us(self.dtype, operations, touched_bytes)

    def at_dim(self, dim: int) -> "AttentionCase":
        return replace(self, name=f"{self.name}:d{dim}", dim=dim)

    def as_backward(self) -> "AttentionCase":
        return replace(self, name=f"{self.name}:bwd", backward=True)

    def as_graph(self) -> "AttentionCase":
        return replace(self, name=f"{self.name}:gpu", in_graph=True)

    def measures(self, settings: Settings) -> dict[str, Measure]:
        run = partial(run_measure, self, device=settings.device, rounds=settings.rounds)
        return {self.measure: Measure(variants_of(self, settings.variants), run)}


def _uniform(count: int, least: int, most: int) -> Callable[[random.Random], list[int]]:
    return lambda generator: [generator.randint(least, most) for _ in range(count)]


def _documents(generator: random.Random) -> list[int]:
    """Log-normal lengths of up to 8,192, the last cut to fill 32,768 tokens."""
    lengths: list[int] = []
    while room := 32_768 - sum(lengths):
        lengths.append(min(math.ceil(generator.lognormvariate(math.log(800), 1.25)), 8192, room))
    return lengths


# The sequences' numbers of keys, fitted to the listed ones.
DRAWS = {
    "tiny-16": _uniform(16, 16, 128),
    "bert-256": _uniform(256, 16, 512),
    "packed-32k": _documents,
    "long-8k": _uniform(4, 8192, 8192),
    "decode-64": _uniform(64, 128, 8192),
}


def _cases_without_bars(listed: dict[str, AttentionCase]) -> list[AttentionCase]:
    one_sequence = replace(listed["decode-64"], name="decode-32k", q_lengths=[1], k_lengths=[2**15])
    return [
        replace(listed["long-8k"], name="long-8k:d64-full", dim=64, causal=False),
        one_sequence.as_graph(),
        replace(listed["packed-32k"], name="packed-32k:window", window=1024),
        replace(listed["bert-256"], name="bert-256:f32", dtype="f32"),
        listed["bert-256"].at_dim(68),
    ]


def load_cases(seed: int | None = None) -> dict[str, AttentionCase]:
    """A seed redraws every case's lengths."""
    batches = read_workloads("attention")
    listed = {}
    for name, batch in batches.items():
        queries, keys = batch["q_lengths"], batch["k_lengths"]
        if seed is not None:
            drawn = DRAWS[name](random.Random(f"{name} {seed}"))
            queries, keys = drawn if queries == keys else queries, drawn
        sides = batch["heads"], batch["kv_heads"], batch["head_dim"]
        listed[name] = AttentionCase(name, batch["dtype"], *sides, queries, keys, batch["causal"])
    trained = [case for name, case in listed.items() if batches[name]["train"]]
    other_dims = [listed["packed-32k"].at_dim(dim) for dim in OTHER_DIMS]
    tiny, *others = listed.values()
    forward = [tiny, tiny.as_graph(), *others, *other_dims, *_cases_without_bars(listed)]
    backward = [case.as_backward() for case in trained + other_dims]
    return {case.name: case for case in forward + backward}


class Expected(NamedTuple):
    """A result of one sequence and one KV head in f64, and how far a kernel may lie from it."""

    value: Tensor
    tolerance: Tensor


def seen_keys(case: AttentionCase, rows: Tensor, queries: int, keys: int) -> Tensor:
    """The causal mask of some rows of one sequence: [rows, keys], true where a key is seen."""
    behind = (rows + keys - queries)[:, None] - torch.arange(keys, device=rows.device)
    return (behind >= 0) & (behind < (case.window or keys))


def _weights(q: Tensor, k: Tensor, seen: Tensor | None) -> Tensor:
    scores = q @ k.T / math.sqrt(q.shape[-1])
    if seen is not None:
        scores.masked_fill_(~seen, -math.inf)
    return scores.softmax(-1).nan_to_num_(0.0)  # A query may see no key.


def _expected(case: AttentionCase, value: Tensor, squares: Tensor, terms: int) -> Expected:
    """`value` is a sum of `terms` terms, whose squares add up to `squares`."""
    output = torch.finfo(DTYPES[case.dtype])
    f32_error = F32_ROUNDINGS * torch.finfo(torch.float32).eps * math.sqrt(terms)
    spread = (WEIGHT_ROUNDINGS * output.eps + f32_error) * squares.sqrt()
    return Expected(value, output.eps * (value.abs() + output.tiny) + spread)


def expected_output(
    case: AttentionCase, q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None
) -> Expected:
    """q is [heads of the group, rows, dim]; k and v are [keys, dim]."""
    p = _weights(q, k, seen)
    return _expected(case, p @ v, p.square() @ v.square(), len(k))


def expected_gradients(
    case: AttentionCase, q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, d_out: Tensor
) -> list[Expected]:
    """dQ, dK and dV, shaped as for the output. q must hold all of the sequence's rows."""
    p = _weights(q, k, seen)
    p_squares = p.square()
    centred = d_out @ v.T - (d_out * (p @ v)).sum(-1, keepdim=True)
    d_scores = p * centred / math.sqrt(q.shape[-1])
    # Kernels take each row's centre from the rounded output, which has an error of its own.
    centre_squares = (d_out.square() * (p_squares @ v.square())).sum(-1, keepdim=True)
    d_squares = d_scores.square() + p_squares * (centre_squares / q.shape[-1])

    def over_queries(weights: Tensor, squares: Tensor, x: Tensor) -> Expected:
        weights, squares, x = weights.flatten(0, 1).T, squares.flatten(0, 1).T, x.flatten(0, 1)
        return _expected(case, weights @ x, squares @ x.square(), len(x))

    d_q = _expected(case, d_scores @ k, d_squares @ k.square(), len(k))
    return [d_q, over_queries(d_scores, d_squares, q), over_queries(p, p_squares, d_out)]


@dataclass(frozen=True)
class _Sample:
    """Some rows and heads of one result. `expected` is [heads, rows, dim], or one head's part."""

    result: int
    sequence: int
    start: int
    rows: Tensor
    heads: slice
    expected: Expected

    def fault_in(self, packed: Tensor) -> str | None:
        got = packed.detach()[self.start + self.rows, self.heads].transpose(0, 1)
        value, tolerance = (part.expand(got.shape) for part in self.expected)
        right = (got - value).abs() <= tolerance
        if right.all():
            return None
        wrong = (~right).nonzero()
        head, row, column = first = tuple(wrong[0].tolist())
        return (
            f"{len(wrong)} of {right.numel()} compared elements are wrong; the first is "
            f"[{int(self.rows[row])}, {self.heads.start + head}, {column}]: "
            f"{float(got[first]):.6g}, "
            f"not {float(value[first]):.6g} +- {float(tolerance[first]):.2g}"
        )


class AttentionOperands:
    """The arguments of varlen_attention; for a backward case, the output's gradient too."""

    def __init__(self, case: AttentionCase, device: torch.device) -> None:
        def normal(tokens: int, heads: int) -> Tensor:
            return torch.randn(tokens, heads, case.dim, dtype=DTYPES[case.dtype], device=device)

        self.case = case
        self._q_starts = [0, *itertools.accumulate(case.q_lengths)]
        self._k_starts = [0, *itertools.accumulate(case.k_lengths)]
        self.cu_q = torch.tensor(self._q_starts, dtype=torch.int32, device=device)
        self.cu_k = torch.tensor(self._k_starts, dtype=torch.int32, device=device)
        torch.manual_seed(0)
        self.q = normal(self._q_starts[-1], case.heads).requires_grad_(case.backward)
        self.k = normal(self._k_starts[-1], case.kv_heads).requires_grad_(case.backward)
        self.v = normal(self._k_starts[-1], case.kv_heads).requires_grad_(case.backward)
        self.d_out = normal(len(self.q), case.heads) if case.backward else None

    def members(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Q, K and V as lists: copies, each in an allocation of its own."""

        def copies(packed: Tensor, lengths: list[int]) -> list[Tensor]:
            return [part.clone() for part in torch.split(packed, lengths)]

        queries, keys = self.case.q_lengths, self.case.k_lengths
        return copies(self.q, queries), copies(self.k, keys), copies(self.v, keys)

    def fault_in(self, results: Tensor | Sequence[Tensor]) -> str | None:
        """Says where the packed output, or (dQ, dK, dV), differs from f64; or gives None."""
        case = self.case
        results = [results] if isinstance(results, Tensor) else results
        likes = {"dQ": self.q, "dK": self.k, "dV": self.v} if case.backward else {"out": self.q}
        for (name, like), got in zip(likes.items(), results, strict=True):
            if (got.shape, got.dtype) != (like.shape, like.dtype):
                return f"{name} is {got.dtype} {[*got.shape]}, not {like.dtype} {[*like.shape]}"
        for sample in self._samples:
            if fault := sample.fault_in(results[sample.result]):
                at = sample.sequence
                lengths = f"{case.q_lengths[at]} queries, {case.k_lengths[at]} keys"
                return f"{list(likes)[sample.result]} of sequence {at} ({lengths}): {fault}"
        for name, got in zip(likes, results, strict=True):
            if not (finite := got.isfinite()).all():
                row, head = (~finite.all(-1)).nonzero()[0].tolist()
                return f"{name} is not finite outside the sample, first at token {row}, head {head}"
        return None

    @cached_property
    def _samples(self) -> list[_Sample]:
        """The first, last, shortest and longest sequences, then others; each with one KV head."""
        case, generator = self.case, random.Random(0)
        count = len(case.k_lengths)
        by_length = sorted(range(count), key=case.k_lengths.__getitem__)
        order = [0, count - 1, by_length[0], by_length[-1], *generator.sample(range(count), count)]
        sequences = list(dict.fromkeys(order))
        wanted = min(BACKWARD_SAMPLES if case.backward else SAMPLES, count * case.kv_heads)
        # KV heads go first, last, and on down, and skip one wherever a pair would come again.
        period = math.lcm(count, case.kv_heads)
        pairs = [
            (sequences[at % count], -(at + at // period) % case.kv_heads) for at in range(wanted)
        ]
        with torch.no_grad():
            return [sample for pair in pairs for sample in self._samples_of(*pair)]

    def _samples_of(self, sequence: int, kv_head: int) -> Iterator[_Sample]:
        case, device = self.case, self.q.device
        queries, keys = case.q_lengths[sequence], case.k_lengths[sequence]
        q_start, k_start = self._q_starts[sequence], self._k_starts[sequence]
        step = 1 if case.backward else math.ceil(queries / SAMPLE_ROWS) | 1
        rows = torch.arange(queries, device=device)[(queries - 1) % step :: step]
        group = case.heads // case.kv_heads
        heads = slice(kv_head * group, (kv_head + 1) * group)

        q = self.q[q_start + rows, heads].transpose(0, 1).double()
        k, v = (x[k_start : k_start + keys, kv_head].double() for x in (self.k, self.v))
        seen = seen_keys(case, rows, queries, keys) if case.causal else None
        if self.d_out is None:
            yield _Sample(0, sequence, q_start, rows, heads, expected_output(case, q, k, v, seen))
            return
        d_out = self.d_out[q_start + rows, heads].transpose(0, 1).double()
        d_q, d_k, d_v = expected_gradients(case, q, k, v, seen, d_out)
        yield _Sample(0, sequence, q_start, rows, heads, d_q)
        key_rows, one_head = torch.arange(keys, device=device), slice(kv_head, kv_head + 1)
        yield _Sample(1, sequence, k_start, key_rows, one_head, d_k)
        yield _Sample(2, sequence, k_start, key_rows, one_head, d_v)


@dataclass(frozen=True)
class Call:
    name: str
    run: Callable[[], Any]  # Gives a tensor, or a sequence of them.
    pack: Callable[[Any], Any] = lambda result: result  # To what the operands can check.


def _mask_options(case: AttentionCase) -> dict[str, Any]:
    if case.window:
        return {"causal": case.causal, "window": case.window_sides}
    return {"causal": True} if case.causal else {}


def _covey(operands: AttentionOperands, **options: Any) -> Call:
    packed = operands.q, operands.k, operands.v, operands.cu_q, operands.cu_k
    run = partial(covey.varlen_attention, *packed, **_mask_options(operands.case), **options)
    return Call("covey.varlen_attention", run)


def _covey_list(operands: AttentionOperands) -> Call:
    run = partial(covey.attention, *operands.members(), **_mask_options(operands.case))
    return Call("covey.attention", run, torch.cat)


def _suits_flash(operands: AttentionOperands) -> bool:
    return operands.q.element_size() == 2 and operands.case.dim % FLASH_DIM_STEP == 0


def _flash_arguments(operands: AttentionOperands) -> tuple[Any, ...]:
    longest = max(operands.case.q_lengths), max(operands.case.k_lengths)
    return operands.q, operands.k, operands.v, operands.cu_q, operands.cu_k, *longest


def _heads_first(packed: Tensor, sequences: int = 1) -> Tensor:
    """A view of equal sequences as [sequences, heads, length, dim]."""
    return packed.view(sequences, len(packed) // sequences, *packed.shape[1:]).transpose(1, 2)


def _tokens_first(batch: Tensor) -> Tensor:
    return batch.transpose(1, 2).flatten(0, 1)


def _dense_loop(operands: AttentionOperands) -> Call:
    """Its members and masks are made in advance."""
    case, steps = operands.case, []
    grouped = case.heads != case.kv_heads
    for q, k, v in zip(*operands.members(), strict=True):
        rows = torch.arange(len(q), device=q.device)
        mask = seen_keys(case, rows, len(q), len(k)) if case.causal else None
        q, k, v = map(_heads_first, (q, k, v))
        steps.append(partial(scaled_dot_product_attention, q, k, v, mask, enable_gqa=grouped))
    return Call(
        "scaled_dot_product_attention loop",
        lambda: [step() for step in steps],
        lambda outputs: torch.cat(list(map(_tokens_first, outputs))),
    )


def _torch(operands: AttentionOperands) -> Call:
    if not (operands.q.is_cuda and _suits_flash(operands)):
        return _dense_loop(operands)
    # Its docstring gives K and V as many heads as Q, but its kernel takes grouped ones as they are.
    run = partial(varlen_attn, *_flash_arguments(operands), window_size=operands.case.window_sides)
    return Call("varlen_attn", run)


def _cudnn(operands: AttentionOperands) -> Call:
    case = operands.case
    if not operands.q.is_cuda:
        raise MissingPeerError("it needs a GPU")
    q, k, v = (_heads_first(x, len(case.q_lengths)) for x in (operands.q, operands.k, operands.v))
    grouped = case.heads != case.kv_heads
    if not can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, case.causal, grouped)):
        raise NotImplementedError("torch has no cuDNN attention for these operands")

    def run() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=grouped)

    return Call("scaled_dot_product_attention", run, _tokens_first)


def _flash3(operands: AttentionOperands) -> Call:
    try:
        attend = importlib.import_module("flash_attn_interface").flash_attn_varlen_func
    except ImportError as error:
        raise MissingPeerError(str(error)) from error
    if not _suits_flash(operands):
        raise NotImplementedError(f"it needs 16 bits, and a dim that {FLASH_DIM_STEP} divides")
    mask = {"causal": operands.case.causal, "window_size": operands.case.window_sides}
    return Call("flash_attn_varlen_func", partial(attend, *_flash_arguments(operands), **mask))


FORWARD_CALLS: dict[str, Callable[[AttentionOperands], Call]] = {
    "covey": _covey,
    "covey-list": _covey_list,
    "covey-deterministic": partial(_covey, deterministic=True),
    "torch": _torch,
    "cudnn": _cudnn,
    "flash3": _flash3,
}


def call_of(variant: str, operands: AttentionOperands) -> Call:
    """For a backward case this runs the forward pass once, and the call reuses its graph."""
    forward = FORWARD_CALLS[variant](operands)
    if operands.d_out is None:
        return forward
    output, inputs = forward.pack(forward.run()), (operands.q, operands.k, operands.v)
    run = partial(torch.autograd.grad, output, inputs, operands.d_out, retain_graph=True)
    return Call(forward.name, run)


def variants_of(case: AttentionCase, chosen: list[str]) -> list[str]:
    equal = len(set(case.q_lengths)) == len(set(case.k_lengths)) == 1
    # The dense call has no window, and anchors its causal mask top-left.
    dense_mask = not case.window and (not case.causal or case.q_lengths == case.k_lengths)
    applies = {
        "covey-list": not case.backward,
        "covey-deterministic": case.backward,
        "cudnn": equal and dense_mask,
    }
    return [name for name in FORWARD_CALLS if name in chosen and applies.get(name, True)]


def checked_job(call: Call, operands: AttentionOperands) -> tuple[Job, str | None]:
    """The job to time, and any fault in its result."""
    latest: list[Any] = []

    def run_and_keep() -> None:
        latest.clear()
        latest.append(call.run())

    job = Job(call.run, operands.q.device)
    checked_run: Callable[[], object] = run_and_keep
    if operands.case.in_graph and operands.q.is_cuda:
        job = replayed(run_and_keep, CALLS_PER_GRAPH)
        checked_run = job.run
    # Twice, because the first run may grow the pool and so change which block comes next.
    for _ in range(2):
        checked_run()
        poison(latest if isinstance(latest[0], Tensor) else latest[0])
    checked_run()
    return job, operands.fault_in(call.pack(latest[0]))


def run_measure(
    case: AttentionCase,
    variants: list[str],
    device: torch.device,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Entry]:
    """A variant that is missing, refuses the case or gets it wrong is reported and not timed."""
    operands = AttentionOperands(case, device)
    entries: dict[str, Entry] = {}
    jobs = {}
    for variant in variants:
        announce(variant)
        try:
            call = call_of(variant, operands)
            job, fault = checked_job(call, operands)
        except (MissingPeerError, NotImplementedError) as error:
            entries[variant] = absent_entry(error)
            continue
        entry = entries[variant] = Entry(kernel=call.name)
        if fault:
            entry |= {"absent": "wrong", "reason": fault}
            continue
        if device.type == "cuda":
            entry["scratch_bytes"] = scratch_bytes(call.run)
        jobs[variant] = job

    if case.floor_us > HEAVY_FLOOR_US:
        rounds = math.ceil(rounds / 2)  # Here one call often outlasts a heavy case's short turn.
    times = take_turns(jobs, rounds, case.floor_us, announce)
    return entries | {variant: entries[variant] | timed_entry(times[variant]) for variant in jobs}
