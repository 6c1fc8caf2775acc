"""Bad offsets and indices. The CPU refuses them at once; a GPU gives NaN, and raises later."""

import pytest
import torch

import covey
from attention_checks import packed_operands
from attention_gradient_checks import as_leaves
from experts_checks import assert_routing, new_layer
from launch_checks import capture
from ragged_checks import bias_shapes, ends, ones, ragged_operands, whole_shape

each_cut = pytest.mark.parametrize("form", ["m", "n", "k"])
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def assert_reported_once(message):
    with pytest.raises(ValueError, match=message):
        covey.check_errors()
    covey.check_errors()


def replayed_with(work, indices, bad):
    """work()'s results once `indices` hold `bad`. In a graph, no call between steps can raise."""
    graph, results = capture(work)
    graph.replay()
    assert not any(x.isnan().any() for x in results)
    indices.copy_(torch.tensor(bad))
    graph.replay()
    return results


@each_cut
@pytest.mark.parametrize("side", [16, 1024])
@pytest.mark.parametrize(
    ("bad", "first"),
    [([6, 2, 4], 1), ([-1, 8, 12], 0), ([4, 8, 13], 2), ([4, 2**32 + 8, 12], 1)],
    ids=["counts", "negative", "past the end", "past 32 bits"],
)
def test_bad_offsets_of_a_product(device, form, side, bad, first):
    a, b, offs = ragged_operands(form, [4, 4, 4], side, dtype=torch.bfloat16, device=device)
    out, offs = covey.grouped_mm(a, b, offs).fill_(3), torch.tensor(bad, device=device)
    for accumulate in (True, False):
        if device == "cpu":
            with pytest.raises(ValueError, match=rf"^offs\[{first}\]"):
                covey.grouped_mm(a, b, offs, out=out, accumulate=accumulate)
        else:
            covey.grouped_mm(a, b, offs, out=out, accumulate=accumulate)
            assert_reported_once(rf"^offs\[{first}\] of an earlier ragged product")
        assert out.eq(3).all() if accumulate or device == "cpu" else out.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["m", "n"])
def test_bad_offsets_reach_every_gradient_of_a_product(form):
    a, b, good = ragged_operands(form, [6, 2, 4], device="cuda")
    for shape in bias_shapes(*whole_shape(a, b, good)):
        offs, inputs = good.clone(), as_leaves((a, b, a.new_ones(shape)))

        def work(offs=offs, inputs=inputs):
            d = covey.grouped_mm(*inputs[:2], offs, inputs[2])
            return [d.detach(), *torch.autograd.grad(d, inputs, torch.ones_like(d))]

        assert all(x.isnan().all() for x in replayed_with(work, offs, [6, 2, 4])), shape
        assert_reported_once(r"^offs\[1\]")


@each_dtype
@pytest.mark.parametrize(
    ("name", "bad", "first"),
    [
        ("cu_q", (-3, 4, 8, 12), 0),
        ("cu_q", (0, 9, 2, 12), 2),
        ("cu_k", (0, 4, 2**31 - 1, 12), 2),
        ("cu_k", (0, 4, 8, 13), 3),
        ("seqused_k", (2, 5, 1), 1),
        ("seqused_k", (2, 4, -1), 2),
    ],
)
def test_bad_offsets_of_attention(device, dtype, name, bad, first):
    *inputs, cu_q, cu_k = packed_operands([4, 4, 4], dims=(64, 64), dtype=dtype, device=device)
    cuts = {"cu_q": cu_q, "cu_k": cu_k, "seqused_k": ends(2, 4, 1, device=device)}
    if device == "cpu":
        out = torch.zeros_like(inputs[0])
        with pytest.raises(ValueError, match=rf"^{name}\[{first}\]"):
            covey.varlen_attention(*inputs, **cuts | {name: ends(*bad, device=device)}, out=out)
        assert not out.any()
        return
    results = replayed_with(lambda: attention_step(inputs, cuts), cuts[name], bad)
    assert all(x.isnan().all() for x in results)
    assert_reported_once(rf"^{name}\[{first}\] of an earlier packed attention")


def attention_step(inputs, cuts):
    inputs = as_leaves(inputs)
    out, lse = covey.varlen_attention(*inputs, **cuts, return_lse=True)
    return [out.detach(), lse.detach(), *torch.autograd.grad(out, inputs, torch.ones_like(out))]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "keys", "dim"),
    [([1], [4000], 128), ([300], [4000], 128), ([70, 90], [200, 300], 256), ([3] * 600, None, 64)],
    ids=["blocks share keys", "d_q summed in scratch", "two pieces", "many sequences"],
)
def test_the_last_offset_of_attention_spoils_all(queries, keys, dim):
    where = {"dtype": torch.float16, "device": "cuda"}
    *inputs, cu_q, cu_k = packed_operands(queries, keys, dims=(dim, dim), **where)
    cuts, bad = {"cu_q": cu_q, "cu_k": cu_k}, cu_k.tolist()
    bad[-1] += 1
    results = replayed_with(lambda: attention_step(inputs, cuts), cu_k, bad)
    assert all(x.isnan().all() for x in results)
    assert_reported_once(rf"^cu_k\[{len(queries)}\]")


@pytest.mark.parametrize("bad", [5, -2, 2**32 + 1])
@pytest.mark.parametrize(("choices", "experts"), [(3, 4), (9000, 4), (9000, 600)])
def test_a_bad_index_of_a_routing(device, bad, choices, experts):
    index = torch.randint(experts, (choices,), device=device)
    index[-1] = bad + (experts - 4) * (bad > 0)
    if device == "cpu":
        with pytest.raises(ValueError, match=f"choice {choices - 1} .* index {index[-1]};"):
            covey.route(index, experts)
        return
    routing = covey.route(index, experts)
    assert_reported_once(f"choice {choices - 1} of an earlier routing")
    assert routing.offsets.eq(-1).all()
    index[-1] = -1
    assert_routing(routing._replace(offsets=covey.route(index, experts).offsets), index, experts)


@pytest.mark.gpu
def test_the_first_fault_is_the_one_reported():
    index, x = torch.tensor([0, 1, 1], device="cuda"), ones(3, 8, device="cuda")

    def work():
        return [covey.grouped_mm(x, ones(2, 8, 8, device="cuda"), covey.route(index, 2).offsets)]

    assert replayed_with(work, index, [0, 7, 1])[0].isnan().all()
    assert_reported_once("choice 1 of an earlier routing")


def calls_on(device):
    x, offs = ones(4, 8, device=device), ends(0, 4, device=device)
    heads, layer = x[:, None], new_layer(device=device)
    trained = x.clone().requires_grad_()
    loss = covey.grouped_mm(trained, x.T[None], offs[1:]).sum()
    return {
        "gemm": lambda: covey.gemm([x], [x.T]),
        "plan": covey.plan([x], [x.T]).run,
        "table": lambda: covey.gemm_table(covey.new_table(1, device=device), dtype=x.dtype),
        "grouped_mm": lambda: covey.grouped_mm(x, x.T[None], offs[1:]),
        "operator": lambda: torch.ops.covey.route(offs, 4),
        "backward": lambda: loss.backward(retain_graph=True),
        "attention": lambda: covey.attention([heads], [heads], [heads]),
        "varlen_attention": lambda: covey.varlen_attention(heads, heads, heads, offs, offs),
        "experts": layer.run,
        "training": layer.trainable().run,
        "route": lambda: covey.route(offs, 4),
    }


def leave_a_fault(device):
    """Returns its message. Only a table's record is reported late on the CPU too."""
    if device == "cpu":
        table = covey.new_table(2, device=device)
        covey.table_fields(table).m[1] = -1
        covey.gemm_table(table, dtype=torch.float32)
        return "^problem 1 of an earlier table"
    a, b, _ = ragged_operands("m", [6, 2, 4], device=device)
    assert covey.grouped_mm(a, b, ends(6, 2, 4, device=device)).isnan().all()
    return r"^offs\[1\] of an earlier ragged product"


def test_the_next_call_raises_once(device):
    for name, call in calls_on(device).items():
        message = leave_a_fault(device)
        assert covey.explain([ones(4, 4, device=device)], [ones(4, 4, device=device)]), name
        with pytest.raises(ValueError, match=f"{message} .* did nothing"):
            call()
        call()
    covey.check_errors()
