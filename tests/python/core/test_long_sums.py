"""However long a sum is, its error against f64 stays within 10 times that of torch's own call.

The terms have one sign, so that rounding errors add up, and are often equal, so that they all round
the same way.
"""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import covey
from table_checks import blank_outputs, table_of

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
MILLION = 10**6
SLICE = 1 << 16  # Terms that a reference widens at once.


def error_of(got, exact):
    """The greatest, relative to the largest exact element."""
    return float((got.detach().double() - exact).abs().max() / exact.abs().max())


def assert_as_exact_as_torch(got, torchs, exact):
    """torch may be lucky, or drift itself, so its error counts only within limits."""
    last_place = torch.finfo(got.dtype).eps
    least, most = (1, 8) if got.itemsize == 2 else (10, 1024)
    allowed = min(max(10 * error_of(torchs, exact), least * last_place), most * last_place)
    assert error_of(got, exact) <= allowed


def product_in_f64(a, b):
    pairs = zip(a.split(SLICE, 1), b.split(SLICE), strict=True)
    return torch.stack([x.double() @ y.double() for x, y in pairs]).sum(0)


def torchs_product(a, b, out_dtype):
    if a.is_cuda and out_dtype != a.dtype:
        return torch.mm(a, b, out_dtype=out_dtype)
    return a.to(out_dtype) @ b.to(out_dtype)


def assert_product(d, a, b):
    assert_as_exact_as_torch(d, torchs_product(a, b, d.dtype), product_in_f64(a, b))


def from_list(a, b, out_dtype):
    return covey.gemm([a], [b], out_dtype=out_dtype)[0]


def from_plan(a, b, out_dtype):
    return covey.plan([a], [b], out_dtype=out_dtype).run()[0]


def from_table(a, b, out_dtype):
    out = blank_outputs([a], [b], out_dtype)
    covey.gemm_table(table_of([a], [b], out), dtype=a.dtype, out_dtype=out_dtype)
    return out[0]


def from_ragged_cut(a, b, out_dtype):
    offs = torch.tensor([0, len(b)], dtype=torch.int32, device=a.device)
    return covey.grouped_mm(a, b, offs, out_dtype=out_dtype)[1]


each_source = pytest.mark.parametrize("source", [from_list, from_plan, from_table, from_ragged_cut])


@each_source
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_sum_of_ones_passes_two_to_the_24(device, source, dtype):
    ones = torch.ones(1, 20 * MILLION, dtype=dtype, device=device)
    assert source(ones, ones.mT, F32).item() == 20 * MILLION
    assert source(ones, ones.new_ones(20 * MILLION, 2), F32).tolist() == [[20 * MILLION] * 2]


@pytest.fixture(scope="module", params=[F16, BF16, F32], ids=str)
def gram(request, device):
    """A million uniform rows, then torch's Gram matrix of them and the exact one."""
    generator = torch.Generator(device).manual_seed(0)
    x = torch.rand(MILLION, 24, generator=generator, device=device).to(request.param)
    return x, torchs_product(x.mT, x, F32), product_in_f64(x.mT, x)


@each_source
def test_a_gram_matrix_is_exact_and_repeats(gram, source):
    x, torchs, exact = gram
    d = source(x.mT, x, F32)
    assert_as_exact_as_torch(d, torchs, exact)
    assert torch.equal(source(x.mT, x, F32), d)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 5), (8, 3), (20, 1), (2, 20), (12, 10)])
def test_equal_terms_in_each_layout(device, m, n, layout):
    def full(rows, cols, value, major):
        shape = (rows, cols) if major == "n" else (cols, rows)
        x = torch.full(shape, value, device=device)
        return x if major == "n" else x.mT

    k = MILLION // 2 + 1
    a, b = full(m, k, 0.1, layout[0]), full(k, n, 0.7, layout[1])
    exact = torch.full((m, n), a[0, 0].item() * b[0, 0].item() * k, dtype=F64, device=device)
    assert_as_exact_as_torch(from_list(a, b, F32), a @ b, exact)


@pytest.mark.parametrize("side", [1, 12])
def test_f64_sums_in_levels_too(device, side):
    k = 1 << 20  # So the exact sum is a double.
    a = torch.full((side, k), 0.1, dtype=F64, device=device)
    b = a.new_ones(k, side)
    assert_as_exact_as_torch(from_list(a, b, F64), a @ b, a.new_full((side, side), 0.1 * k))


@each_source
@pytest.mark.parametrize("side", [3, 16])
def test_infinities_stay_infinite(device, source, side):
    a = torch.ones(side, 200_000, device=device)
    a[0, 5] = math.inf
    a[1, 100_000] = -math.inf
    a[2] = 1e34  # The sum overflows part of the way through.
    d = source(a, a.new_ones(200_000, side), F32)
    expected = torch.tensor([math.inf, -math.inf, math.inf] + [200_000] * (side - 3))
    assert torch.equal(d.cpu(), expected[:, None].expand(side, side))


@pytest.mark.parametrize(
    ("rows", "columns"), [(MILLION, 1), (MILLION, 3), (MILLION, 40), (10 * MILLION, 3)]
)
def test_the_bias_gradient_of_a_mean(device, rows, columns):
    x, w = torch.ones(rows, 1, device=device), torch.ones(1, columns, device=device)
    bias = torch.zeros(columns, device=device, requires_grad=True)
    (got,) = torch.autograd.grad(covey.gemm([x], [w], bias=[bias])[0].mean(), bias)
    (torchs,) = torch.autograd.grad(torch.addmm(bias, x, w).mean(), bias)
    exact = torch.full((columns,), 1 / columns, dtype=F64, device=device)
    assert error_of(got, exact) <= 1e-5
    assert_as_exact_as_torch(got, torchs, exact)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_ragged_gradients_with_one_huge_group(device, dtype):
    lengths = torch.randint(1, 20, (200,))
    lengths[77] = MILLION
    offs = lengths.cumsum(0).to(device, torch.int32)
    x = torch.rand(int(lengths.sum()), 16, device=device).to(dtype)
    w = torch.ones(200, 16, 16, dtype=dtype, device=device, requires_grad=True)
    bias = torch.zeros(200, 16, dtype=dtype, device=device, requires_grad=True)
    dy = torch.full_like(x, 0.1)
    y = covey.grouped_mm(x, w, offs, bias)
    dw, dbias = torch.autograd.grad(y, (w, bias), dy, retain_graph=True)
    xs, dys = x.split(lengths.tolist()), dy.split(lengths.tolist())
    for g in (0, 76, 77, 78, 199):
        assert_product(dw[g], xs[g].mT, dys[g])
        assert_as_exact_as_torch(dbias[g], dys[g].sum(0), dys[g][0].double() * len(dys[g]))
    again = torch.autograd.grad(y, (w, bias), dy)
    assert torch.equal(again[0], dw)
    assert torch.equal(again[1], dbias)


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_an_experts_weight_and_bias_gradients(device, dtype):
    """All tokens are alike, so each gradient is that of one token, times their power of two."""
    tokens, side = 1 << 18, 16
    shapes = [(2, side, side), (2, side, side), (2, side), (2, side)]
    parameters = [torch.rand(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    up, down, up_bias, down_bias = parameters
    token, d_token = torch.rand(2, 1, side, dtype=F64, device=device).to(dtype)

    def by_covey(count):
        index = torch.ones(count, 1, dtype=torch.int64, device=device)
        options = {"gate_up_bias": up_bias, "down_bias": down_bias, "gating": "none"}
        hidden, weights = token.repeat(count, 1), token.new_ones(count, 1)
        out = covey.experts(hidden, index, weights, up, down, activation="relu", **options)
        return torch.autograd.grad(out, parameters, d_token.repeat(count, 1))

    def by_torch(count, wide):
        linear = torch.nn.functional.linear
        w1, w2, b1, b2 = (p[1].to(wide) for p in parameters)
        out = linear(linear(token.to(wide).repeat(count, 1), w1, b1).relu(), w2, b2)
        return torch.autograd.grad(out, (w1, w2, b1, b2), d_token.to(wide).repeat(count, 1))

    # torch's 16-bit products are too slow on some CPUs, and would only be less exact.
    theirs = by_torch(tokens, torch.promote_types(dtype, F32))
    for got, torchs, one in zip(by_covey(tokens), theirs, by_torch(1, F64), strict=True):
        assert not got[0].any()
        assert_as_exact_as_torch(got[1], torchs.to(dtype), one * tokens)


def by_covey(q, k, v):
    return covey.attention([q], [k], [v], deterministic=True)[0]


def by_covey_packed(q, k, v):
    cu_q, cu_k = (torch.tensor([0, len(x)], dtype=torch.int32, device=q.device) for x in (q, k))
    return covey.varlen_attention(q, k, v, cu_q, cu_k, deterministic=True)


def by_torch(q, k, v):
    out = scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)))
    return out[0].transpose(0, 1)


def by_formula(q, k, v):
    weights = (q[:, 0] @ k[:, 0].mT / math.sqrt(q.shape[-1])).softmax(-1)
    return (weights @ v[:, 0])[:, None]


def out_and_gradients(attend, inputs, d_out):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out)


@pytest.mark.parametrize("attend", [by_covey, by_covey_packed])
def test_a_mean_of_eight_million_ones_is_one(device, attend):
    q, k = torch.randn(1, 1, 8, device=device), torch.randn(8 * MILLION, 1, 8, device=device)
    v = torch.ones_like(k)
    exact = torch.ones_like(q, dtype=F64)
    assert_as_exact_as_torch(attend(q, k, v), by_torch(q, k, v), exact)


def test_scores_that_keep_rising_shrink_all_that_came_before(device):
    keys = 100_000
    q, k = torch.ones(2, 1, 8, device=device), torch.zeros(keys, 1, 8, device=device)
    k[:, 0, 0] = torch.linspace(0, 12, keys)
    v = torch.rand_like(k) + k[:, :, :1]
    (out,), (lse,) = covey.attention([q], [k], [v], return_lse=True)
    assert_as_exact_as_torch(out, by_torch(q, k, v), by_formula(q.double(), k.double(), v.double()))
    scores = k[:, 0, 0] / math.sqrt(8)
    assert_as_exact_as_torch(lse, scores.logsumexp(0), scores.double().logsumexp(0))


def test_an_infinite_value_gives_an_infinite_mean(device):
    q, k = torch.zeros(1, 1, 8, device=device), torch.zeros(100_000, 1, 8, device=device)
    v = torch.ones_like(k)
    v[7, 0, 0] = math.inf
    assert by_covey(q, k, v).flatten().tolist() == [math.inf] + [1] * 7


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(2, MILLION), (MILLION, 4)])
def test_attention_and_its_gradients(device, queries, keys, dtype):
    def rand(tokens):
        return torch.rand(tokens, 1, 8, device=device).to(dtype)

    q, k, d_out = rand(2).repeat(queries // 2, 1, 1), rand(keys), rand(1).repeat(queries, 1, 1)
    inputs = q, k, k.clone()  # Values that follow the keys keep the terms of d_q from cancelling.
    got = out_and_gradients(by_covey, inputs, d_out)
    torchs = out_and_gradients(by_torch, inputs, d_out)
    exact = out_and_gradients(by_formula, [x.double() for x in inputs], d_out.double())
    for results in zip(got, torchs, exact, strict=True):
        assert_as_exact_as_torch(*results)
    assert all(map(torch.equal, out_and_gradients(by_covey, inputs, d_out), got))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(2, 8 * MILLION), (8 * MILLION, 4)])
def test_a_long_sequence_among_many_short_ones(queries, keys):
    def rand(tokens):
        return torch.rand(tokens, 1, 8, device="cuda").to(BF16)

    def offsets(long):
        return torch.tensor([0] + [4] * 20 + [long] + [4] * 20, device="cuda").cumsum(0).int()

    cu_q, cu_k = offsets(queries), offsets(keys)
    q, d_out = rand(2).repeat(queries // 2 + 80, 1, 1), rand(1).repeat(queries + 160, 1, 1)
    v = rand(keys + 160)
    inputs = q, v - 0.5, v  # Keys around 0 keep the rounding of a short sum's result out of d_q.
    got = out_and_gradients(lambda *x: covey.varlen_attention(*x, cu_q, cu_k), inputs, d_out)
    for at in (19, 20, 21):
        rows, columns = (slice(*cu[at : at + 2].tolist()) for cu in (cu_q, cu_k))
        own = q[rows], inputs[1][columns], v[columns]
        torchs = out_and_gradients(by_torch, own, d_out[rows])
        exact = out_and_gradients(by_formula, [x.double() for x in own], d_out[rows].double())
        for result, part, *others in zip(
            got, (rows, rows, columns, columns), torchs, exact, strict=True
        ):
            assert_as_exact_as_torch(result[part], *others)


@pytest.mark.usefixtures("_compile_afresh")
def test_a_compiled_bias_gradient():
    x, w, bias = torch.ones(MILLION, 2), torch.ones(2, 8), torch.zeros(8, requires_grad=True)
    layer = torch.compile(lambda x: covey.gemm([x], [w], bias=[bias])[0], dynamic=True)
    incoming = torch.full((MILLION, 8), 0.1)
    (got,) = torch.autograd.grad(layer(x), bias, incoming)
    assert_as_exact_as_torch(got, incoming.sum(0), incoming.double().sum(0))
