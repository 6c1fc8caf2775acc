"""Time and peak memory at the benchmark's counts, and at ten times them."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import covey

Call = Callable[[], object]
TOKENS_FOR_AN_EXPERT, TOP_K = 64, 8
LENGTH, HEADS = 160, 2  # With over 128 keys, a GPU's backward pass takes scratch.
RUNS = 5


def _draw(*shape: int, trained: bool = False) -> Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, requires_grad=trained)


def _side() -> int:
    return 64 if torch.get_default_device().type == "cuda" else 16


def _matrices(count: int) -> list[Tensor]:
    return list(_draw(count, _side(), _side()))


def _multiples(count: int, step: int) -> Tensor:
    return torch.arange(count + 1, dtype=torch.int32) * step


def _choices(experts: int) -> Tensor:
    return torch.randint(experts, (experts * TOKENS_FOR_AN_EXPERT, TOP_K))


def _backward(outputs: list[Tensor], inputs: list[Tensor]) -> Call:
    incoming = [output.detach() for output in outputs]
    return partial(torch.autograd.grad, outputs, inputs, incoming, retain_graph=True)


def _list(count: int) -> Call:
    return partial(covey.gemm, _matrices(count), _matrices(count))


def _new_plan(count: int) -> Call:
    return partial(covey.plan, _matrices(count), _matrices(count))


def _plan(count: int) -> Call:
    return covey.plan(_matrices(count), _matrices(count)).run


def _table(count: int) -> Call:
    side, matrices = _side(), _draw(3, count, _side(), _side())
    table = covey.new_table(count, device=matrices.device)
    fields: Any = covey.table_fields(table)
    for name, stack in zip("abd", matrices, strict=True):
        getattr(fields, name).copy_(stack.data_ptr() + torch.arange(count) * stack[0].nbytes)
        getattr(fields, f"{name}_row_stride").fill_(side)
        getattr(fields, f"{name}_col_stride").fill_(1)
    for name in "mnk":
        getattr(fields, name).fill_(side)
    fields.alpha.fill_(1)
    return lambda: covey.gemm_table(table, dtype=matrices.dtype)


def _ragged(count: int, *, backward: bool) -> Call:
    a = _draw(count * LENGTH, _side(), trained=backward)
    b = _draw(count, _side(), _side(), trained=backward)
    run = partial(covey.grouped_mm, a, b, _multiples(count, LENGTH)[1:])
    return _backward([run()], [a, b]) if backward else run


def _packed(count: int, *, backward: bool) -> Call:
    q, k, v = (_draw(count * LENGTH, HEADS, _side(), trained=backward) for _ in range(3))
    offsets = _multiples(count, LENGTH)
    run: Any = partial(covey.varlen_attention, q, k, v, offsets, offsets)
    return _backward([run()], [q, k, v]) if backward else run


def _listed(count: int, *, backward: bool) -> Call:
    Q, K, V = (
        [x.requires_grad_(backward) for x in _draw(count, LENGTH, HEADS, _side())] for _ in range(3)
    )
    run: Any = partial(covey.attention, Q, K, V)
    return _backward(run(), Q + K + V) if backward else run


def _route(count: int) -> Call:
    return partial(covey.route, _choices(count), count)


def _layer(count: int, *, backward: bool) -> Call:
    index, side = _choices(count), _side()
    shapes = (len(index), side), index.shape, (count, 2 * side, side), (count, side, side)
    hidden, *others = (_draw(*shape, trained=backward) for shape in shapes)
    run = partial(covey.experts, hidden, index, *others)
    return _backward([run()], [hidden, *others]) if backward else run


# The benchmark's greatest count of each kind, and what makes a call with any count.
CASES: dict[str, tuple[int, Callable[[int], Call]]] = {
    "list": (4096, _list),
    "new plan": (4096, _new_plan),
    "plan": (4096, _plan),
    "table": (4096, _table),
    "route": (128, _route),
} | {
    name + " backward" * backward: (count, partial(make, backward=backward))
    for name, count, make in [
        ("ragged", 128, _ragged),
        ("packed attention", 256, _packed),
        ("listed attention", 256, _listed),
        ("experts", 128, _layer),
    ]
    for backward in (False, True)
}


def _microseconds(call: Call, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return (time.perf_counter() - start) * 1e6


def _peak_bytes(call: Call, device: torch.device) -> int:
    """What torch's allocator gives the call: its outputs and, on a GPU, its scratch."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        call()
    held = peak = 0
    for event in sorted(trace.events(), key=lambda event: event.time_range.start):
        held += event.self_cpu_memory_usage
        peak = max(peak, held)
    return peak


def measure(name: str, count: int, device: torch.device) -> tuple[float, int]:
    """The least microseconds of a few calls, each waited for, and the peak bytes of one."""
    with device:
        call = CASES[name][1](count)
    return min(_microseconds(call, device) for _ in range(RUNS)), _peak_bytes(call, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(parser.parse_args().device)
    print("| Case | Count | µs | At 10 times | Ratio | Peak MB | At 10 times |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, (count, _) in CASES.items():
        (us, peak), (more_us, more_peak) = (measure(name, n * count, device) for n in (1, 10))
        print(
            f"| {name} | {count} | {us:.0f} | {more_us:.0f} | {more_us / us:.1f} "
            f"| {peak / 1e6:.1f} | {more_peak / 1e6:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
