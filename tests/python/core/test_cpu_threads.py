"""CPU calls on several threads, and beside other Python threads."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import covey

SIZES = [(300, 260, 520), (3, 5, 7), (0, 4, 4), (64, 700, 90), *[(33, 47, 61)] * 20]
LENGTHS = [300, 1, 0, 70, 140]
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0, dtype=torch.int32)
TOKENS = sum(LENGTHS)


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def normal(dtype, *shapes):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def listed(dtype):
    A = normal(dtype, *[(m, k) for m, _, k in SIZES])
    B = normal(dtype, *[(k, n) for _, n, k in SIZES])
    return A + B, lambda: covey.gemm(A, B)


def ragged(dtype):
    x, weights = normal(dtype, (TOKENS, 200), (len(LENGTHS), 200, 150))
    return [x, weights], lambda: [covey.grouped_mm(x, weights, OFFSETS[1:])]


def attention(dtype):
    Q, K, V = (normal(dtype, *[(n, heads, 32) for n in LENGTHS]) for heads in (4, 2, 2))
    return Q + K + V, lambda: covey.attention(Q, K, V, causal=True)


def packed_attention(dtype):
    q, k, v = normal(dtype, (TOKENS, 4, 32), (TOKENS, 1, 32), (TOKENS, 1, 32))
    return [q, k, v], lambda: [covey.varlen_attention(q, k, v, OFFSETS, OFFSETS)]


def experts(dtype):
    inputs = normal(dtype, (TOKENS, 96), (TOKENS, 2), (5, 128, 96), (5, 96, 64))
    hidden, weights, gate_up, down = inputs
    index = torch.randint(5, (TOKENS, 2))
    return inputs, lambda: [covey.experts(hidden, index, weights, gate_up, down)]


def with_gradients(inputs, call):
    outputs = call()
    return [*outputs, *torch.autograd.grad(outputs, inputs, [out.detach() for out in outputs])]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("operation", [listed, ragged, attention, packed_attention, experts])
def test_any_thread_count_gives_the_same_bits(operation, dtype):
    inputs, call = operation(dtype)
    torch.set_num_threads(1)
    expected = with_gradients(inputs, call)
    for threads in (2, 3, 7):
        torch.set_num_threads(threads)
        torch.testing.assert_close(with_gradients(inputs, call), expected, rtol=0, atol=0)


def test_all_threads_flush_subnormals_as_the_caller_does():
    torch.set_num_threads(3)
    x = torch.full((512, 512), 2.0**-70)

    def different_elements():
        return covey.gemm([x], [x])[0].view(torch.int32).unique().tolist()

    subnormal = [1 << 18]  # The bits of 512 * 2^-140.
    assert different_elements() == subnormal
    assert torch.set_flush_denormal(True)
    try:
        assert different_elements() == [0]
    finally:
        torch.set_flush_denormal(False)
    assert different_elements() == subnormal


def test_python_threads_may_call_at_once():
    torch.set_num_threads(2)
    calls = [operation(torch.float32)[1] for operation in (listed, ragged, attention)] * 4
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call(), calls))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def table_call(x, out):
    table = covey.new_table(1, device="cpu")
    fields = covey.table_fields(table)
    fields.m[0] = fields.n[0] = fields.k[0] = len(x)
    fields.alpha[0] = 1
    for name, matrix in {"a": x, "b": x, "d": out}.items():
        for suffix, value in {
            "": matrix.data_ptr(),
            "_row_stride": len(x),
            "_col_stride": 1,
        }.items():
            getattr(fields, name + suffix)[0] = value
    covey.gemm_table(table, dtype=x.dtype)


def as_heads(x):
    return x.view(len(x), -1, 64)


def packed_call(x, out):
    ends = torch.tensor([0, len(x)])
    covey.varlen_attention(*[as_heads(x)] * 3, ends, ends, out=as_heads(out))


WRITERS = {
    "gemm": lambda x, out: covey.gemm([x], [x], out=[out]),
    "arrays": lambda x, out: covey.gemm([x.numpy()], [x.numpy()], out=[out.numpy()]),
    "plan": lambda x, out: covey.plan([x], [x], out=[out]).run(),
    "table": table_call,
    "grouped_mm": lambda x, out: covey.grouped_mm(x, x[None], torch.tensor([len(x)]), out=out),
    "attention": lambda x, out: covey.attention(*[[as_heads(x)]] * 3, out=[as_heads(out)]),
    "varlen_attention": packed_call,
}


def is_seen_half_written(write, x):
    out = torch.zeros_like(x)
    diagonal = out.numpy().diagonal()[::16]
    # tolist keeps the GIL throughout, so it cannot overlap a call that keeps it too.
    seen, done = {tuple(diagonal.tolist())}, threading.Event()

    def watch():
        while not done.is_set():
            seen.add(tuple(diagonal.tolist()))
            time.sleep(0)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        write(x, out)
    finally:
        done.set()
        watcher.join()
    return len(seen | {tuple(diagonal.tolist())}) > 2


@pytest.mark.parametrize("name", WRITERS)
def test_another_python_thread_runs_during_a_call(name):
    x = torch.randn(768, 768)
    assert any(is_seen_half_written(WRITERS[name], x) for _ in range(200))


def test_a_call_keeps_the_tensors_of_lists_that_another_thread_clears():
    A, B = ([torch.ones(512, 512) for _ in range(4)] for _ in range(2))
    calling = threading.Event()

    def free_and_overwrite():
        calling.wait()
        A.clear()
        B.clear()
        return [torch.full((512, 512), torch.nan) for _ in range(8)]

    covey.gemm(A, B)  # A first call imports, which lets other threads run too early.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # The other thread now runs only when the GIL is given up.
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(free_and_overwrite)
            calling.set()
            results = covey.gemm(A, B)
    finally:
        sys.setswitchinterval(interval)
    assert [result.unique().tolist() for result in results] == [[512]] * 4
