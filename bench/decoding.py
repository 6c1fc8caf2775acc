"""Times decoding beside torch's call, and paged keys beside covey's own unpaged call.

Usage: python -m bench.decoding [CASE ...] [--rounds N]
"""

import itertools
import math
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import covey
from bench.harness.command_line import read_cases_and_rounds, verdict_on
from bench.harness.timing import take_turns
from bench.suites.attention import (
    AttentionCase,
    AttentionOperands,
    Call,
    call_of,
    checked_job,
    load_cases,
)


def _dense(attend: Callable[..., Tensor], operands: AttentionOperands) -> Call:
    """On contiguous [batch, heads, tokens, dim], as a model's cache has them."""
    q, k, v = (
        torch.unflatten(x, 0, (operands.case.problems, -1)).transpose(1, 2).contiguous()
        for x in (operands.q, operands.k, operands.v)
    )
    run = partial(attend, q, k, v, enable_gqa=True)
    return Call("dense", run, lambda out: out.transpose(1, 2).flatten(0, 1))


def _paged(page_size: int, operands: AttentionOperands) -> Call:
    """The pages are shuffled, and their spare slots hold NaN."""
    case, device = operands.case, operands.q.device
    counts = [math.ceil(keys / page_size) for keys in case.k_lengths]
    rows = torch.split(torch.randperm(sum(counts), device=device), counts)
    table = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=-1)
    tokens = torch.arange(page_size, device=device)
    slots = torch.cat(
        [
            (row[:, None] * page_size + tokens).flatten()[:keys]
            for row, keys in zip(rows, case.k_lengths, strict=True)
        ]
    )

    def pages_of(packed: Tensor) -> Tensor:
        cache = packed.new_full((sum(counts) * page_size, *packed.shape[1:]), math.nan)
        return torch.unflatten(cache.index_copy_(0, slots, packed), 0, (-1, page_size))

    run = partial(
        covey.varlen_attention,
        *(operands.q, pages_of(operands.k), pages_of(operands.v), operands.cu_q, None),
        seqused_k=operands.cu_k.diff(),
        page_table=table.int(),
        causal=case.causal,
    )
    return Call("paged", run)


Way = Callable[[AttentionOperands], Call]
PACKED: Way = partial(call_of, "covey")


class Case(NamedTuple):
    """The first of the ways is the peer of the others."""

    attention: AttentionCase
    ways: dict[str, Way]
    bar: float | None = None


def decoding(
    batch: int,
    keys: int,
    heads: int,
    kv_heads: int,
    dim: int,
    *,
    queries: int = 1,
    dtype: str = "bf16",
    bar: float | None = None,
) -> Case:
    name = f"b{batch}-q{queries}-k{keys}-h{heads}/{kv_heads}-d{dim}-{dtype}"
    ways: dict[str, Way] = {
        "torch": partial(_dense, scaled_dot_product_attention),
        "dense": partial(_dense, covey.scaled_dot_product_attention),
        "packed": PACKED,
    }
    lengths = [queries] * batch, [keys] * batch
    return Case(AttentionCase(name, dtype, heads, kv_heads, dim, *lengths), ways, bar)


def paged(name: str, attention: AttentionCase, page_size: int, bar: float | None = None) -> Case:
    ways: dict[str, Way] = {"packed": PACKED, "paged": partial(_paged, page_size)}
    return Case(replace(attention, name=f"{name}-{page_size}"), ways, bar)


def _cases() -> dict[str, Case]:
    listed = load_cases()
    decodes, prompts = listed["decode-64"], listed["packed-32k"]
    # A server's step: a chunk of a prompt, some sequences that check drafts, and the rest.
    step = list(itertools.chain([1024], [4] * 7, decodes.q_lengths[8:]))
    mixed = replace(decodes, q_lengths=step, causal=True)
    cases = [
        decoding(1, 4096, 32, 8, 128, bar=0.97),
        decoding(1, 16_384, 28, 4, 128, bar=0.97),
        decoding(1, 131_072, 8, 1, 256, bar=0.97),
        decoding(1, 32_768, 14, 2, 64, bar=0.97),
        decoding(4, 32_768, 32, 8, 128, bar=0.97),
        decoding(32, 1024, 12, 12, 64, bar=0.97),
        decoding(8, 8192, 32, 8, 128, queries=8),
        decoding(8, 8192, 16, 16, 128, dtype="f32"),
        paged("page", decodes, 1, bar=0.8),
        paged("page", decodes, 16, bar=0.95),
        paged("page", decodes, 256, bar=0.98),
        paged("prompts", prompts, 1),
        paged("prompts", prompts, 16),
        paged("mixed", mixed, 16),
    ]
    return {case.attention.name: case for case in cases}


CASES = _cases()


def measure(case: Case, device: torch.device, rounds: int) -> dict[str, float]:
    """Each way's microseconds, in a graph. A wrong result raises ArithmeticError."""
    operands = AttentionOperands(replace(case.attention, in_graph=True), device)
    jobs = {}
    for name, way in case.ways.items():
        jobs[name], fault = checked_job(way(operands), operands)
        if fault:
            raise ArithmeticError(f"{case.attention.name}, {name}: {fault}")
    times = take_turns(jobs, rounds, 0, lambda _name: None, short=True)
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> int:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=3)
    print("| Case | Call | Time | Peer | Its time | Speed | Bar |")
    print("|---|---|--:|---|--:|--:|--:|")
    for name in names:
        case = CASES[name]
        (peer, peer_us), *others = measure(case, torch.device("cuda"), rounds).items()
        for way, us in others:
            speed = peer_us / us
            bar = verdict_on(speed, case.bar)
            print(
                f"| {name} | {way} | {us:.1f} | {peer} | {peer_us:.1f} | {speed:.2f}x | {bar} |",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
