"""covey.compat.flash_attn_func and flash_attn_varlen_func."""

import pytest
import torch

import covey
from attention_checks import as_lists, offsets, packed_operands, plain_attention
from covey.compat import flash_attn_func, flash_attn_varlen_func
from score_checks import assert_trains_like_plain_torch, batch
from training_checks import assert_same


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


def unpadded(q, k, v, *options):
    cu = [offsets([x.shape[1]] * len(x), device=x.device) for x in (q, k)]
    out, lse, mask = flash_attn_varlen_func(
        *(x.flatten(0, 1) for x in (q, k, v)), *cu, 0, 0, *options
    )
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1), mask


@pytest.mark.parametrize("function", [flash_attn_func, unpadded])
@pytest.mark.parametrize("slopes", [(4,), (2, 4)])
def test_alibi_and_the_three_results(device, function, slopes):
    def in_its_order(q, k, v, alibi_slopes, **_):
        window = torch.tensor([3, -2])
        out, lse, mask = function(q, k, v, 0.0, 0.3, 1, window, 2.0, alibi_slopes, False, True)
        assert (mask.shape, mask.dtype) == ((0,), q.dtype)
        return out, lse

    call = batch(dtype=torch.bfloat16, device=device)
    call |= {"scale": 0.3, "causal": True, "window": (3, -1), "softcap": 2.0}
    assert_trains_like_plain_torch(
        in_its_order, call | {"alibi_slopes": torch.rand(slopes, device=device)}
    )


def test_dropout(device):
    q, k, v = batch(1, device=device).values()
    cu = offsets([5], device=device), offsets([7], device=device)
    outs = []
    for attend in (
        lambda: covey.batched_attention(q, k, v, dropout=0.5),
        lambda: flash_attn_func(q, k, v, 0.5),
        lambda: flash_attn_varlen_func(q[0], k[0], v[0], *cu, 5, 7, 0.5)[None],
    ):
        torch.manual_seed(1)
        outs.append(attend())
    torch.testing.assert_close(outs[1:], outs[:1] * 2)


@pytest.mark.usefixtures("_compile_afresh")
def test_a_batch_compiles_whole():
    compiled = torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager")
    call = batch() | {"causal": True, "alibi_slopes": torch.rand(4), "return_attn_probs": True}
    assert_same(compiled(**call), flash_attn_func(**call))


@pytest.mark.parametrize("function", [flash_attn_func, unpadded])
def test_dropouts_mask_is_refused(function):
    with pytest.raises(
        NotImplementedError, match=r"return_attn_probs is set and dropout_p is 0\.1"
    ):
        function(*batch().values(), 0.1, None, False, (-1, -1), 0.0, None, False, True)


def paged_call(device="cpu"):
    """Two sequences, of 6 and 3 keys, in pages of 4. What they do not use holds NaN."""
    q, k, v, cu_q, cu_k = packed_operands([2, 3], [6, 3], device=device)
    k_pages, v_pages = (x.new_full((5, 4, 2, 16), torch.nan) for x in (k, v))
    for pages, x in (k_pages, k), (v_pages, v):
        pages[3], pages[1, :2], pages[2, :3] = x[:4], x[4:6], x[6:]
    table = torch.tensor([[3, 1, 0], [2, -1, 99]], dtype=torch.int32, device=device)
    call = {"q": q, "k": k_pages, "v": v_pages, "cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
    call |= {"max_seqlen_q": 3, "max_seqlen_k": 6, "causal": True, "block_table": table}
    return call, covey.varlen_attention(q, k, v, cu_q, cu_k, causal=True)


def test_block_table(device):
    call, right = paged_call(device)
    torch.testing.assert_close(flash_attn_varlen_func(**call), right)
