"""The operator: fake and meta tensors, opcheck, make_fx and torch.export."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import covey
import covey.ops
from gemm_checks import assert_exact_products, integers, operands
from training_checks import (
    FACTORS,
    SIZES,
    assert_same,
    assert_trains_like,
    leaves,
    torch_loop,
    trainable,
)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList([integers(4, 3), integers(5, 2)])
        self.biases = torch.nn.ParameterList([integers(3), integers(2)])

    def forward(self, x, y):
        return covey.gemm([x, y], list(self.weights), alpha=2, bias=list(self.biases))


def signature(tensors):
    return [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors]


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_memory_get_the_eager_shapes(route, kind):
    def run(device):
        lists = leaves(SIZES, torch.float16, device)
        D = covey.gemm(lists["A"], lists["B"], bias=lists["bias"], out_dtype=torch.float32)
        del lists["C"]
        grads = torch.autograd.grad(D, trainable(lists), D)
        assert {x.device.type for x in [*D, *grads]} == {device}
        return signature(D), [(x.shape, x.dtype) for x in grads]

    expected = run("cpu")
    with FakeTensorMode() if kind == "fake" else torch.enable_grad():
        assert run("cpu" if kind == "fake" else "meta") == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda x: {"B": [x, x[:3]]},
        lambda x: {"B": [x, x[0]]},
        lambda x: {"B": [x, x.half()]},
        lambda x: {"B": [x, x.int()]},
        lambda x: {"B": [x]},
        lambda x: {"A": [x, None]},
        lambda x: {"C": [None, x[:3]]},
        lambda x: {"bias": [x[None], None]},
        lambda x: {"out": [x.clone(), x[:3]]},
        lambda x: {"out_dtype": torch.float16},
        lambda x: {"beta": 2},
    ],
)
def test_traced_and_eager_calls_are_refused_alike(change):
    errors = set()
    for device in ("cpu", "meta"):
        x = torch.ones(4, 4, device=device)
        with pytest.raises((TypeError, ValueError)) as caught:
            covey.gemm(**{"A": [x, x], "B": [x, x]} | change(x))
        errors.add((caught.type, str(caught.value)))
    assert len(errors) == 1


def test_opcheck(device):
    lists = leaves(SIZES[:4], device=device)
    rest = ([2.0] * 4, [0.5] * 4, None, None)
    torch.library.opcheck(torch.ops.covey.gemm.default, (*lists.values(), *rest))


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str
)
def test_make_fx_records_the_products(route, options):
    graph = make_fx(lambda A, B: covey.gemm(A, B), **options)(*operands(SIZES))
    A, B = operands(SIZES)
    assert_exact_products(graph(A, B), A, B)


def test_a_traced_out_is_written_and_never_silently_detached():
    a, b, d = integers(3, 4), integers(4, 2), torch.zeros(3, 2)
    graph = make_fx(lambda a, b, d: covey.gemm([a], [b], out=[d]))(a, b, d.clone())
    graph(a.requires_grad_(), b, d)
    assert_same(d, a @ b)
    assert_same(torch.autograd.grad(d.sum(), a), torch.autograd.grad((a @ b).sum(), a))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_program_refuses_tangents():
    a, b = integers(3, 4), integers(4, 2)
    graph = make_fx(lambda a, b: covey.gemm([a], [b])[0])(a, b)
    with pytest.raises(ValueError, match=r"A\[0\] has a forward-mode"):
        torch.func.jvp(graph, (a, b), (a, b))
    with forward_ad.dual_level(), pytest.raises(ValueError, match=r"B\[0\] has a forward-mode"):
        graph(a, forward_ad.make_dual(b, b))


def test_second_derivatives_through_the_operator():
    lists = leaves(SIZES[:2], torch.float64, fill=torch.randn_like)

    def operator(a0, a1, b0, b1, bias):
        arguments = [a0, a1], [b0, b1], [None] * 2, [bias, None], [2.0, 1.0], [1.0] * 2, None, None
        return tuple(torch.ops.covey.gemm(*arguments))

    assert torch.autograd.gradgradcheck(operator, [*lists["A"], *lists["B"], lists["bias"][0]])


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE])
def test_selective_checkpointing(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    wrapped = partial(checkpoint, covey.gemm, use_reentrant=False, context_fn=contexts, **FACTORS)
    assert_trains_like(wrapped, partial(torch_loop, **FACTORS), leaves(SIZES))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_rows(strict):
    layers = Layers()
    rows = [{0: torch.export.Dim("m0")}, {0: torch.export.Dim("m1")}]
    example = integers(6, 4), integers(7, 5)
    program = torch.export.export(layers, example, dynamic_shapes=rows, strict=strict)
    inputs = integers(9, 4), integers(2, 5)
    for each in (program, program.run_decompositions()):
        assert str(each.graph).count("covey.gemm.default") == 1
        assert_same(each.module()(*inputs), layers(*inputs))


def test_a_saved_program_loads_in_another_process(tmp_path):
    layers, inputs = Layers(), (integers(6, 4), integers(7, 5))
    torch.export.save(torch.export.export(layers, inputs), tmp_path / "layers.pt2")
    script = (
        "import sys, torch, covey.ops\n"
        "program = torch.export.load(sys.argv[1] + '/layers.pt2')\n"
        "torch.save(program.module()(*program.example_inputs[0]), sys.argv[1] + '/results.pt')\n"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert_same(torch.load(tmp_path / "results.pt"), layers(*inputs))
