"""Batches, scores and dropout under torch.compile and export. Most run on the CPU only."""

import io
from functools import partial

import pytest
import torch
from torch.nn.attention.bias import causal_upper_left
from torch.utils.checkpoint import checkpoint

import covey
import covey.ops
from score_checks import (
    batch,
    batched,
    each_form,
    heads_first,
    listed,
    random_incoming,
    results_and_gradients,
    with_leaves,
)
from training_checks import assert_same

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_compile_afresh"),
]
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")
each_backend = pytest.mark.parametrize("backend", ["aot_eager", "inductor"])


def scored(members, tokens, heads, dims, **where):
    return batch(members, tokens, heads, dims, **where) | {
        "bias": torch.randn(heads[0], *tokens, **where),
        "sinks": torch.randn(heads[0], **where),
        "alibi_slopes": torch.rand(members, heads[0], **where),
    }


def assert_trains_alike(compiled, function, call):
    incoming = random_incoming(**call)
    found = []
    for each in compiled, function:
        torch.manual_seed(1)
        found.append(results_and_gradients(each, with_leaves(call), incoming))
    assert_same(*found)


@pytest.mark.parametrize(
    ("form", "backend"),
    [(batched, "aot_eager"), (heads_first, "aot_eager"), (heads_first, "inductor")],
)
def test_training_with_new_sizes_needs_no_new_graph(form, backend):
    compiled = whole(form, dynamic=True, backend=backend)
    call = scored(3, (5, 7), (4, 2), (16, 8)) | {"key_mask": torch.rand(3, 7) < 0.8}
    assert_trains_alike(compiled, form, call)
    call = scored(5, (11, 9), (6, 3), (10, 12)) | {"key_mask": torch.rand(5, 9) < 0.8}
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(compiled, form, call)


@each_form
def test_each_form_on_each_device(device, form):
    call = scored(2, (70, 9), (4, 2), (64, 64), dtype=torch.float16, device=device)
    call |= {"dropout": 0.2, "causal": "top_left", "deterministic": True}
    bias = call.pop("bias").expand(2, -1, -1, -1)
    for each in ({"bias": bias}, {"bias": bias > 0}) if form in (batched, listed) else ({},):
        assert_trains_alike(whole(form), form, call | each)


def test_inductor_keeps_the_layout_of_computed_operands():
    def layer(q, k, v):
        turned = ((x * 2).transpose(1, 2) for x in (q, k, v))
        mask = (k[:, None, None, :, 0, 0] > 0).expand(-1, 4, 5, -1)
        out = covey.scaled_dot_product_attention(*turned, mask, enable_gqa=True)
        return out.transpose(1, 2).view(2, 5, -1).view(2, 5, 4, 8), v[:, :5, 0, :4].mT

    assert_trains_alike(whole(layer, backend="inductor"), layer, batch())


@pytest.mark.parametrize("leading", [(), (3,), (3, 4), (3, 2, 4)])
def test_sdpa_with_new_sizes_needs_no_new_graph(leading):
    function = partial(covey.scaled_dot_product_attention, is_causal=True)
    compiled = whole(function, dynamic=True)
    for more, stance in (0, "default"), (9, "fail_on_recompile"):
        sides = [side + more for side in leading]
        q, k = torch.randn(*sides, 5 + more, 16), torch.randn(*sides[1:], 7 + more, 16)
        mask = torch.rand(5 + more, 7 + more) < 0.8
        with torch.compiler.set_stance(stance):
            assert_same(compiled(q, k, k + 1, mask), function(q, k, k + 1, mask))


def test_sdpa_under_autocast():
    q = torch.randn(2, 4, 5, 16)
    with torch.autocast("cpu", torch.bfloat16):
        inputs = q, q + 1, q - 1, torch.randn(5, 5)
        function = covey.scaled_dot_product_attention
        assert_same(whole(function)(*inputs), function(*inputs))


@each_backend
def test_equal_calls_drop_different_weights_and_checkpoints_repeat_them(device, backend):
    """With v the identity, out holds the weights, whose sums are v's gradient."""

    def attend(q, v):
        return covey.batched_attention(q, q, v, dropout=0.5)

    def step(q, v):
        recomputed = checkpoint(lambda *x: attend(*x) * 1.0, q, v, use_reentrant=False)
        return attend(q, v), attend(q, v), recomputed

    q = torch.zeros(1, 16, 1, 16, device=device)
    v = torch.eye(16, device=device)[None, :, None].requires_grad_()
    compiled = whole(step, backend=backend)
    torch.manual_seed(1)
    outs = [*compiled(q, v), *compiled(q, v)]
    assert len(torch.stack(outs).unique(dim=0)) == 6
    torch.manual_seed(1)
    # On a GPU, torch gives a compiled checkpoint its own generator, which no later seed resets.
    reseeded = 3 if device == "cpu" else 2
    assert_same(compiled(q, v)[:reseeded], tuple(outs[:reseeded]))
    (d_v,) = torch.autograd.grad(outs[0].sum() + 32 * outs[2].sum(), v)
    torch.testing.assert_close(d_v[0, :, 0, 0], (outs[0] + 32 * outs[2]).sum((0, 1, 2)))


@pytest.mark.gpu
def test_the_compilers_own_graphs_drop_other_weights_at_each_replay():
    compiled = torch.compile(covey.batched_attention, fullgraph=True, mode="reduce-overhead")
    call = batch(device="cuda")
    outs = [compiled(**call, dropout=0.5).clone() for _ in range(5)]
    assert len(torch.stack(outs).unique(dim=0)) == 5


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"dropout": 1.0}, ValueError, "dropout is 1"),
        ({"dropout": "0.1"}, TypeError, "dropout must be a real number"),
        ({"heads_first": 1}, TypeError, "heads_first must be a bool"),
        ({"sinks": [1.0]}, TypeError, "sinks must be a torch.Tensor"),
    ],
)
def test_mistakes_are_named(change, kind, message):
    with pytest.raises(kind, match=message):
        torch.compile(covey.batched_attention, backend="eager")(**batch(), **change)


@pytest.mark.parametrize("wrap", [lambda f: f, partial(torch.compile, backend="eager")])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_torchs_causal_bias_is_not_read_as_values(wrap, needs_gradient):
    q, mask = torch.randn(1, 6, 2, 8, requires_grad=needs_gradient), causal_upper_left(6, 6)
    for call in (
        lambda m: covey.batched_attention(q, q, q, bias=m),
        lambda m: covey.attention([q[0]], [q[0]], [q[0]], bias=[m]),
        lambda _: covey.batched_attention(q, q, q, bias=causal_upper_left(6, 6)),
    ):
        with pytest.raises(TypeError, match=r"bias(\[0\])? is a CausalBias.*pass causal="):
            wrap(call)(mask)
    q = q.transpose(1, 2)
    expected = covey.batched_attention(q, q, q, causal=True, heads_first=True)
    assert_same(wrap(covey.scaled_dot_product_attention)(q, q, q, mask), expected)


def test_a_sequence_first_batch_keeps_its_layout():
    def attend(z):
        q = z.permute(1, 2, 0, 3)
        return covey.scaled_dot_product_attention(q, q, q).permute(2, 0, 1, 3).view(-1, 32)

    compiled = whole(attend, dynamic=True)
    for sides in (5, 2), (3, 6):
        z = torch.randn(*sides, 4, 8, requires_grad=True)
        found = [(out, *torch.autograd.grad(out.sum(), z)) for out in (compiled(z), attend(z))]
        torch.testing.assert_close(*found)


class Layer(torch.nn.Module):
    def forward(self, q, k, v, bias, sinks, alibi_slopes):
        scores = {"sinks": sinks, "alibi_slopes": alibi_slopes, "dropout": 0.25}
        out, lse = batched(q, k, v, bias=bias, **scores)
        turned = (x.transpose(1, 2) for x in (q, k, v))
        more = covey.scaled_dot_product_attention(*turned, bias > 0, enable_gqa=True)
        (first,) = covey.attention([q[0]], [k[0]], [v[0]], bias=[bias], dropout=0.5)
        return out + more.transpose(1, 2) + first, lse


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_takes_any_batch(strict):
    free = torch.export.Dim.DYNAMIC
    shapes = [{0: free, 1: free}] * 3 + [{1: free, 2: free}, None, {0: free}]
    example = tuple(scored(3, (5, 7), (4, 2), (16, 8)).values())
    file = io.BytesIO()
    program = torch.export.export(Layer(), example, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    loaded = torch.export.load(file).module()
    call = scored(2, (9, 3), (4, 2), (16, 8))
    assert_trains_alike(lambda **named: loaded(*named.values()), Layer(), call)


def test_operators_pass_opcheck():
    q, k, v, bias, sinks, slopes = with_leaves(scored(2, (5, 7), (4, 2), (8, 5))).values()
    first = [x[0].detach().requires_grad_() for x in (q, k, v)]
    cu = torch.tensor([0, 2, 5]), torch.tensor([0, 3, 7])
    shared = sinks, slopes[0], torch.tensor(3), "bottom_right", None, 2, -1, 0.0, False, 0.5
    for operator, operands in (
        (torch.ops.covey.batched_attention, (q, k, v, None, bias, *shared, False)),
        (torch.ops.covey.scored_attention, (*([x] for x in first), [bias], *shared)),
        (torch.ops.covey.scored_varlen_attention, (*first, *cu, None, *shared)),
    ):
        assert set(torch.library.opcheck(operator.default, operands).values()) == {"SUCCESS"}
