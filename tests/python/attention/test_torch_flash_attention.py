"""covey behind torch's own flash attention. The CPU gets the same overrides, for tests alone."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention
from torch.nn.attention.varlen import varlen_attn
from torch.profiler import ProfilerActivity, profile

import covey
import covey.ops
from attention_checks import packed_operands
from covey._torch.attention.flash import (
    Activation,
    flash_attention_backward,
    flash_attention_forward,
)
from training_checks import assert_same

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")


@pytest.fixture
def _active(device):
    activation = Activation(device.upper())
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    activation.remove()


active = pytest.mark.usefixtures("_active")


def leaves(device, order=(0, 1, 2, 3), queries=9):
    """[batch, heads, tokens, dim], with the sides in that order in memory."""
    where = {"dtype": torch.bfloat16, "device": device}
    shapes = (2, 4, queries, 64), (2, 2, 70, 64), (2, 2, 70, 64)
    return [torch.empty_permuted(x, order, **where).normal_().requires_grad_() for x in shapes]


def trained(function, inputs):
    torch.manual_seed(1)
    out = function(*inputs)
    d_out = torch.arange(out.numel(), device=out.device).view(out.shape) % 5 - 2
    return out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], d_out.to(out))


@active
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_the_operator_behind_sdpa(device, order, dropout):
    def torchs(*inputs):
        return aten._scaled_dot_product_flash_attention(*inputs, dropout, True, scale=0.2)[0]

    def coveys(*inputs):
        return covey.batched_attention(
            *inputs, causal=True, scale=0.2, dropout=dropout, heads_first=True
        )

    inputs = leaves(device, order)
    found = trained(torchs, inputs)
    assert_same(found, trained(coveys, inputs))
    assert [x.dim_order() for x in found] == [order] * 4


@active
def test_the_operator_on_tokens_before_heads(device):
    def torchs(*inputs):
        window = {"window_size_left": 20, "window_size_right": 3}
        return aten._flash_attention_forward(
            *inputs, None, None, 9, 70, 0.3, False, False, **window
        )[0]

    def coveys(*inputs):
        return covey.batched_attention(*inputs, window=(20, 3), dropout=0.3)

    inputs = [x.transpose(1, 2) for x in leaves(device)]
    assert_same(trained(torchs, inputs), trained(coveys, inputs))


@active
def test_varlen_attn(device):
    q, k, v, *cu = packed_operands([5, 70], heads=(2, 2), dims=(64, 64), device=device)
    inputs = [x.half().requires_grad_() for x in (q, k, v)]
    found = trained(lambda *x: varlen_attn(*x, *cu, 70, 70), inputs)
    assert_same(found, trained(lambda *x: covey.varlen_attention(*x, *cu), inputs))


@active
def test_results_are_what_compiled_code_expects(device):
    def described(results):
        return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in results]

    inputs = [x.detach()[..., :32] for x in leaves(device, (0, 2, 1, 3))]
    real, expected = (
        described(aten._scaled_dot_product_flash_attention(*(x.to(where) for x in inputs), 0.5))
        for where in (device, "meta")
    )
    assert real == expected


@active
def test_what_torch_cannot_differentiate_or_covey_give(device):
    q, k, v, *cu = packed_operands([5, 7], dtype=torch.float16, device=device)
    arguments = q.requires_grad_(), k, v, *cu, 7, 7, 0.0, False
    extras = {"alibi_slopes": torch.rand(4, device=device), "seqused_k": cu[1].diff() - 2}
    with torch.no_grad():
        out = aten._flash_attention_forward(*arguments, False, **extras)[0]
        assert_same(out, covey.varlen_attention(q, k, v, *cu, **extras))
    with pytest.raises(NotImplementedError, match="neither seqused_k nor alibi_slopes"):
        aten._flash_attention_forward(*arguments, False, **extras)
    with pytest.raises(NotImplementedError, match="return_debug_mask"):
        aten._flash_attention_forward(*arguments, True)


def test_the_arguments_of_later_releases(device):
    inputs = [x.transpose(1, 2) for x in leaves(device)]
    sizes = None, None, 9, 70, 0.0, False
    results = covey.batched_attention(*inputs, return_lse=True)
    d_out, d_lse = (torch.randn_like(x) for x in results)
    found = flash_attention_backward(
        d_out, *inputs, *results, *sizes, None, None, grad_logsumexp=d_lse
    )
    assert_same(found, torch.autograd.grad(results, inputs, (d_out, d_lse)))
    for name in "block_table", "num_splits":
        with pytest.raises(NotImplementedError, match=name):
            flash_attention_forward(*inputs, *sizes, False, **{name: 1})


def test_activating_and_restoring():
    def state():
        kernels = torch._C._dispatch_dump("aten::_flash_attention_backward")
        return kernels.count("CUDA"), torch._C._get_sdp_priority_order()

    attention.activate_flash_attention_impl("covey")
    attention.restore_flash_attention_impl()
    settled = state()[1]
    torch._C._set_sdp_priority_order(settled[::-1])
    before = state()
    attention.activate_flash_attention_impl("covey")
    during = state()
    attention.restore_flash_attention_impl()
    after = state()
    torch._C._set_sdp_priority_order(settled)
    assert during[0] > before[0]
    assert during[1][0] == int(attention.SDPBackend.FLASH_ATTENTION) != before[1][0]
    assert after == before


@pytest.mark.gpu
@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("compiles", [False, True])
def test_torchs_sdpa_runs_covey_until_it_is_restored(dropout, compiles):
    def with_function(sdpa):
        return lambda *inputs: sdpa(*inputs, None, dropout, True, enable_gqa=True)

    def others_kernels():
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            found = trained(torchs, inputs)
            torch.cuda.synchronize()
        names = " ".join(event.name for event in profiler.events())
        return found, [word for word in ("cudnn", "pytorch_flash", "fmha") if word in names]

    inputs = leaves("cuda", (0, 2, 1, 3), queries=70)
    torchs = with_function(F.scaled_dot_product_attention)
    torchs = torch.compile(torchs, fullgraph=True) if compiles else torchs
    attention.activate_flash_attention_impl("covey")
    try:
        found, others = others_kernels()
    finally:
        attention.restore_flash_attention_impl()
    assert others == []
    expected = trained(with_function(covey.scaled_dot_product_attention), inputs)
    torch.testing.assert_close(found, expected)
    assert others_kernels()[1] != []
