"""NaN in rows that take no part must change no other result, with any of the scores' options."""

import pytest
import torch

import covey

each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def assert_nan_changes_nothing(attend, tensors, spoiled):
    """The tensors are d_out and then the leaves. `spoiled` has an index or None for each."""

    def results(filler):
        d_out, *leaves = copies = [x.clone() for x in tensors]
        for x, index in zip(copies, spoiled, strict=True):
            if index is not None:
                x[index] = filler
        torch.manual_seed(1)
        out = attend(*(x.requires_grad_() for x in leaves))
        return out, *torch.autograd.grad(out, leaves, d_out)

    for with_nan, with_zeros in zip(results(torch.nan), results(0), strict=True):
        assert with_zeros.any()
        assert torch.equal(with_nan, with_zeros)


@each_dtype
def test_queries_in_no_sequence_stay_out_of_the_sinks_gradient(device, dtype):
    tensors = [*torch.randn(4, 12, 2, 8, dtype=dtype, device=device), torch.randn(2, device=device)]
    cu = torch.tensor([0, 4, 9], device=device)
    assert_nan_changes_nothing(
        lambda q, k, v, sinks: covey.varlen_attention(q, k, v, cu, cu, sinks=sinks),
        tensors,
        [slice(9, None)] * 4 + [None],
    )


@each_dtype
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_left_padding_stays_out_of_a_causal_batchs_gradients(device, dtype, dropout):
    tensors = [*torch.randn(4, 1, 200, 2, 64, dtype=dtype, device=device)]
    options = {"causal": True, "key_mask": torch.arange(200, device=device)[None] >= 10}
    assert_nan_changes_nothing(
        lambda q, k, v, sinks: covey.batched_attention(
            q, k, v, sinks=sinks, dropout=dropout, **options
        ),
        [*tensors, torch.randn(2, device=device)],
        [(0, slice(10))] * 4 + [None],
    )


@each_dtype
@pytest.mark.parametrize("option", ["alibi_slopes", "dropout"])
def test_keys_behind_the_window_stay_out(device, dtype, option):
    tensors = [torch.randn(1, n, 2, 64, dtype=dtype, device=device) for n in (1, 1, 1000, 1000)]
    options = {option: 0.25 if option == "dropout" else torch.rand(2, device=device) / 100}
    assert_nan_changes_nothing(
        lambda q, k, v: covey.batched_attention(q, k, v, causal=True, window=(100, 0), **options),
        tensors,
        [None, None, (0, slice(899)), (0, slice(899))],
    )
