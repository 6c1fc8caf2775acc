"""grouped_mm under autograd and autocast."""

import itertools
import math
from functools import partial

import pytest
import torch

import covey
from gemm_checks import integers
from ragged_checks import (
    assert_slices,
    assert_trains_like_the_loop,
    bias_shapes,
    each_form,
    ends,
    ones,
    ragged_operands,
    trainable_operands,
    whole_shape,
)
from training_checks import assert_same


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_shape_of_bias(device, form, dtype):
    a, b, offs, _ = trainable_operands(form, (19, 0, 43), (24, 40), dtype=dtype, device=device)
    for shape in bias_shapes(*whole_shape(a, b, offs)):
        bias = integers(*shape, dtype=dtype, device=device).requires_grad_()
        assert_trains_like_the_loop(covey.grouped_mm, a, b, offs, bias)


@each_form
def test_first_and_second_derivatives(form):
    a, b, offs, bias = trainable_operands(form, (2, 0, 1), (2, 3), dtype=torch.float64)
    by_columns = [x.detach().mT.contiguous().mT.requires_grad_() for x in (a, b)]
    each_element = torch.randn(whole_shape(a, b, offs), dtype=torch.float64, requires_grad=True)

    def function(a, b, bias):
        return covey.grouped_mm(a, b, offs, bias)

    for inputs in ((a, b, bias), (*by_columns, each_element)):
        assert torch.autograd.gradcheck(function, inputs)
        assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("chosen", [0, 1, 3], ids=["a", "b", "bias"])
def test_only_one_input_needs_a_gradient(device, chosen):
    inputs = [x.detach() for x in trainable_operands("m", device=device)]
    inputs[chosen].requires_grad_()
    assert_trains_like_the_loop(covey.grouped_mm, *inputs)
    d = covey.grouped_mm(*inputs)
    assert sum(x is not None for x in d.grad_fn.saved_tensors) == (1 if chosen == 3 else 2)


@each_form
@pytest.mark.parametrize("bias_dtype", [torch.float16, torch.float32], ids=str)
def test_float32_output_from_16_bit_inputs(device, form, bias_dtype):
    a, b, offs, bias = trainable_operands(form, dtype=torch.float16, device=device)
    widening = partial(covey.grouped_mm, out_dtype=torch.float32)
    assert widening(a, b, offs).dtype == torch.float32
    assert_trains_like_the_loop(widening, a, b, offs, bias.detach().to(bias_dtype).requires_grad_())


@pytest.mark.parametrize("form", ["m", "n"])
def test_no_gradient_sees_what_lies_past_the_last_offset(device, form):
    a, b, offs, _ = trainable_operands(form, device=device)
    for shape in bias_shapes(*whole_shape(a, b, offs)):
        bias = integers(*shape, device=device).requires_grad_()
        d = covey.grouped_mm(a, b, offs, bias)
        clean = integers(*d.shape, device=device)
        spoiled = clean.clone()
        (spoiled if form == "m" else spoiled.T)[-2:] = math.nan
        grads = partial(torch.autograd.grad, d, (a, b, bias), retain_graph=True)
        assert_same(grads(spoiled), grads(clean))


@each_form
def test_gradients_are_laid_out_as_their_inputs(device, form):
    a, b, offs = ragged_operands(form, [8, 0, 24], (16, 40), dtype=torch.bfloat16, device=device)

    def in_every_order(x):
        for order in itertools.permutations(range(x.ndim)):
            leaf = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=device)
            yield leaf.copy_(x).requires_grad_()

    for x, y in zip(itertools.cycle(in_every_order(a)), [*in_every_order(b)] * 3, strict=False):
        assert_trains_like_the_loop(covey.grouped_mm, x, y, offs)
        dx, dy = torch.autograd.grad(covey.grouped_mm(x, y, offs).sum(), (x, y))
        assert (dx.stride(), dy.stride()) == (x.stride(), y.stride())


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradient_of_a_transposed_weight_is_dense(device, create_graph):
    x, w, offs, _ = trainable_operands("m", device=device)
    weight = torch.nn.Parameter(w.detach().mT.contiguous())
    loss = covey.grouped_mm(x, weight.mT, offs).sum()
    assert torch.autograd.grad(loss, weight, create_graph=create_graph)[0].is_contiguous()


def test_gradient_of_a_shared_matrix(device):
    x, w, offs, _ = trainable_operands("m", device=device)
    assert_trains_like_the_loop(covey.grouped_mm, x, w[0].expand_as(w), offs)


def test_bias_gradient_never_shares_the_callers_memory(device):
    a, b, _ = ragged_operands("none", [1, 1], (1, 4), device=device)
    dd = torch.ones(2, 1, 4, device=device)
    for shape in ((2, 4), (2, 1, 4)):
        bias = torch.zeros(shape, device=device, requires_grad=True)
        for _ in range(2):
            covey.grouped_mm(a, b, bias=bias).backward(dd)
        assert_slices(bias.grad, [2, 2])
        assert_slices(dd, [1, 1])


def test_bias_gradient_is_true_float32_under_tf32(device):
    x, w = ones(8, 8, device=device).float(), ones(2, 8, 8, device=device).float()
    bias = torch.zeros(2, 8, device=device, requires_grad=True)
    y, fine = covey.grouped_mm(x, w, ends(4, 8, device=device), bias), 1 + 2**-20
    with torch.backends.flags(fp32_precision="tf32"):
        y.backward(torch.full_like(y, fine))
    assert_slices(bias.grad, [4 * fine] * 2)


def test_changed_offs_is_noticed():
    a, b, offs, _ = trainable_operands("m")
    d = covey.grouped_mm(a, b, offs)
    offs.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        d.sum().backward()


def test_autocast(device):
    a, b, offs, bias = trainable_operands("m", device=device)
    b = b.detach().bfloat16().requires_grad_()
    with pytest.raises(TypeError, match="b has dtype"):
        covey.grouped_mm(a, b, offs)
    autocast = torch.autocast(device, torch.bfloat16)
    assert autocast(covey.grouped_mm)(a, b, offs, bias).dtype == torch.bfloat16
    assert autocast(covey.grouped_mm)(a, b, offs, bias, torch.float32).dtype == torch.float32
    assert_trains_like_the_loop(autocast(covey.grouped_mm), a, b, offs, bias)


def test_forward_mode_is_refused():
    a, b, offs = ragged_operands("m", [3, 4])
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(a, a)
        with pytest.raises(ValueError, match="a has a forward-mode tangent"):
            covey.grouped_mm(dual, b, offs)
