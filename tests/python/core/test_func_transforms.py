"""torch.func's transforms give what autograd and a loop over eager calls give."""

from functools import partial

import pytest
import torch
from torch import func
from torch.testing import assert_close

import covey
from covey import compat
from every_operation import DIFFERENTIABLE, NAMES, draw

MEMBERS = 3


def loss_of(sample):
    return lambda *floats: sample.call(*floats, *sample.integers).sin().sum()


def eager_gradients(loss, floats):
    leaves = [x.detach().requires_grad_() for x in floats]
    return torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True)


def all_gradients(loss, floats):
    return func.grad(loss, tuple(range(len(floats))))


def assert_maps(transformed, eager, floats, mapped):
    """The operands at the places `mapped` get a batch, as their second side."""
    members = [
        [torch.randn_like(x) if at in mapped else x for at, x in enumerate(floats)]
        for _ in range(MEMBERS)
    ]
    batch = [
        torch.stack(each, 1) if at in mapped else each[0]
        for at, each in enumerate(zip(*members, strict=True))
    ]
    found = func.vmap(transformed, tuple(1 if at in mapped else None for at in range(len(batch))))
    results = found(*batch)
    for at, member in enumerate(members):
        own = results[at] if isinstance(results, torch.Tensor) else tuple(x[at] for x in results)
        assert_close(own, eager(*member))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_grad_and_vjp(device, name):
    sample = draw(name, device)
    loss = loss_of(sample)
    wanted = eager_gradients(loss, sample.floats)
    assert_close(all_gradients(loss, sample.floats)(*sample.floats), wanted)
    value, pull_back = func.vjp(loss, *sample.floats)
    assert_close(pull_back(torch.ones_like(value)), wanted)


@pytest.mark.parametrize("name", NAMES)
def test_vmap_over_each_operand_and_over_all(device, name):
    sample = draw(name, device)

    def call(*floats):
        return sample.call(*floats, *sample.integers)

    places = range(len(sample.floats))
    for mapped in [*([at] for at in places), places]:
        assert_maps(call, call, sample.floats, mapped)


@pytest.mark.parametrize("name", NAMES)
def test_vmap_over_no_members(name):
    sample = draw(name, "cpu")
    operands = *sample.floats, *sample.integers
    found = func.vmap(lambda x: sample.call(x, *operands[1:]))(operands[0][None][:0])
    assert found.shape == (0, *sample.call(*operands).shape)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_for_each_sample(device, name):
    sample = draw(name, device)
    loss = loss_of(sample)
    transformed = all_gradients(loss, sample.floats)
    assert_maps(transformed, lambda *x: eager_gradients(loss, x), sample.floats, [0])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_through_vmap(device, name):
    sample = draw(name, device)
    loss, (first, *rest) = loss_of(sample), sample.floats
    floats = torch.stack([first, first.flip(0)]), *rest

    def mapped(batch, *rest):
        return func.vmap(lambda x: loss(x, *rest))(batch).sum()

    wanted = eager_gradients(lambda batch, *rest: sum(loss(x, *rest) for x in batch), floats)
    assert_close(eager_gradients(mapped, floats), wanted)
    assert_close(all_gradients(mapped, floats)(*floats), wanted)


@pytest.mark.parametrize("name", ["cut rows", "route", "experts", "varlen", "paged"])
def test_vmap_over_offsets_and_indices(device, name):
    sample = draw(name, device)
    first, *rest = sample.integers
    members = [first, first // 2]
    found = func.vmap(lambda x: sample.call(*sample.floats, x, *rest))(torch.stack(members))
    assert_close(found, torch.stack([sample.call(*sample.floats, x, *rest) for x in members]))


@pytest.mark.parametrize("name", ["gemm", "cut rows", "sdpa", "experts"])
def test_nested_vmaps_jacrev_and_functionalize(name):
    sample = draw(name, "cpu")
    first, *rest = sample.floats

    def call(x):
        return sample.call(x, *rest, *sample.integers)

    grid = torch.randn(2, 3, *first.shape, dtype=first.dtype)
    wanted = torch.stack([call(x) for x in grid.flatten(0, 1)]).unflatten(0, (2, 3))
    assert_close(func.vmap(func.vmap(call))(grid), wanted)
    assert_close(func.jacrev(call)(first), torch.autograd.functional.jacobian(call, first))
    assert_close(func.functionalize(call)(first), call(first))


def penalty(loss, x):
    return func.grad(loss)(x).square().sum()


@pytest.mark.parametrize("name", ["gemm", "cut rows", "cut depth"])
def test_products_have_second_derivatives(name):
    sample = draw(name, "cpu")
    first, *rest = sample.floats

    def loss(x):
        return loss_of(sample)(x, *rest)

    def eager_penalty(x):
        return torch.autograd.grad(loss(x), x, create_graph=True)[0].square().sum()

    def pulled_back(x):
        value, pull_back = func.vjp(loss, x)
        return pull_back(torch.ones_like(value))[0].square().sum()

    wanted = eager_gradients(eager_penalty, [first])
    assert_close((func.grad(partial(penalty, loss))(first),), wanted)
    assert_close(eager_gradients(partial(penalty, loss), [first]), wanted)
    assert_close(eager_gradients(pulled_back, [first]), wanted)


@pytest.mark.parametrize("name", ["experts", "attention", "sdpa"])
def test_other_second_derivatives_are_refused(name):
    sample = draw(name, "cpu")
    first, *rest = sample.floats
    with pytest.raises(NotImplementedError, match="no second derivative"):
        func.grad(partial(penalty, lambda x: loss_of(sample)(x, *rest)))(first)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["gemm", "cut rows", "experts", "sdpa", "paged"])
@pytest.mark.parametrize("transform", [func.jacfwd, func.hessian])
def test_forward_mode_is_refused(name, transform):
    sample = draw(name, "cpu")
    first, *rest = sample.floats
    with pytest.raises(ValueError, match="forward-mode tangent"):
        transform(lambda x: loss_of(sample)(x, *rest))(first)


def test_no_grad_inside_a_transform_makes_a_constant():
    x = torch.randn(4, 4)

    def loss(y):
        with torch.no_grad():
            (constant,) = covey.gemm([y], [y])
        return (constant * y).sum()

    assert_close(func.grad(loss)(x), x @ x)


def test_dropout_follows_vmaps_randomness(device):
    q = torch.randn(1, 2, 16, 8, device=device).expand(2, -1, -1, -1, -1)

    def attend(x):
        return covey.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    assert torch.equal(*func.vmap(attend, randomness="same")(q))
    assert not torch.equal(*func.vmap(attend, randomness="different")(q))
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(attend)(q)


def test_each_member_appends_to_its_own_cache(device):
    q, k, v = torch.randn(3, MEMBERS, 2, 1, 2, 8, device=device)
    mapped = torch.randn(2, MEMBERS, 2, 6, 2, 8, device=device)
    looped = mapped.clone()
    append = partial(compat.flash_attn_with_kvcache, cache_seqlens=3)
    wanted = [append(q[i], *looped[:, i], k[i], v[i]) for i in range(MEMBERS)]
    assert_close(func.vmap(append)(q, *mapped, k, v), torch.stack(wanted))
    assert mapped.equal(looped)
    with pytest.raises(RuntimeError, match="writes k_cache, so it must be mapped too"):
        func.vmap(append, (0, None, None, 0, 0))(q, *mapped[:, 0], k, v)


@pytest.mark.parametrize("last", [7, 2**63 - 1, -(2**63) + 1])
def test_bad_offsets_stay_bad_under_vmap(last):
    a, b = torch.ones(2, 6, 4), torch.ones(2, 4, 5)
    with pytest.raises(ValueError, match="offs"):
        func.vmap(lambda x: covey.grouped_mm(x, b, torch.tensor([0, last])))(a)


def test_vmap_writes_a_mapped_out():
    a, b, out = torch.randn(2, 3, 4), torch.randn(4, 5), torch.empty(2, 3, 5)
    func.vmap(lambda x, y: covey.gemm([x[:1], x[1:]], [b, b], out=[y[:1], y[1:]]))(a, out)
    assert_close(out, a @ b)
    with pytest.raises(ValueError, match="two overlap"):
        func.vmap(lambda x, y: covey.gemm([x[:2], x[1:]], [b, b], out=[y[:2], y[1:]]))(a, out)


def test_plans_are_refused():
    x = torch.ones(4, 4)
    plan = covey.plan([x], [x])
    with pytest.raises(RuntimeError, match=r"torch\.func transform"):
        func.grad(lambda y: plan.run(A=[y])[0].sum())(x)


@pytest.mark.usefixtures("_compile_afresh")
def test_compiled_gradients_for_each_sample():
    sample = draw("cut rows", "cpu")
    a, *rest = sample.floats
    batch = torch.stack([a, a.flip(0)])
    each = func.vmap(func.grad(loss_of(sample), 1), (0, None, None))
    compiled = torch.compile(each, fullgraph=True, backend="aot_eager")
    assert_close(compiled(batch, *rest), each(batch, *rest))
