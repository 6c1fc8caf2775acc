"""An attention case's random operands, and the check of a result against f64 on a sample."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bench import attention_reference as reference
from bench.attention_cases import AttentionCase
from bench.list_operands import DTYPES

SAMPLES = 16
# A longer sequence's output is compared in at most this many rows, at an odd step from the last.
SAMPLE_ROWS = 512
# The gradients of K and V need every row's scores.
BACKWARD_SAMPLES = 6


@dataclass(frozen=True)
class _Sample:
    """Some rows and heads of one result. `expected` is [heads, rows, dim], or one head's part."""

    result: int
    sequence: int
    start: int
    rows: Tensor
    heads: slice
    expected: reference.Expected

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
        seen = reference.seen_keys(case, rows, queries, keys) if case.causal else None
        if self.d_out is None:
            yield _Sample(0, sequence, q_start, rows, heads, reference.output(case, q, k, v, seen))
            return
        d_out = self.d_out[q_start + rows, heads].transpose(0, 1).double()
        d_q, d_k, d_v = reference.gradients(case, q, k, v, seen, d_out)
        yield _Sample(0, sequence, q_start, rows, heads, d_q)
        key_rows, one_head = torch.arange(keys, device=device), slice(kv_head, kv_head + 1)
        yield _Sample(1, sequence, k_start, key_rows, one_head, d_k)
        yield _Sample(2, sequence, k_start, key_rows, one_head, d_v)
