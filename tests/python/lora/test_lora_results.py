"""covey.lora's values and gradients, on each device."""

import math

import numpy as np
import pytest
import torch

import covey
from gemm_checks import DTYPES, LAYOUTS, assert_surroundings_untouched, integers, lay_out
from lora_checks import (
    assert_same,
    assert_trains_like_a_loop,
    bits_of,
    by_loop,
    new_batch,
    training_step,
)

# On a GPU the first goes token by token, and the second in tiles if it has 16 bits.
FEW, MANY = {"tokens": 9, "k": 64}, {"tokens": 2500, "k": 4096}
SIZES = pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])


@pytest.fixture
def where(device):
    return {"dtype": torch.bfloat16, "device": device}


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients(device, dtype):
    assert_trains_like_a_loop(new_batch(40, 5, 72, 40, 12, dtype, device))


@SIZES
def test_without_adapters_out_keeps_its_bits(where, sizes):
    x, index, a, b = new_batch(**sizes, **where)
    out = torch.randint(2**16, (len(x), 24), device=x.device).short().view(x.dtype)
    before, unused = bits_of(out).clone(), (x.fill_(math.nan), index.fill_(-1), a, b)
    assert covey.lora(*unused, out=out) is out
    assert_same(bits_of(out), before)
    assert_same(bits_of(covey.lora(*unused, out=out.requires_grad_().clone()).detach()), before)
    assert not bits_of(covey.lora(*unused)).any()


@SIZES
def test_an_idle_adapter_may_hold_anything(where, sizes):
    batch = new_batch(**sizes, **where)
    batch.index[batch.index == 1] = 2
    batch.a[1] = batch.b[1] = batch.x[batch.index == -1] = math.nan
    out, d_x, d_a, d_b = training_step(batch)
    assert_same(out, by_loop(*batch, scale=0.5))
    assert all(x.isfinite().all() for x in (d_x, d_a, d_b))
    assert not any(x.any() for x in (d_x[batch.index == -1], d_a[1], d_b[1]))


@SIZES
@pytest.mark.parametrize("first", [3, 8])
@pytest.mark.parametrize("rank", [1, 12, 320])
def test_odd_ranks_into_a_column_slice(where, sizes, rank, first):
    batch = new_batch(**sizes, n=136, rank=rank, **where)
    whole, columns = integers(len(batch.x), 152, **where), slice(first, first + 136)
    expected = whole.clone()
    expected[:, columns] = by_loop(*batch, scale=2.0, out=whole[:, columns])
    covey.lora(*batch, scale=2.0, out=whole[:, columns])
    assert_same(whole, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(where, layout):
    x, index, a, b = new_batch(**where)
    out = lay_out(integers(len(x), 24, **where), layout, x.device)
    expected = by_loop(x, index, a, b, out=out)
    x, index = lay_out(x, layout, x.device), index.int().repeat_interleave(2)[::2]
    assert_same(covey.lora(x, index, a.mT.contiguous().mT, b.mT.contiguous().mT, out=out), expected)
    assert_surroundings_untouched(out)


@pytest.mark.parametrize("side", ["tokens", "adapters", "k", "n", "rank"])
def test_an_empty_side(where, side):
    batch = new_batch(**{side: 0}, **where)
    out, *gradients = training_step(batch)
    assert_same(out, torch.zeros(len(batch.x), batch.b.shape[1], **where))
    assert_same(gradients, [torch.zeros_like(x) for x in batch.floats()])


def test_a_scale_of_zero_ignores_the_tokens_and_adapters(where):
    batch = new_batch(**where)
    for x in batch.floats():
        x.fill_(math.nan)
    results = training_step(batch, lambda *tensors, **_: covey.lora(*tensors, scale=0))
    assert not any(x.any() for x in results)


@SIZES
def test_an_infinity_stays_one_and_in_its_token(where, sizes):
    x, index, a, b = new_batch(**sizes, n=8192, rank=1, **where)
    x[0, 0], index[0], a[0, 0, 0], b[0] = math.inf, 0, 1, 1
    out = covey.lora(x, index, a, b)
    assert out[0].isposinf().all()
    assert out[1:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_long_sum_stays_exact(device, dtype):
    length, where = 2**24, {"dtype": dtype, "device": device}
    x = torch.full((1, 1), 1 + 2**-7, **where).expand(1, length)
    a, b = torch.ones(2, 1, 1, 1, **where)
    found = covey.lora(
        x, torch.zeros(1, dtype=torch.int32, device=device), a.expand(1, 1, length), b
    )
    assert found.item() == length * (1 + 2**-7)


def test_only_the_needed_gradients_and_in_their_leaves_layouts(where):
    batch = new_batch(**where)
    batch = batch._replace(b=batch.b.mT.contiguous().mT)
    for at, wanted in enumerate(training_step(batch, by_loop)[1:]):

        def frozen(x, index, a, b, kept=at, **options):
            x, a, b = (y if i == kept else y.detach() for i, y in enumerate((x, a, b)))
            return covey.lora(x, index, a, b, **options)

        found = training_step(batch, frozen)[1 + at]
        assert_same(found, wanted)
        assert found.stride() == batch.floats()[at].stride()


def test_autograd_sees_the_write_to_out():
    batch, leaf = new_batch(), torch.ones(9, 24, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        covey.lora(*batch, out=leaf)
    saved = leaf.exp()
    with torch.no_grad():
        covey.lora(*batch, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_there_is_no_second_derivative():
    batch = new_batch().trainable()
    (d_x,) = torch.autograd.grad(covey.lora(*batch).square().sum(), batch.x, create_graph=True)
    with pytest.raises(NotImplementedError, match="LoRA has no second derivative"):
        d_x.sum().backward()


@pytest.mark.parametrize("trains", [False, True])
def test_autocast(device, trains):
    """A float32 out stays one, and so its adapters are not cast."""
    batch = new_batch(device=device)
    batch = batch.trainable() if trains else batch
    base = integers(9, 24, device=device)
    with torch.autocast(device, torch.bfloat16):
        found = [covey.lora(*batch, out=out) for out in (None, base.bfloat16(), base.clone())]
    added = by_loop(*batch, out=base)
    assert_same(found, [by_loop(*batch).bfloat16(), added.bfloat16(), added])
    assert [x.requires_grad for x in found] == [trains] * 3


def test_numpy_arrays():
    batch, out = new_batch(), np.ones((9, 24), np.float32)
    arrays = [x.numpy() for x in batch]
    assert covey.lora(*arrays, out=out) is out
    assert np.array_equal(out - 1, covey.lora(*arrays))
    assert np.array_equal(out - 1, by_loop(*batch).numpy())
