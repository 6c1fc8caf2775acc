"""Autocast, and torch's TF32 setting."""

import pytest
import torch

import covey
from covey import _torch
from gemm_checks import assert_exact_products, assert_full, assert_within, integers, operands
from training_checks import SIZES, assert_same, assert_trains_like, leaves, torch_loop

MATMUL = torch.backends.cuda.matmul
SWITCHES = {
    "allow_tf32": lambda on: setattr(MATMUL, "allow_tf32", on),
    "matmul_precision": lambda on: torch.set_float32_matmul_precision("high" if on else "highest"),
    "fp32_precision": lambda on: setattr(MATMUL, "fp32_precision", "tf32" if on else "ieee"),
    "all back ends": lambda on: setattr(torch.backends, "fp32_precision", "tf32" if on else "none"),
}


@pytest.fixture(params=SWITCHES)
def allow_tf32(request):
    MATMUL.fp32_precision = "none"
    yield SWITCHES[request.param]
    SWITCHES[request.param](False)
    MATMUL.fp32_precision = "none"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_inputs_and_gradients_keep_their_dtypes(device, route, dtype):
    def under_autocast(**lists):
        with torch.autocast(device, dtype):
            return covey.gemm(**lists)

    def by_hand(**lists):
        return torch_loop(**{k: [x if x is None else x.to(dtype) for x in lists[k]] for k in lists})

    lists = leaves(SIZES, device=device) | {"B": leaves(SIZES, torch.bfloat16, device)["B"]}
    lists["A"][1::2] = leaves(SIZES, torch.float16, device)["A"][1::2]
    lists["A"][2].requires_grad_(False)
    assert_trains_like(under_autocast, by_hand, lists)


def test_autocast_has_second_derivatives(device):
    x = torch.ones(4, 4, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        (d,) = covey.gemm([x], [x])
    (grad,) = torch.autograd.grad(d.sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(grad.sum(), x)[0], torch.full_like(x, 8))


def test_what_autocast_leaves_alone(device):
    A, B = operands([(3, 4, 5)], device=device)
    C = [torch.full((3, 4), 1 + 2**-12, device=device)]
    with torch.autocast(device, torch.bfloat16):
        assert covey.gemm(*operands([(3, 4, 5)], torch.float64, device))[0].dtype == torch.float64
        assert_same(covey.gemm(A, B, C, 0, out_dtype=torch.float32), C)
        assert_exact_products(covey.gemm(A, B, out=C), A, B)
        assert covey.explain(A, [B[0].half()])[0] in covey.kernels(device, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert (covey.gemm(A, B)[0].dtype == torch.float32) == (device == "cuda")


def test_backward_inside_autocast_keeps_the_forwards_dtype(device):
    a = integers(3, 4, device=device).requires_grad_()
    (d,) = covey.gemm([a], [torch.full((4, 1), 1 + 2**-12, device=device)])
    with torch.autocast(device, torch.bfloat16):
        d.backward(torch.ones_like(d))
    assert_full(a.grad, 1 + 2**-12)


def test_each_of_torchs_switches_is_read(allow_tf32):
    for on in (True, False):
        allow_tf32(on)
        assert _torch.allows_tf32() == on


def test_tf32_follows_torch_on_a_gpu_only(device, allow_tf32):
    """TF32 cannot tell 1 + 2**-13 from 1."""
    side = 512 if device == "cuda" else 16
    a = torch.full((side, side), 1 + 2**-13, device=device, requires_grad=True)
    b, bias = torch.eye(side, device=device), torch.zeros(side, device=device, requires_grad=True)
    d = torch.empty_like(b)
    table = covey.new_table(1, device=device)
    fields = {"m": side, "n": side, "k": side, "alpha": 1}
    for name, x in {"a": a, "b": b, "d": d}.items():
        fields |= {name: x.data_ptr(), f"{name}_row_stride": side, f"{name}_col_stride": 1}
    for name, value in fields.items():
        getattr(covey.table_fields(table), name).fill_(value)

    for on in (True, False):
        allow_tf32(on)
        plan = covey.plan([a.detach()], [b])
        covey.gemm_table(table, dtype=torch.float32)
        (product,) = covey.gemm([a], [b], bias=[bias])
        da, dbias = torch.autograd.grad(product, [a, bias], a)
        allow_tf32(not on)
        expected = torch.full_like(d, 1 if on and device == "cuda" else 1 + 2**-13)
        for name, x in {"list": product, "dA": da, "table": d, "plan": plan.run()[0]}.items():
            assert_within(x, expected.double(), 0, f"The {name}, with TF32 {on}.")
        assert_full(dbias, side * (1 + 2**-13))
