"""Attention under torch.compile and export. Compiling is slow, so most run on the CPU only."""

import io
from functools import partial

import pytest
import torch

import covey
import covey.ops
from attention_checks import as_lists, packed_operands
from training_checks import assert_same

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_compile_afresh"),
]
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")
OPTIONS = {"causal": "top_left", "scale": 0.3, "window": (4, -1), "softcap": 2, "return_lse": True}


def separate_lists(*arguments, **keywords):
    return [[x.clone() for x in xs] for xs in as_lists(*packed_operands(*arguments, **keywords))]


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
def test_gradients_are_refused(function, operands):
    inputs = operands([3, 7])
    (inputs[1] if torch.is_tensor(inputs[1]) else inputs[1][1]).requires_grad_()
    with pytest.raises(RuntimeError, match="requires a gradient, but covey's attention"):
        whole(function)(*inputs)
    with torch.no_grad():
        assert_same(whole(function)(*inputs), function(*inputs))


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
    with pytest.raises(RuntimeError, match="q requires a gradient"):
        loaded(q.requires_grad_(), *rest)


def test_operators_pass_opcheck():
    options = "bottom_right", None, 2, -1, 0.0, False
    sizes = {"queries": [3, 0, 7], "dims": (8, 5), "dtype": torch.bfloat16}
    for operator, operands in (
        (torch.ops.covey.attention.default, separate_lists(**sizes)),
        (torch.ops.covey.varlen_attention.default, (*packed_operands(**sizes), None)),
    ):
        results = torch.library.opcheck(operator, (*operands, *options))
        assert set(results.values()) == {"SUCCESS"}


def test_both_operators_on_each_device(device):
    operands = packed_operands([3, 70], dims=(64, 64), dtype=torch.float16, device=device)
    assert_same(whole(Layer(), backend="eager")(*operands), Layer()(*operands))
