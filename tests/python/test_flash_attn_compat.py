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
