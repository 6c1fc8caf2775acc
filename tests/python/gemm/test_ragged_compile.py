"""grouped_mm under torch.compile and export. Compiling is slow, so these run on the CPU."""

import io
from functools import partial

import pytest
import torch

import covey
import covey.ops
from gemm_checks import integers
from ragged_checks import (
    assert_ragged,
    assert_trains_like_the_loop,
    each_form,
    ragged_operands,
    trainable_operands,
    whole_shape,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_compile_afresh"),
]
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")


@each_form
def test_new_sizes_and_offsets_need_no_new_graph(form):
    compiled = whole(covey.grouped_mm, dynamic=True)
    assert_trains_like_the_loop(compiled, *trainable_operands(form))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_like_the_loop(compiled, *trainable_operands(form, (0, 9, 1, 2), (7, 2)))


def test_inductor_keeps_the_gradient_of_a_transposed_weight_dense():
    x, w, offs, bias = trainable_operands("m")
    w = w.detach().mT.contiguous().mT.requires_grad_()
    compiled = whole(covey.grouped_mm, backend="inductor", dynamic=True)
    assert_trains_like_the_loop(compiled, x, w, offs, bias)
    assert torch.autograd.grad(compiled(x, w, offs, bias).sum(), w)[0].stride() == w.stride()


def test_bias_for_each_row_under_autocast():
    a, b, offs, _ = trainable_operands("m")
    bias = integers(*whole_shape(a, b, offs)).requires_grad_()
    compiled = torch.autocast("cpu", torch.bfloat16)(whole(covey.grouped_mm, dynamic=True))
    assert compiled(a, b, offs, bias).dtype == torch.bfloat16
    assert_trains_like_the_loop(compiled, a, b, offs, bias)


def test_number_of_tokens_that_depends_on_data():
    def routed(x, w, offs, bias):
        return covey.grouped_mm(x[x[:, 0] < 9], w, offs, bias)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_trains_like_the_loop(whole(routed), *trainable_operands("m"))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("form", ["m", "k"])
def test_out(form, accumulate):
    a, b, offs = ragged_operands(form, [3, 0, 4], spare=2, dtype=torch.bfloat16)
    out = integers(*covey.grouped_mm(a, b, offs).shape)
    before = out.double() * accumulate
    assert whole(covey.grouped_mm)(a, b, offs, out=out, accumulate=accumulate) is out
    assert_ragged(out, a, b, offs, before=before)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"offs": [3, 7]}, TypeError, "offs must be a torch.Tensor"),
        ({"accumulate": True}, ValueError, "there is no out"),
        ({"out": torch.empty(1, 7, 3)}, ValueError, "out has shape"),
        ({"offs": torch.tensor([3, 8])}, ValueError, r"offs\[1\] is 8"),
    ],
)
def test_mistakes_are_named(change, kind, message):
    a, b, offs = ragged_operands("m", [3, 4])
    with pytest.raises(kind, match=message):
        torch.compile(covey.grouped_mm, backend="eager")(a, b, **{"offs": offs} | change)


class Layer(torch.nn.Module):
    def forward(self, x, w, offs, bias):
        return covey.grouped_mm(x, w, offs, bias)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_takes_any_number_of_tokens(strict):
    shapes = {0: torch.export.Dim("tokens")}, None, None, None
    program = torch.export.export(
        Layer(), trainable_operands("m"), dynamic_shapes=shapes, strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(file).module()
    assert_trains_like_the_loop(loaded, *trainable_operands("m", (20, 1, 0)))


@each_form
def test_operator_passes_opcheck(form):
    inputs = trainable_operands(form)
    c = covey.grouped_mm(*inputs).detach().requires_grad_()
    results = torch.library.opcheck(torch.ops.covey.grouped_mm.default, (*inputs, c, None, False))
    assert set(results.values()) == {"SUCCESS"}


def test_segment_matmul():
    def segments(x, w, offs, bias):
        return covey.compat.segment_matmul(x, torch.nn.functional.pad(offs, (1, 0)), w, bias)

    x, w, offs, bias = trainable_operands("m")
    assert_trains_like_the_loop(whole(segments, dynamic=True), x, w, offs, bias)
    with pytest.raises(ValueError, match=r"^offs\["):
        whole(covey.compat.segment_matmul)(x, torch.tensor([1, 3, 3, 7]), w)
