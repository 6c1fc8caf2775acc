"""Attention as a node of torch's graph: what it saves, skips and refuses."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import covey
import covey.ops
from attention_checks import as_lists, packed_operands
from attention_gradient_checks import as_leaves, packed_gradients
from leak_checks import assert_no_leak
from training_checks import assert_same


def packed(*operands):
    return covey.varlen_attention(*operands, deterministic=True)


def listed(*operands):
    return torch.cat(covey.attention(*as_lists(*operands), deterministic=True))


each_form = pytest.mark.parametrize("attend", [packed, listed])


def leaves_and_offsets(**where):
    q, k, v, *cu = packed_operands([3, 9], **where)
    return as_leaves((q, k, v)), cu


def gradients(out, inputs, **keywords):
    return torch.autograd.grad(out.square().sum(), inputs, **keywords)


def test_unused_and_constant_members(device):
    Q, K, V = as_lists(*packed_operands([3, 9, 4], device=device))
    Q[0], V[1] = as_leaves((Q[0], V[1]))
    out, lse = covey.attention(Q, K, V, return_lse=True)
    assert [x.requires_grad for x in out + lse] == [True, True, False] * 2
    out[1].sum().backward()
    assert Q[0].grad is None
    torch.testing.assert_close(V[1].grad.sum(0), V[1].new_full((2, 16), 18))


@each_form
def test_one_tensor_as_q_k_and_v(attend):
    (x, _, _), cu = leaves_and_offsets()
    copies = as_leaves([x] * 3)
    (whole,) = gradients(attend(x, x, x, *cu), x)
    torch.testing.assert_close(whole, sum(gradients(attend(*copies, *cu), copies)))


@each_form
def test_autocast_gives_each_gradient_its_inputs_dtype(device, attend):
    (q, k, v), cu = leaves_and_offsets(device=device)
    mixed = as_leaves((q, k.half(), v.bfloat16()))
    low = as_leaves(x.bfloat16() for x in mixed)
    with torch.autocast(device, torch.bfloat16):
        actual = torch.autograd.grad(attend(*mixed, *cu).sum(), mixed)
    expected = torch.autograd.grad(attend(*low, *cu).sum(), low)
    assert_same(actual, [x.to(leaf.dtype) for x, leaf in zip(expected, mixed, strict=True)])


@each_form
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, attend, reentrant):
    inputs, cu = leaves_and_offsets(device=device)
    checkpoint(attend, *inputs, *cu, use_reentrant=reentrant).square().sum().backward()
    assert_same([x.grad for x in inputs], gradients(attend(*inputs, *cu), inputs))


def test_sparse_incoming_gradient():
    inputs, cu = leaves_and_offsets()
    d_out = torch.randn_like(inputs[0]).relu()
    assert_same(*(packed_gradients(x, None, *inputs, *cu) for x in (d_out.to_sparse(), d_out)))


@each_form
def test_second_derivative_is_refused(device, attend):
    inputs, cu = leaves_and_offsets(device=device)
    out = attend(*inputs, *cu)
    first = torch.autograd.grad(out.sum(), inputs, create_graph=True)
    assert_same(first, torch.autograd.grad(out.sum(), inputs, retain_graph=True))
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (first[0].sum() + out.sum()).backward()


@pytest.mark.parametrize("changed", ["out", "cu_k"])
def test_changing_a_saved_tensor_is_noticed(changed):
    inputs, (cu_q, cu_k) = leaves_and_offsets()
    out = covey.varlen_attention(*inputs, cu_q, cu_k)
    {"out": out, "cu_k": cu_k}[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@each_form
def test_meta_tensors_get_gradients_of_the_right_shapes(attend):
    inputs, cu = leaves_and_offsets(dims=(8, 5))
    inputs = as_leaves(x.to("meta") for x in inputs)
    cu = cu if attend is listed else [x.to("meta") for x in cu]
    assert [x.shape for x in gradients(attend(*inputs, *cu), inputs)] == [x.shape for x in inputs]


@pytest.mark.parametrize(
    ("name", "wrong", "kind"),
    [
        ("lse", torch.ones(12, 4), ValueError),
        ("d_out", torch.ones(12, 4, 8), ValueError),
        ("d_lse", torch.ones(4, 12).double(), TypeError),
    ],
)
def test_backward_operator_names_a_wrong_tensor(name, wrong, kind):
    operands = packed_operands([3, 9])
    out, lse = covey.varlen_attention(*operands, return_lse=True)
    rest = {"out": out, "lse": lse, "d_out": out, "d_lse": lse} | {name: wrong}
    options = None, None, -1, -1, 0.0, False
    with pytest.raises(kind, match=f"^{name} must have shape"):
        torch.ops.covey.varlen_attention_backward(*operands, None, *rest.values(), *options)


@each_form
def test_nothing_leaks(route, attend):
    inputs, cu = leaves_and_offsets()
    d_out = torch.ones(()).expand(12, 4, 16)
    assert_no_leak(
        lambda: torch.autograd.grad(attend(*inputs, *cu), inputs, d_out), [*inputs, *cu, d_out]
    )
