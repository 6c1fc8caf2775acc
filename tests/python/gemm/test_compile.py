"""torch.compile. Compiling is slow, so a GPU gets only the test that needs one."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import covey
from gemm_checks import assert_exact_products, integers, operands
from training_checks import FACTORS, SIZES, assert_same, assert_trains_like, leaves, torch_loop

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_compile_afresh"),
]
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_one_graph_trains_like_a_torch_loop(backend):
    compiled = whole(lambda **lists: covey.gemm(**lists, **FACTORS), backend=backend)
    assert_trains_like(compiled, partial(torch_loop, **FACTORS), leaves(SIZES))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_shapes_need_no_new_graph(backend):
    compiled = whole(covey.gemm, backend=backend, dynamic=True)
    assert_trains_like(compiled, torch_loop, leaves([(3, 4, 5), (6, 7, 8)]))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in ([(9, 2, 12), (30, 11, 2)], [(4, 4, 4), (2, 3, 2)]):
            assert_trains_like(compiled, torch_loop, leaves(sizes))


def test_sizes_that_depend_on_data():
    def routed(function, X, W, bias):
        chosen = X[0][:, 0] > 0
        return function([X[0][chosen], X[0][~chosen]], W, bias=bias)

    lists = {"X": [integers(9, 4)], "W": list(integers(2, 4, 3)), "bias": list(integers(2, 3))}
    lists = {name: [x.clone().requires_grad_() for x in lists[name]] for name in lists}
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_trains_like(partial(whole(routed), covey.gemm), partial(routed, torch_loop), lists)


def test_factors_may_change_between_calls():
    compiled = whole(covey.gemm)
    A, B = operands(SIZES[:2])
    for alpha in (2.0, 0.5, -3.0, 2, 5):
        assert_same(compiled(A, B, alpha=alpha), torch_loop(A, B, alpha=alpha))


def test_outputs_may_change_in_place_inside_and_after():
    def then_relu(function):
        return lambda **lists: [d.relu_() for d in function(**lists)]

    compiled = whole(lambda **lists: [d.mul_(2) for d in covey.gemm(**lists)[:1]])
    reference = then_relu(lambda **lists: [2 * d for d in torch_loop(**lists)])
    assert_trains_like(then_relu(compiled), reference, leaves(SIZES[:1]))
    assert_trains_like(then_relu(whole(covey.gemm)), then_relu(torch_loop), leaves(SIZES))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_accumulating_into_blocks_of_a_matrix(backend):
    def accumulate(A, B, matrix):
        blocks = [matrix[:3], matrix[3:]]
        covey.gemm(A, B, blocks, out=blocks)

    A, B = operands([(3, 4, 5), (2, 4, 3)])
    matrix = integers(5, 4)
    expected = matrix + torch.cat(torch_loop(A, B))
    whole(accumulate, backend=backend)(A, B, matrix)
    assert_same(matrix, expected)


def test_out_may_be_a_clone_of_an_input():
    def update(x, b):
        a = x + 1
        out = [a.clone(), a.clone()]
        return covey.gemm([a[:, 1:], a], [b[1:], b], out, out=out)

    x, b = integers(300, 300), integers(300, 300)
    assert_same(whole(update, backend="inductor")(x, b), update(x, b))


def test_out_with_rows_that_depend_on_data():
    def chosen(x, b):
        a = x[x[:, 0] > 0]
        return covey.gemm([a], [b], out=[a.new_empty(a.shape[0], 3, dtype=torch.float32)])

    x, b = integers(9, 4, dtype=torch.float16), integers(4, 3, dtype=torch.float16)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(whole(chosen)(x, b), chosen(x, b))


def test_tangents_are_refused_not_zero():
    def tangent(x):
        return torch.func.jvp(lambda a: covey.gemm([a], [a])[0], (x,), (x,))[1]

    with pytest.raises(RuntimeError, match=r"A\[0\] has a forward-mode"):
        whole(tangent)(torch.ones(4, 4))


def test_autocast():
    def lowered(**lists):
        with torch.autocast("cpu", torch.bfloat16):
            return covey.gemm(**lists)

    assert_trains_like(whole(lowered), lowered, leaves(SIZES))


def test_inference_mode_and_empty_lists():
    A, B = operands(SIZES)
    with torch.inference_mode():
        D = whole(lambda A, B: covey.gemm([], []) + covey.gemm(A, B))(A, B)
    assert_exact_products(D, A, B)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"B": [torch.ones(3, 4)]}, r"A\[0\] has shape \[4, 4\] and B\[0\] has \[3, 4\]"),
        ({"B": []}, "B has length 0, but A has length 1"),
        ({"B": [1.0]}, r"B\[0\] must be a torch.Tensor"),
        ({"out": []}, "out has length 0, but A has length 1"),
        ({"A": [torch.ones(1, 4)], "out": [torch.ones(4, 4)]}, r"out\[0\] has shape \[4, 4\]"),
        ({"out": [torch.ones(1, 4, 4)]}, r"out\[0\] must be 2-D"),
        ({"out": [torch.ones(4, 4).half()], "out_dtype": torch.float32}, r"out\[0\] has dtype"),
        ({"beta": 2}, "there is no C"),
        ({"out": [torch.ones(4, 4, requires_grad=True)]}, r"out\[0\] requires a gradient"),
    ],
)
def test_mistakes_are_named(change, message):
    arguments = {"A": [torch.ones(4, 4)], "B": [torch.ones(4, 4)]} | change
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        torch.compile(lambda: covey.gemm(**arguments), backend="aot_eager")()


@pytest.mark.filterwarnings("ignore")
def test_arrays_break_the_graph():
    compiled = torch.compile(lambda x: covey.gemm([x], [x])[0] + 1, backend="eager")
    assert (compiled(np.ones((4, 4))) == 5).all()


@pytest.mark.filterwarnings("ignore")
def test_arrays_still_work_after_another_operations_mistake():
    x = torch.ones(4, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="requires a gradient"):
        torch.compile(lambda: covey.gemm([x], [x], out=[x]), backend="eager")()
    compiled = torch.compile(lambda a: covey.grouped_mm(a, a), backend="eager")
    assert (compiled(np.ones((2, 4, 4))) == 4).all()


def test_a_processs_first_call_may_be_compiled():
    script = (
        "import covey, torch\n"
        "x = torch.ones(4, 4, requires_grad=True)\n"
        "square = lambda x: covey.gemm([x], [x])[0]\n"
        "torch.compile(square, fullgraph=True, backend='aot_eager')(x).sum().backward()\n"
        "assert (x.grad == 8).all()\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_reduce_overhead_replays_cuda_graphs():
    """With nothing but products in the graphs, no Triton kernel is compiled."""
    compiled = torch.compile(covey.gemm, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # a warm-up, the recording, then replays
        torch.compiler.cudagraph_mark_step_begin()
        lists = leaves([(256, 256, 128), (33, 17, 45)], device="cuda")
        assert_trains_like(compiled, torch_loop, {"A": lists["A"], "B": lists["B"]})
    assert not counters["inductor"]["cudagraph_skips"]
