"""Attention under torch.compile and export. Compiling is slow, so most run on the CPU only."""

import io
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import covey
import covey.ops
from attention_checks import as_lists, packed_operands
from gemm_checks import assert_within
from training_checks import assert_same

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_compile_afresh"),
]
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")
OPTIONS = {"causal": "top_left", "scale": 0.3, "window": (4, -1), "softcap": 2, "return_lse": True}


def separate_lists(*arguments, **keywords):
    return [[x.clone() for x in xs] for xs in as_lists(*packed_operands(*arguments, **keywords))]


def trainable(operands):
    return tree_map(lambda x: x.detach().requires_grad_(x.is_floating_point()), operands)


def gradients(function, operands):
    """Of the sum of all finite results."""
    operands = trainable(operands)
    total = sum(x.nan_to_num(neginf=0).sum() for x in tree_leaves(function(*operands)))
    return torch.autograd.grad(total, [x for x in tree_leaves(operands) if x.requires_grad])


each_form = pytest.mark.parametrize(
    ("function", "operands"),
    [(covey.varlen_attention, packed_operands), (covey.attention, separate_lists)],
    ids=["packed", "list"],
)


@each_form
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_sizes_need_no_new_graph(function, operands, backend):
    compiled = whole(function, dynamic=True, backend=backend)
    first = operands([3, 7], [5, 9], (4, 2), (16, 8))
    assert_same(compiled(*first, **OPTIONS), function(*first, **OPTIONS))
    second, options = operands([11, 2], [6, 30], (6, 3), (10, 12)), OPTIONS | {"window": (3, -1)}
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(*second, **options), function(*second, **options))


@each_form
def test_autocast(function, operands):
    inputs = operands([3, 7])
    with torch.autocast("cpu", torch.bfloat16):
        result = whole(function)(*inputs, causal=True)
        assert_same(result, function(*inputs, causal=True))
    assert result[0].dtype == torch.bfloat16


@each_form
def test_out(function, operands):
    inputs, out = operands([3, 7]), operands([3, 7])[0]
    result = whole(function)(*inputs, out=out)
    assert result is out or list(map(id, result)) == list(map(id, out))
    assert_same(out, function(*inputs))


@each_form
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_training_with_new_sizes_needs_no_new_graph(function, operands, backend):
    def loss(*inputs):
        out, lse = function(*inputs, **OPTIONS)
        return tree_leaves(out)[-1].square().sum() + tree_leaves(lse)[0].sum()

    compiled = whole(loss, dynamic=True, backend=backend)
    first = operands([3, 7], [5, 9], (4, 2), (16, 8))
    assert_same(gradients(compiled, first), gradients(loss, first))
    second = operands([11, 2], [12, 30], (6, 3), (10, 14))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(gradients(compiled, second), gradients(loss, second))


@each_form
def test_training_under_autocast_and_checkpointing(function, operands):
    def step(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(function, *inputs, causal=True, use_reentrant=False)

    inputs = operands([3, 7])
    assert_same(gradients(whole(step), inputs), gradients(step, inputs))


@each_form
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"causal": "left"}, ValueError, "causal must be"),
        ({"window": 3}, TypeError, "window must be a pair"),
        ({"out": [torch.ones(3, 4, 1)] * 2}, (TypeError, ValueError), "out"),
        ({"out": torch.ones(10, 4, 1)}, (TypeError, ValueError), "out"),
        ({"softcap": -1}, ValueError, "softcap"),
    ],
)
def test_mistakes_are_named(function, operands, change, kind, message):
    with pytest.raises(kind, match=message):
        torch.compile(function, backend="eager")(*operands([3, 7]), **change)


def test_sizes_that_depend_on_data():
    def filtered(q, k, v, cu_q, cu_k):
        return covey.varlen_attention(q[q[:, 0, 0] < 9], k, v, cu_q[cu_q < 99], cu_k)

    operands = packed_operands([3, 7])
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(whole(filtered)(*operands), covey.varlen_attention(*operands))


class Layer(torch.nn.Module):
    def forward(self, q, k, v, cu_q, cu_k):
        packed = covey.varlen_attention(q, k, v, cu_q, cu_k, seqused_k=cu_k.diff() // 2, **OPTIONS)
        return packed, covey.attention([q, k], [k, k], [v, v], causal=True)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_takes_any_batch(strict):
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 5
    program = torch.export.export(
        Layer(), packed_operands([3, 7], [5, 9]), dynamic_shapes=shapes, strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(file).module()
    q, *rest = packed_operands([20, 1, 0, 4], [2, 8, 3, 4])
    assert_same(loaded(q, *rest), Layer()(q, *rest))
    assert_same(gradients(loaded, (q, *rest)), gradients(Layer(), (q, *rest)))


def test_operators_pass_opcheck():
    options = "bottom_right", None, 2, -1, 0.0, False
    sizes = {"queries": [3, 0, 7], "dims": (8, 5), "dtype": torch.bfloat16}
    for operator, operands in (
        (torch.ops.covey.attention.default, trainable(separate_lists(**sizes))),
        (torch.ops.covey.varlen_attention.default, (*trainable(packed_operands(**sizes)), None)),
    ):
        results = torch.library.opcheck(operator, (*operands, *options))
        assert set(results.values()) == {"SUCCESS"}


def test_all_operators_on_each_device(device):
    operands = packed_operands([3, 70], dims=(64, 64), dtype=torch.float16, device=device)
    compiled = whole(Layer())
    assert_same(compiled(*trainable(operands)), Layer()(*operands))
    # Several gradients add up in float16, in an order that compiling may change.
    expected = gradients(Layer(), operands)
    for actual, right in zip(gradients(compiled, operands), expected, strict=True):
        assert_within(actual, right, 2 * torch.finfo(right.dtype).eps * right.abs().max())


def test_a_program_that_the_first_release_saved():
    def as_it_was_exported(q, k, v, cu_q, cu_k):
        options = {"causal": "top_left", "window": (4, -1), "softcap": 2.0, "return_lse": True}
        packed, lse = covey.varlen_attention(q, k, v, cu_q, cu_k, **options)
        return packed, lse, covey.attention([q], [k], [v], causal=True, scale=0.3)[0]

    loaded = torch.export.load(Path(__file__).with_name("saved_by_0.1.0.pt2")).module()
    operands = packed_operands([20, 1, 4], [2, 8, 30])
    assert_same(loaded(*operands), as_it_was_exported(*operands))
    assert_same(gradients(loaded, operands), gradients(as_it_was_exported, operands))
