"""What kind of tensors come back, and how they sit with autograd."""

import pytest
import torch

import covey
from gemm_checks import assert_exact_products, assert_full, operands

SIZES = [(3, 5, 2), (64, 40, 2), (1, 1, 2), (0, 4, 2), (7, 9, 2)]


@pytest.mark.parametrize("share_storage", [False, True])
def test_new_outputs_are_ordinary_tensors(device, route, share_storage):
    A, B = operands(SIZES, torch.float16, device)
    D = covey.gemm(tuple(A), tuple(B), share_storage=share_storage)
    assert type(D) is list
    assert_exact_products(D, A, B)
    for d in D:
        assert (type(d), d.dtype, d.device) == (torch.Tensor, torch.float16, A[0].device)
        assert d.is_contiguous()
        assert d.data_ptr() % 16 == 0
        assert d._base is None
        assert not d.requires_grad


@pytest.mark.parametrize("share_storage", [False, True])
def test_changing_one_output_leaves_its_neighbours_usable_by_autograd(device, route, share_storage):
    D = covey.gemm(*operands(SIZES, device=device), share_storage=share_storage)
    weight = torch.ones_like(D[0], requires_grad=True)
    loss = (weight * D[0]).sum()
    D[1].zero_()
    assert [d._version for d in D] == [0, 1, 0, 0, 0]
    loss.backward()
    assert torch.equal(weight.grad, D[0])


def test_out_is_returned_and_its_version_bumped(device):
    A, B = operands([(4, 4, 4)], device=device)
    out = (torch.ones(4, 4, device=device),)
    loss = (torch.ones_like(out[0], requires_grad=True) * out[0]).sum()
    D = covey.gemm(A, B, out=out)
    assert type(D) is list
    assert D[0] is out[0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_explain_writes_nothing(device):
    A, B = operands([(4, 4, 4), (0, 4, 4)], device=device)
    out = [torch.ones(4, 4, device=device), torch.ones(0, 4, device=device)]
    names = covey.explain(A, B, out=out)
    assert names[0] in covey.kernels(device, torch.float32)
    assert names[1] == "none"
    assert out[0]._version == 0
    assert_full(out[0], 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_are_taken_while_gradients_are_off(device, route, mode):
    weight = torch.nn.Parameter(torch.ones(4, 4, device=device))
    with mode():
        (d,) = covey.gemm([weight], [weight])
        assert d.is_inference() == (mode is torch.inference_mode)
        covey.gemm([weight], [weight], [d], out=[d])
    assert not d.requires_grad
    assert_full(d, 8)
    assert_full(covey.gemm([d], [d])[0], 256)


def test_default_device_and_dtype_do_not_matter(device, route):
    A, B = operands(SIZES, torch.bfloat16, device)
    with torch.device("meta"):
        D = covey.gemm(A, B)
    assert_exact_products(D, A, B)
