"""covey.compat.flash_attn_varlen_func."""

import pytest
import torch

from attention_checks import as_lists, packed_operands, plain_attention
from covey.compat import flash_attn_varlen_func


@pytest.mark.parametrize(
    ("positional", "meaning"),
    [
        ((), {}),
        ((0.0, 0.3, True), {"scale": 0.3, "causal": True}),
        ((0, None, 1, (-1, -1), 0, None, 1), {"causal": True}),
        ((0, None, 0), {}),
        (
            (0.0, None, False, (3, 1), 2.0, None, True, False, None),
            {"window": (3, 1), "softcap": 2},
        ),
        ((0.0, None, False, torch.tensor([3, 1])), {"window": (3, 1)}),
        ((0.0, None, False, tuple(torch.tensor([-4, 1]))), {"window": (-1, 1)}),
        ((0.0, None, False, (2, -7), -1.5), {"window": (2, -1)}),
    ],
)
def test_results_and_gradients_in_its_argument_order(device, positional, meaning):
    operands = packed_operands([5, 1, 20], [9, 4, 20], device=device, dtype=torch.float64)
    leaves = [x.requires_grad_() for x in operands[:3]]
    out = flash_attn_varlen_func(*operands, 20, 20, *positional)
    members = zip(*as_lists(*operands), strict=True)
    right = torch.cat([plain_attention(*each, **meaning)[0] for each in members])
    torch.testing.assert_close(out, right)
    d_out = torch.randn_like(out)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves, d_out) for x in (out, right)))


@pytest.mark.usefixtures("_compile_afresh")
def test_compiles_whole(device):
    operands = packed_operands([5, 20], [9, 20], device=device, dtype=torch.float64)
    compiled = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    for left in (3, 5, -2):
        out = compiled(*operands, 20, 20, window_size=(left, -7), softcap=-1.0)
        members = zip(*as_lists(*operands), strict=True)
        right = [plain_attention(*each, window=(max(left, -1), -1))[0] for each in members]
        torch.testing.assert_close(out, torch.cat(right))


@pytest.mark.parametrize(
    "window", [3, (-2.5, 1), torch.tensor([1.0, 2.0]), torch.tensor([1, 2, 3])]
)
def test_a_window_that_is_no_pair_of_integers(window):
    with pytest.raises((TypeError, ValueError), match="window"):
        flash_attn_varlen_func(*packed_operands([3]), 3, 3, window_size=window)


def test_flash_attention_3s_order_is_refused():
    """Its scale would be taken for `causal`."""
    with pytest.raises(TypeError, match="FlashAttention-3"):
        flash_attn_varlen_func(*packed_operands([3]), 3, 3, None, None, 0.1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dropout_p", 0.1),
        ("alibi_slopes", torch.ones(4)),
        ("return_attn_probs", True),
        ("block_table", torch.zeros(1, 1, dtype=torch.int32)),
    ],
)
def test_refuses_by_name(name, value):
    with pytest.raises(NotImplementedError, match=name):
        flash_attn_varlen_func(*packed_operands([3]), 3, 3, **{name: value})
