"""Quantised weights under torch.compile and export. Compiling is slow, so these run on the CPU."""

import io
from functools import partial

import pytest
import torch
import torch._functorch.config
from torch._subclasses import FakeTensorMode

import covey
import covey.ops
from covey._torch.quantized import take_apart
from quantized_checks import assert_same, exact_weights, quantized_layer, replaced, small_integers

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_compile_afresh"),
]
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")


def every_call(x, index, gate_up, down):
    layer = covey.experts(x, index, x[:, :2], gate_up, down, clamp="gpt_oss", limit=1)
    listed = covey.gemm([x, x, x], [x.mT, gate_up[1].mT, down[0]])
    ragged = covey.grouped_mm(x, gate_up.mT, covey.route(index[:, 0], 4).offsets)
    return layer, *listed, ragged


def new_inputs(tokens=5):
    return small_integers(tokens, 32), torch.randint(4, (tokens, 2))


def new_stacks(first="nvfp4", second="int4"):
    return exact_weights(first, 4, 24, 32), exact_weights(second, 4, 32, 12)


def step(function, x, *others):
    """The results, and a gradient of each."""
    x = x.detach().requires_grad_()
    results = function(x, *others)
    return results, [torch.autograd.grad(y.sum(), x, retain_graph=True) for y in results]


def assert_like_eager(compiled, eager, *arguments):
    """A sum of several gradients would depend on its order, so each is taken by itself."""
    assert_same(step(compiled, *arguments), step(eager, *arguments))


@torch._functorch.config.patch(donated_buffer=False)  # For retain_graph.
def test_passed_in_with_new_sizes_and_weights():
    compiled = whole(every_call, dynamic=True)
    assert_like_eager(compiled, every_call, *new_inputs(7), *new_stacks())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(compiled, every_call, *new_inputs(9), *new_stacks())


def test_a_graph_is_not_reused_for_another_format_of_the_same_tensors():
    def product(x, w):
        return covey.gemm([x], [w])

    x, w, compiled = small_integers(3, 32), exact_weights("mxfp4", 32, 32), whole(product)
    w = replaced(w, scales=torch.rand(32, 2), block=(1, 16))
    others = replaced(w, element="int4"), replaced(w, block=(1, 20)), replaced(w, block=(1, 24))
    for each in (w, w.mT, *others, replaced(w, global_scale=2)):
        assert_same(compiled(x, each), product(x, each))


class Holder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = new_stacks()

    def forward(self, x, index):
        return every_call(x, index, self.gate_up, self.down)


class Builder(torch.nn.Module):
    """It holds the tensors, as a model that loads a checkpoint does."""

    def __init__(self):
        super().__init__()
        gate_up, down = new_stacks("block_fp8", "nvfp4")
        self.gate_up = torch.nn.Parameter(gate_up.data, requires_grad=False)
        self.gate_up_scales = torch.nn.Parameter(gate_up.scales, requires_grad=False)
        self.down = torch.nn.Buffer(down.data)
        self.down_scales = torch.nn.Buffer(down.scales.view(torch.uint8))

    def forward(self, x, index):
        gate_up = covey.Quantized(self.gate_up, self.gate_up_scales, "e4m3", (128, 128), 0.5)
        scales = self.down_scales.view(torch.float8_e4m3fn)
        return every_call(x, index, gate_up, covey.Quantized(self.down, scales, "e2m1", (1, 16)))


@pytest.mark.parametrize("kind", [Holder, Builder])
def test_on_a_module(kind):
    module = kind()
    assert_like_eager(whole(module), module, *new_inputs())


def test_inductor():
    def products(x, stack, offs):
        return *covey.gemm([x], [stack[1].mT]), covey.grouped_mm(x, stack.mT, offs)

    arguments = small_integers(5, 32), exact_weights("mxfp4", 2, 8, 32), torch.tensor([2, 5])
    assert_same(whole(products, backend="inductor")(*arguments), products(*arguments))


def test_autocast_a_function_and_out():
    def calls(x, index, gate_up, down, out):
        with torch.autocast("cpu", torch.bfloat16):
            layer = covey.experts(x, index, x[:, :2], gate_up, down, activation=lambda p: p[:, ::2])
        covey.gemm([x.detach().bfloat16()], [down[2]], out=[out])
        return [layer]

    (x, index), stacks = new_inputs(), new_stacks()
    outs = torch.zeros(5, 12), torch.ones(5, 12)
    actual = step(whole(calls), x.float(), index, *stacks, outs[0])
    assert_same(actual, step(calls, x.float(), index, *stacks, outs[1]))
    assert_same(*outs)


class Taker(torch.nn.Module):
    def forward(self, *arguments):
        return every_call(*arguments)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", [Holder, Builder, Taker])
def test_export_save_load_and_train(kind, strict):
    """torch 2.11 cannot save a program that has a tensor of float8_e8m0fnu, so none is here."""
    module, stacks = kind(), new_stacks if kind is Taker else tuple
    saved = io.BytesIO()
    torch.export.save(torch.export.export(module, (*new_inputs(), *stacks()), strict=strict), saved)
    saved.seek(0)
    assert_like_eager(torch.export.load(saved).module(), module, *new_inputs(), *stacks())


def test_fake_and_meta_tensors():
    def shapes(arguments):
        return torch.utils._pytree.tree_map(
            lambda x: (x.shape, x.dtype), step(every_call, *arguments)
        )

    def each_tensor(change):
        return torch.utils._pytree.tree_map(change, arguments)

    arguments = *new_inputs(), *new_stacks()
    expected = shapes(arguments)
    assert shapes(each_tensor(lambda x: x.to("meta"))) == expected
    with FakeTensorMode() as mode:
        assert shapes(each_tensor(mode.from_tensor)) == expected


def test_opcheck():
    layer = quantized_layer("int4", biases=False)
    layer.hidden.requires_grad_()
    operands, *stored = take_apart(layer[:7])
    torch.library.opcheck(torch.ops.covey.experts, (*operands, *layer[7:], "after", 1.0, *stored))


def test_the_numbers_that_saved_programs_hold():
    data, scales = torch.full((2, 2), 0x9A, dtype=torch.uint8), torch.tensor([[1.0], [4.0]])
    arguments = [torch.ones(1, 4).half()], [data], [], [], [1.0], None, None, None
    (d,) = torch.ops.covey.gemm(*arguments, [scales, torch.tensor(0.5)], [0, 2, 2, 1, -1, 1])
    assert d.tolist() == [[3, 12]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: covey.gemm([w], [x.T]), r"A\[0\] is a Quantized, so B\[0\] must be one too"),
        (lambda x, w: covey.gemm([x.float()], [w.mT]), r"B\[0\] is quantised, so A\[0\] must"),
        (lambda x, w: covey.gemm([x], [replaced(w, block=(1, 8)).mT]), "scales has shape"),
        (lambda x, w: covey.gemm([x], [w.mT]), r"B\[0\]\.scales requires a gradient"),
    ],
)
def test_compiled_mistakes_are_named(call, message):
    w = exact_weights("int4", 6, 32)
    w.scales.requires_grad_("gradient" in message)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        torch.compile(call, backend="aot_eager")(small_integers(3, 32), w)
