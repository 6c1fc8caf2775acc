"""covey.compat.scaled_grouped_mm takes torch's arguments, with torch's meanings."""

import inspect
import math
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import ScalingType, SwizzleType
from torch.utils._python_dispatch import TorchDispatchMode

from covey.compat import scaled_grouped_mm
from quantized_checks import E4M3, assert_same, ragged_reference, small_integers

TENSOR, ROW = ScalingType.TensorWise, ScalingType.RowWise
GROUP, SQUARE = ScalingType.BlockWise1x128, ScalingType.BlockWise128x128
RECIPES = [(TENSOR, TENSOR), (ROW, ROW), (GROUP, SQUARE), (GROUP, GROUP), (SQUARE, GROUP)]
FORMS = [(2, 3), (3, 2), (2, 2), (3, 3)]
M, N, K, ENDS = 144, 160, 272, [16, 48, 144]


def powers(*shape, device):
    return 2.0 ** torch.randint(-2, 2, shape, device=device)


def operand(recipe, ndim, side, cuts_k, device):
    """Its elements as [..., side, K], its scales as torch takes them, and each element's scale."""
    stack, row, k = [len(ENDS)] * (ndim - 2), torch.arange(side)[:, None], torch.arange(K)
    data = small_integers(*stack, side, K, device=device).to(E4M3)
    if recipe == TENSOR:
        scale = powers(*stack, device=device)
        return data, scale, scale[..., None, None]
    if recipe == ROW and cuts_k:
        scale = powers(len(ENDS) * side, device=device)
        group = torch.bucketize(k, torch.tensor(ENDS[:-1]), right=True)
        return data, scale, scale[group * side + row]
    if recipe == ROW:
        scale = powers(*stack, side, device=device)
        return data, scale, scale[..., None]
    if recipe == GROUP:
        scale = powers(*stack, 3, side, device=device).mT
        return data, scale, scale[..., row, k // 128]
    scale = powers(*stack, 2, 4, device=device).mT
    scale[..., 3, :] = math.nan
    return data, scale, scale[..., k // 128, row // 128]


def new_call(recipes=(ROW, ROW), form=(2, 3), device="cpu"):
    """The arguments by name, and the product in float64."""
    a, scale_a, each_a = operand(recipes[0], form[0], M, form == (2, 2), device)
    w, scale_b, each_b = operand(recipes[1], form[1], N, form == (2, 2), device)
    ends = [*ENDS[:-1], {(3, 2): N, (2, 2): K}.get(form, M)]
    offs = None if form == (3, 3) else torch.tensor(ends, dtype=torch.int32, device=device)
    arguments = {"mat_a": a, "scale_a": scale_a, "scale_recipe_a": recipes[0], "offs": offs}
    arguments |= {"mat_b": w.mT, "scale_b": scale_b, "scale_recipe_b": recipes[1]}
    return arguments, ragged_reference(a.double() * each_a, (w.double() * each_b).mT, offs)


def test_the_parameters_are_torchs():
    ours, torchs = map(inspect.signature, (scaled_grouped_mm, functional.scaled_grouped_mm))
    assert list(ours.parameters) == list(torchs.parameters)


@pytest.mark.parametrize("recipes", RECIPES, ids=lambda pair: "-".join(x.name for x in pair))
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_each_recipe_in_each_form(device, recipes, form):
    arguments, expected = new_call(recipes, form, device)
    assert_same(scaled_grouped_mm(**arguments), expected.bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_torch_agrees(form):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has no such product on this GPU")
    arguments, _ = new_call(form=form, device="cuda")
    assert_same(scaled_grouped_mm(**arguments), functional.scaled_grouped_mm(**arguments))


def test_other_spellings(device):
    arguments, expected = new_call((TENSOR, SQUARE), (3, 3), device)
    expected *= 2 / arguments["scale_a"][:, None, None]
    arguments |= {"scale_a": [torch.full((1, 1), 2.0, device=device)], "scale_recipe_a": [TENSOR]}
    arguments |= {"scale_b": arguments["scale_b"][:, :3], "swizzle_b": [SwizzleType.NO_SWIZZLE]}
    bias = small_integers(N, dtype=torch.float32, device=device)
    options = {"contraction_dim": [-1, -2], "use_fast_accum": True, "output_dtype": torch.float32}
    with torch.autocast(device, torch.float16):
        assert_same(scaled_grouped_mm(**arguments, bias=bias, **options).double(), expected + bias)


def test_two_matrices_may_differ_in_their_inner_size():
    arguments, _ = new_call((GROUP, SQUARE), (2, 2))
    arguments["offs"][-1] = 128
    shorter = {"mat_a": arguments["mat_a"][:, :128], "scale_a": arguments["scale_a"][:, :1]}
    assert_same(scaled_grouped_mm(**arguments | shorter), scaled_grouped_mm(**arguments))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.others = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.others.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("recipes", RECIPES[:3], ids=lambda pair: pair[0].name)
@pytest.mark.parametrize("form", [(2, 3), (2, 2)], ids=str)
def test_nothing_is_copied_or_read_by_the_host(recipes, form):
    arguments, expected = new_call(recipes, form)
    with Recorder() as recorder:
        result = scaled_grouped_mm(**arguments)
    assert recorder.others == [torch.ops.covey.grouped_mm.default]
    assert_same(result, expected.bfloat16())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("_compile_afresh")
def test_compiled():
    compiled = torch.compile(scaled_grouped_mm, fullgraph=True, backend="aot_eager", dynamic=True)
    for recipes, form in [
        ((ROW, ROW), (2, 2)),
        ((GROUP, SQUARE), (2, 3)),
        ((GROUP, GROUP), (2, 3)),
    ]:
        arguments, expected = new_call(recipes, form)
        assert_same(compiled(**arguments, swizzle_a=SwizzleType.NO_SWIZZLE), expected.bfloat16())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scale_recipe_a": ScalingType.BlockWise1x32}, NotImplementedError, "_a is .*1x32"),
        ({"scale_recipe_b": ScalingType.BlockWise1x16}, NotImplementedError, "_b is .*1x16"),
        ({"scale_recipe_b": [ROW, TENSOR]}, NotImplementedError, "one level of scales"),
        ({"scale_recipe_a": 1}, TypeError, "scale_recipe_a must be a ScalingType, not int"),
        ({"swizzle_a": SwizzleType.SWIZZLE_32_4_4}, NotImplementedError, "swizzle_a is .*32_4_4"),
        ({"contraction_dim": (0, 1)}, NotImplementedError, r"contraction_dim is \(0, 1\)"),
        ({"mat_a": torch.ones(M, K).to(torch.float8_e5m2)}, TypeError, "mat_a has dtype .*e5m2"),
        ({"mat_b": torch.ones(K).to(E4M3)}, ValueError, "mat_b must be 2-D or 3-D, not 1-D"),
        ({"scale_a": torch.ones(M, 1)}, ValueError, r"scale_a has shape \[144, 1\], .* \[144\]"),
        ({"scale_b": torch.ones(N)}, ValueError, r"scale_b .* needs \[3, 160\]"),
        ({"scale_a": torch.ones(M).double()}, TypeError, r"a\.scales has dtype torch\.float64"),
        ({"scale_a": 1.0}, TypeError, r"scale_a must be a torch\.Tensor"),
        ({"scale_a": torch.ones(M).requires_grad_()}, ValueError, "requires a gradient"),
        ({"offs": None}, ValueError, "offs is needed"),
        ({"offs": None, "mat_b": torch.ones(K, N).to(E4M3)}, ValueError, "offs must be a 1-D"),
    ],
)
def test_refusals(change, error, message):
    call = partial(scaled_grouped_mm, **new_call()[0])
    with pytest.raises(error, match=message):
        call(**change)
