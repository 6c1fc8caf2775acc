"""covey.compat.flash_attn_with_kvcache, against plain torch on one sequence at a time."""

import io
import random

import pytest
import torch

import covey
from attention_checks import plain_attention
from covey.compat import flash_attn_with_kvcache
from training_checks import assert_same

BATCH, SLOTS, DIM = 3, 24, 16


def integers(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def step(queries=1, tokens=1, pages=None, **where):
    """A call with new keys. `pages` is the size of a page, if there is a block_table."""
    device = where.get("device", "cpu")
    cache = (BATCH * SLOTS // pages, pages) if pages else (BATCH + 1, SLOTS)
    call = {"q": torch.randn(BATCH, queries, 4, DIM, **where)}
    call["k_cache"], call["v_cache"] = torch.randn(2, *cache, 2, DIM, **where)
    call["k"], call["v"] = torch.randn(BATCH, tokens, 2, 2, DIM, **where).unbind(2)
    call["cache_seqlens"] = integers([7, 0, SLOTS - max(tokens, queries)], device)
    if pages:
        call["block_table"] = torch.randperm(cache[0]).view(BATCH, -1).int().to(device)
    return call


def rotary(pairs, **where):
    angles = 7 * torch.rand(SLOTS, pairs, **where)
    return {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}


def rotated(x, positions, call):
    """Each pair is a complex number, which its position's angle turns."""
    if "rotary_cos" not in call:
        return x
    turns = torch.complex(call["rotary_cos"].double(), call["rotary_sin"].double())[positions]
    pairs = torch.arange(turns.shape[1])
    is_interleaved = call.get("rotary_interleaved", True)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if is_interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turns[:, None]
    x = x.clone()
    x[..., real], x[..., imaginary] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return x


def plainly(call):
    """out, lse and the two caches afterwards."""
    call = {name: x.cpu().clone() if torch.is_tensor(x) else x for name, x in call.items()}
    caches, outs, lses = (call["k_cache"], call["v_cache"]), [], []
    table = call.get("block_table", call.get("cache_batch_idx", torch.arange(BATCH))[:, None])
    ends = torch.as_tensor(call.get("cache_seqlens", SLOTS)).expand(BATCH).tolist()
    mask = {"causal": call.get("causal", False), "window": call.get("window_size", (-1, -1))}
    size, tokens = caches[0].shape[1], call["k"].shape[1] if "k" in call else 0
    for s, (q, end) in enumerate(zip(call["q"], ends, strict=True)):
        slots = torch.arange(end, end + tokens)
        if tokens:
            places = table[s, slots // size], slots % size
            caches[0][places], caches[1][places] = rotated(call["k"][s], slots, call), call["v"][s]
        advances = mask != {"causal": False, "window": (-1, -1)}
        q = rotated(q, end + torch.arange(len(q)) * advances, call)
        slots = torch.arange(call.get("cache_leftpad", [0] * BATCH)[s], end + tokens)
        k, v = (cache[table[s, slots // size], slots % size].double() for cache in caches)
        out, lse = plain_attention(q.double(), k, v, softcap=call.get("softcap", 0.0), **mask)
        outs.append(out)
        lses.append(lse)
    return torch.stack(outs), torch.stack(lses), *caches


def assert_right(call, attend=flash_attn_with_kvcache):
    right = plainly(call)
    out, lse = attend(**call, return_softmax_lse=True)
    assert out.is_contiguous()
    assert lse.is_contiguous()
    tolerance = 16 * torch.finfo(out.dtype).eps
    for got, wanted in zip((out, lse, call["k_cache"], call["v_cache"]), right, strict=True):
        torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("seed", range(48))
def test_random_calls(device, seed):
    draw = random.Random(seed)
    where = {"dtype": draw.choice([torch.half, torch.bfloat16, torch.float32]), "device": device}
    pages = draw.choice([None, None, 1, 8])
    call = step(draw.choice([1, 1, 5]), draw.choice([1, 3, 5]), pages, **where)
    options = [
        {"causal": True},
        {"window_size": (4, 1)},
        {"softcap": 2.0},
        {"q": call["q"].transpose(0, 1).contiguous().transpose(0, 1)},
        draw.choice([{"cache_seqlens": 9}, {"cache_leftpad": integers([7, 0, 2], device)}]),
        {} if pages else {"cache_batch_idx": integers([3, 0, 1], device)},
    ]
    for option in options:
        call |= option if draw.random() < 0.4 else {}
    if draw.random() < 0.25:
        del call["k"], call["v"]
        if draw.random() < 0.5:
            del call["cache_seqlens"]
    elif draw.random() < 0.7:
        call |= rotary(draw.choice([3, DIM // 2]), **draw.choice([where, {"device": device}]))
        call["rotary_interleaved"] = draw.random() < 0.5
    assert_right(call)


def test_alibi_counts_from_the_first_key_after_the_padding(device):
    cache = torch.tensor([torch.nan, 1, 0], device=device).view(1, 3, 1, 1)
    q, v = torch.zeros(1, 1, 1, 1, device=device), torch.full((1, 1, 1, 1), 2.0, device=device)
    options = {"cache_seqlens": 2, "cache_leftpad": integers([1], device), "num_splits": 2}
    slopes = torch.tensor([[3.0]], device=device).log()
    out = flash_attn_with_kvcache(q, cache.clone(), cache, v, v, alibi_slopes=slopes, **options)
    assert out.item() == pytest.approx(1.75)


def test_only_an_append_bumps_the_versions(device, route):
    call = step(device=device)
    call |= {name: call[name].clone() for name in ("k_cache", "v_cache")}
    flash_attn_with_kvcache(**call | {"k": None, "v": None})
    assert (call["k_cache"]._version, call["v_cache"]._version) == (0, 0)
    flash_attn_with_kvcache(**call)
    assert (call["k_cache"]._version, call["v_cache"]._version) == (1, 1)


def test_an_empty_batch(device):
    call = step(device=device)
    call |= {name: call[name][:0] for name in ("q", "k", "v", "cache_seqlens")}
    assert flash_attn_with_kvcache(**call).shape == (0, 1, 4, DIM)


def test_autocast_gives_the_new_tokens_the_dtype_of_the_cache(device):
    def attend(**call):
        with torch.autocast(device, torch.bfloat16):
            return flash_attn_with_kvcache(**call | {name: call[name].float() for name in "qkv"})

    assert_right(step(dtype=torch.bfloat16, device=device) | rotary(4, device=device), attend)


TABLE = torch.arange(9, dtype=torch.int32).view(3, 3)
PAST_THE_TABLE = {"cache_seqlens": integers([7, SLOTS, 0])}
THROUGH_A_BAD_ENTRY = {"block_table": TABLE.where(TABLE != 3, 9)}


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (PAST_THE_TABLE, ValueError, r"cache_seqlens\[1\] is 24, but there are 24 slots"),
        (THROUGH_A_BAD_ENTRY, ValueError, r"block_table\[1, 0\] is 9"),
        ({"cache_seqlens": SLOTS}, ValueError, "cache_seqlens is 24"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens must say where"),
        ({"cache_seqlens": 1.5}, TypeError, "cache_seqlens must be an int"),
        ({"cache_seqlens": integers([1, 2])}, ValueError, "batch sizes differ"),
        ({"cache_leftpad": integers([8, 0, 0])}, ValueError, r"cache_leftpad\[0\] is 8"),
        ({"cache_batch_idx": integers([0, 1, 2])}, ValueError, "cannot both be given"),
        ({"block_table": TABLE.long()}, TypeError, "block_table has dtype"),
        ({"v": None}, ValueError, "k and v must be given together"),
        ({"k": torch.ones(3, 1, 2, 8)}, ValueError, "dims differ"),
        ({"k": torch.ones(3, 1, 2, DIM).half()}, TypeError, "k has dtype torch.float16"),
        ({"q": torch.ones(3, 1, 3, DIM)}, ValueError, "must divide"),
        ({"q": torch.ones(3, 4, DIM)}, ValueError, "q must be 4-D"),
        ({"q": torch.ones(3, 1, 4, DIM).numpy()}, TypeError, "q must be a torch.Tensor"),
        ({"rotary_cos": torch.ones(SLOTS, 2)}, ValueError, "must be given together"),
        (rotary(DIM), ValueError, "more angles than pairs"),
        (rotary(2, dtype=torch.half), TypeError, "rotary_cos has dtype torch.float16"),
        ({name: x[:23] for name, x in rotary(2).items()}, ValueError, "23 rotary positions"),
        ({"alibi_slopes": torch.ones(5)}, ValueError, "alibi_slopes has shape"),
        ({"softmax_scale": float("inf")}, ValueError, "scale is inf"),
        ({"v": torch.ones(3, 1, 2, DIM, requires_grad=True)}, RuntimeError, "no backward pass"),
    ],
)
def test_a_mistake_leaves_the_caches_alone(change, kind, message):
    call = step(pages=8)
    before = [call["k_cache"].clone(), call["v_cache"].clone()]
    with pytest.raises(kind, match=message):
        flash_attn_with_kvcache(**call | change)
    assert_same([call["k_cache"], call["v_cache"]], before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_writes_the_caches(backend):
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend=backend)

    def attend(return_softmax_lse, **call):  # Without lse there is no C++ to compile.
        lse = flash_attn_with_kvcache(**call | copies(call), return_softmax_lse=True)[1]
        return compiled(**call), lse

    call = step(5, 5, pages=8) | rotary(4) | {"causal": True, "cache_seqlens": 9}
    assert_right(call | copies(call), attend)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right(call | copies(call) | {"cache_seqlens": 13}, attend)


def copies(call):
    return {name: call[name].clone() for name in ("k_cache", "v_cache")}


def test_an_exported_call_writes_the_caches():
    class Attend(torch.nn.Module):
        def forward(self, call):
            return flash_attn_with_kvcache(**call, return_softmax_lse=True)

    saved, call = io.BytesIO(), step() | rotary(4)
    call |= copies(call)
    torch.export.save(torch.export.export(Attend(), (call,)), saved)
    loaded = torch.export.load(saved).module()
    assert_right(call, lambda return_softmax_lse, **call: loaded(call))


@pytest.mark.gpu
def test_each_replay_appends_one_more_token():
    call = step(pages=8, dtype=torch.half, device="cuda") | rotary(4, device="cuda")
    call["cache_seqlens"].clamp_(max=15)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    for _ in range(3):
        assert_right(call, lambda **_: graph.replay() or results)
        call["cache_seqlens"] += 1


@pytest.mark.gpu
@pytest.mark.parametrize("change", [PAST_THE_TABLE, THROUGH_A_BAD_ENTRY])
def test_a_bad_append_on_a_gpu_is_reported_later_and_writes_no_other_page(change):
    call = step(pages=8, device="cuda") | {"block_table": TABLE.cuda()}
    call |= {name: x.cuda() for name, x in change.items()}
    right = call["v_cache"].clone()
    for s in 0, 2:
        entry, token = divmod(call["cache_seqlens"][s].item(), 8)
        right[TABLE[s, entry], token] = call["v"][s, 0]
    assert flash_attn_with_kvcache(**call)[1].isnan().all()
    assert_same(call["v_cache"], right)
    with pytest.raises(ValueError, match=r"\[1\] of an earlier append"):
        covey.check_errors()


def _layer(caches, layer):
    return caches[0][layer], caches[1][layer]


# How a model gets a layer's caches from [2, layers, pages, 4, 4, 16]: before the graph, and in it.
VIEWS = {
    "in_the_graph": (lambda kv, _: [x.clone() for x in kv], _layer),
    "of_one_tensor": (lambda kv, _: kv, _layer),
    "before_the_graph": (lambda kv, layer: list(kv[:, layer]), lambda caches, _: caches),
    "both": (lambda kv, layer: kv[:, layer], lambda caches, _: (caches[0], caches[1])),
}


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("views", VIEWS)
def test_compiled_code_writes_the_right_view(views, dynamic):
    before, inside = VIEWS[views]

    def step(q, caches, layer, lengths, table):
        return flash_attn_with_kvcache(
            q, *inside(caches, layer), q, -q, cache_seqlens=lengths, block_table=table
        )

    compiled = torch.compile(step, dynamic=dynamic)
    q, kv = torch.randn(2, 1, 4, 16), torch.randn(2, 3, 8, 4, 4, 16)
    lengths, table = torch.tensor([5, 2]).int(), torch.arange(4).int().view(2, 2)
    for layer in range(3):
        ours, expected = (before(kv.clone(), layer) for _ in range(2))
        out = compiled(q, ours, layer, lengths, table)
        assert out.equal(step(q, expected, layer, lengths, table))
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_export_refuses_a_cache_inside_its_storage():
    class Step(torch.nn.Module):
        def forward(self, q, kv):
            return flash_attn_with_kvcache(q, kv[0], kv[1], q, q, cache_seqlens=1)

    with pytest.raises(NotImplementedError, match="starts inside its storage"):
        torch.export.export(Step(), (torch.ones(1, 1, 2, 8), torch.ones(2, 1, 4, 2, 8)))
