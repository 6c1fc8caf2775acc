"""covey.route against a stable sort."""

import numpy as np
import pytest
import torch

import covey
from experts_checks import assert_routing, assert_same_bits, poisoned_memory
from gemm_checks import integers


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_sizes(device, dtype):
    shapes = [(0, 2), (3, 0), (1, 1), (1, 8), (77,), (512, 8), (4097,), (9000, 3)]
    for shape in shapes:
        for experts in (0, 1, 5, 300):
            index = torch.randint(-1, experts + 1, shape, dtype=dtype, device=device)
            with poisoned_memory():
                routing = covey.route(index, experts)
            assert_routing(routing, index, experts)


def test_the_most_experts(device):
    index = torch.randint(2**16, (5000,), device=device)
    index[::50], index[1::50] = -1, 2**16
    assert_routing(covey.route(index, 2**16), index, 2**16)


def test_any_strides(device):
    index = torch.randint(6, (50, 7), device=device)
    for view in (index.T, index[3::2, 1:4], index[:, 2], index[:1].expand(9, -1)):
        assert_routing(covey.route(view, 5), view, 5)


def test_offsets_go_straight_into_grouped_mm(device):
    x, adapters = integers(20, 8, device=device), integers(3, 8, 4, device=device)
    chosen = torch.randint(4, (20,), device=device)
    routing = covey.route(chosen, 3)
    y = covey.grouped_mm(x[routing.order], adapters, routing.offsets)[routing.rows]
    with_none = torch.cat([adapters, torch.zeros_like(adapters[:1])])
    assert_same_bits(y, (x[:, :, None] * with_none[chosen]).sum(1))


def test_under_autocast_and_on_meta():
    index = torch.randint(4, (5, 2))
    with torch.autocast("cpu"):
        assert_routing(covey.route(index, 4), index, 4)
    assert [x.shape for x in covey.route(index.to("meta"), 4)] == [(4,), (10,), (10,)]


def test_numpy_arrays():
    index = torch.randint(4, (9, 2))
    routing = covey.route(index.numpy().astype(">i4")[::-1], np.int64(3))
    assert_routing([torch.from_numpy(vector) for vector in routing], index.flip(0), 3)


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("shape", "dtype", "experts", "kind", "message"),
    [
        ((), torch.int64, 2, ValueError, "top_k_index must be .* not 0-D"),
        ((2, 2, 2), torch.int64, 2, ValueError, "top_k_index must be .* not 3-D"),
        ((2**15, 2**15), torch.int64, 2, ValueError, "over the limit of 536870912"),
        ((3,), torch.uint8, 2, TypeError, "top_k_index has dtype torch.uint8"),
        ((3,), torch.int64, -1, ValueError, "experts is -1; it must be 0 to 65536"),
        ((3,), torch.int64, 2**70, ValueError, "it must be 0 to 65536"),
        ((3,), torch.int64, 2.0, TypeError, "experts must be an int, not float"),
        ((3,), torch.int64, torch.tensor(2), TypeError, "experts must be an int, not Tensor"),
    ],
)
def test_refusals(where, shape, dtype, experts, kind, message):
    with pytest.raises(kind, match=message):
        covey.route(torch.zeros((), dtype=dtype, device=where).expand(shape), experts)
