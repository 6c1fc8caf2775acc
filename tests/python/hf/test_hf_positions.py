"""A row holds several sequences where its positions fall or return to 0."""

import copy

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_checks import (
    VOCABULARY,
    assert_same,
    batch,
    build,
    eager_twin,
    outcome,
    refused,
    refused_without_waiting,
    reported_as_bad_offsets,
)

# Each row's sequences, by their positions. None is padding.
PACKED = [
    [[0, 1, 2], [0, 1, 2, 3, 4, 5, 6], [0, 1]],
    [[0], [0], [0, 1, 2, 3, 4, 5, 6, 7, 8], [0]],
    [[4, 5, 6, 7], [2, 3, 4, 5, 6, 7, 8, 9]],
]
PADDED = [
    [[None, None, 0, 1, 2], [0, 1, 2, 3, 4, 5, 6]],
    [[0, 1, 2, 3, 4, 5, 6], [0, 1, 2, None, None]],
]
WITH_GAPS = [
    [[0, 1, None, 2, None], [0, 1, 2, None, 3], [1, 2]],
    [[4, 5, None, None, 6, None], [3, 4, 5, 6, 7, 8]],
]


def inputs_of(rows, device):
    flat = [[position for sequence in row for position in sequence] for row in rows]
    positions = torch.tensor([[p or 0 for p in row] for row in flat], device=device)
    real = torch.tensor([[p is not None for p in row] for row in flat], device=device)
    tokens = torch.randint(3, VOCABULARY, real.shape, device=device)
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": real.long()}


def run_alone(model, rows, inputs):
    """The real tokens' logits, with each sequence in a call of its own."""
    eager, logits = eager_twin(model), []
    sequences = [[p for p in sequence if p is not None] for row in rows for sequence in row]
    real_tokens = inputs["input_ids"][inputs["attention_mask"].bool()]
    for tokens, positions in zip(real_tokens.split([*map(len, sequences)]), sequences, strict=True):
        positions = tokens.new_tensor([positions])
        logits.append(eager(tokens[None], position_ids=positions).logits[0])
    return torch.cat(logits)


def new_cache(model, kind):
    if kind == "static":
        return {"past_key_values": transformers.StaticCache(model.config, max_cache_len=16)}
    return {"use_cache": kind == "dynamic"}


def cache_of(output):
    return next(x for x in output.values() if isinstance(x, transformers.Cache))


@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
@pytest.mark.parametrize(
    ("family", "rows", "masked"),
    [
        ("Llama", PACKED, False),
        ("Llama", PACKED, True),
        ("Llama", PADDED, True),
        ("Llama", WITH_GAPS, True),
        ("Gemma2", PACKED, False),
        ("Gemma2", PADDED, True),
        ("Llama4", PACKED, False),
        ("Llama4", PADDED, True),
        ("Doge", PADDED, True),  # It computes with its mask.
    ],
)
@torch.no_grad()
def test_whatever_the_mask_and_cache(device, family, rows, masked, cache):
    model, inputs = build(family, device), inputs_of(rows, device)
    alone, real = run_alone(model, rows, inputs), inputs["attention_mask"].bool()
    if not masked:
        del inputs["attention_mask"]
    assert_same(model(**inputs, **new_cache(model, cache)).logits[real], alone)


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize(
    ("family", "rows", "cache"),
    [("Llama", PACKED, "static"), ("Llama", PADDED, "static"), ("Mistral", PACKED, "none")],
)
@torch.no_grad()
def test_compiled(device, family, rows, cache):
    model, inputs = build(family, device), inputs_of(rows, device)
    alone, real = run_alone(model, rows, inputs), inputs["attention_mask"].bool()
    if rows is PACKED:
        del inputs["attention_mask"]
    model.compile(backend="eager", fullgraph=True)
    assert_same(model(**inputs, **new_cache(model, cache)).logits[real], alone)


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("family", "rows", "cache"),
    [
        ("Llama", PACKED, "dynamic"),
        ("Llama", WITH_GAPS, "none"),
        ("Gemma2", PADDED, "static"),
        ("Llama4", PADDED, "dynamic"),
    ],
)
@torch.no_grad()
def test_a_long_row_needs_no_mask(device, family, rows, cache, compiled, monkeypatch):
    model, inputs = build(family, device), inputs_of(rows, device)
    alone, real = run_alone(model, rows, inputs), inputs["attention_mask"].bool()
    monkeypatch.setattr("covey.hf._plan.LONG_ROW", 8)
    monkeypatch.delattr("covey.batched_attention")
    if compiled:
        model.compile(backend="eager", fullgraph=True)
    assert_same(model(**inputs, **new_cache(model, cache)).logits[real], alone)


@pytest.mark.parametrize("long_row", [8, 2048])
@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_padding_beside_a_packed_row_gets_what_sdpa_gives_it(device, family, long_row, monkeypatch):
    rows = [PADDED[0], [[None, None, 0, 1, 2, 3, 4, 5, 6, None, None, None]]]
    model, inputs = build(family, device), inputs_of(rows, device)
    monkeypatch.setattr("covey.hf._plan.LONG_ROW", long_row)
    second = torch.tensor([[0] * 12, [1] * 12], device=device)
    with sdpa_kernel(SDPBackend.MATH):
        expected = outcome(eager_twin(model, "sdpa"), second, **inputs)
    assert_same(outcome(model, second, **inputs), expected)


@pytest.mark.usefixtures("_compile_afresh")
@torch.no_grad()
def test_a_window_over_gaps_in_a_long_packed_row(device, monkeypatch):
    model, inputs = build("Mistral", device, num_hidden_layers=1), inputs_of(WITH_GAPS, device)
    as_short = model(**inputs).logits
    monkeypatch.setattr("covey.hf._plan.LONG_ROW", 8)
    assert_same(model(**inputs).logits, as_short)
    model.compile(backend="eager", fullgraph=True)
    with reported_as_bad_offsets():
        model(**inputs)


def test_gradients_under_a_mask_of_ones(device):
    model, inputs = build("Llama", device).train(), inputs_of(PACKED, device)
    ours = outcome(model, **inputs)
    del inputs["attention_mask"]
    assert_same(ours, outcome(eager_twin(model), **inputs, use_cache=False))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_a_restart_after_cached_tokens(device, cache):
    rows = [[[0, 1, 2, 3, 4, 5], [0, 1, 2]], [[0, 1, 2, 3], [0, 1, 2, 3, 4]]]
    model, inputs = build("Gemma2", device), inputs_of(rows, device)
    tokens, positions = inputs["input_ids"], inputs["position_ids"]
    first = model(tokens[:, :3], **new_cache(model, cache))
    rest = model(tokens[:, 3:], position_ids=positions[:, 3:], past_key_values=cache_of(first))
    ours = torch.cat([first.logits, rest.logits], 1)
    assert_same(ours.flatten(0, 1), run_alone(model, rows, inputs))


@pytest.mark.parametrize("cache", ["none", "dynamic"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("family", ["Llama", "Mistral"])
def test_positions_that_repeat_or_skip_are_read_as_sdpa_reads_them(device, family, masked, cache):
    model = build(family, device)
    inputs = inputs_of([[[0, 1, 2, 2, 2, 3, 4, 5]], [[0, 1, 2, 10, 11, 12, 13, 14]]], device)
    if not masked:
        del inputs["attention_mask"]
    inputs |= new_cache(model, cache)
    assert_same(outcome(model, **inputs), outcome(eager_twin(model, "sdpa"), **inputs))


def test_positions_that_are_all_zero_start_no_sequence(device):
    """Decision Transformer gives them to its GPT-2."""
    model, inputs = build("Llama", device), inputs_of([[[0] * 6]], device)
    assert_same(outcome(model, **inputs), outcome(eager_twin(model), **inputs))


def one_more_token(model, cache, position):
    token = torch.tensor([[7]], device=model.device)
    positions = None if position is None else token.new_tensor([[position]])
    return model(token, position_ids=positions, past_key_values=cache).logits


def cache_after(model, positions, kind="dynamic", **options):
    positions = torch.tensor([positions], device=model.device)
    output = model(positions + 3, position_ids=positions, **new_cache(model, kind), **options)
    return cache_of(output)


@pytest.mark.parametrize("position", [3, 4, 20])
@torch.no_grad()
def test_a_step_after_repeated_positions(device, position):
    model = build("Llama", device)
    steps = [
        one_more_token(each, cache_after(each, [0, 1, 2, 2, 2, 3]), position)
        for each in (model, eager_twin(model, "sdpa"))
    ]
    assert_same(*steps)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("position", [2, None])
@torch.no_grad()
def test_a_step_after_a_packed_row_is_refused(device, position, cache):
    model = build("Llama", device, num_hidden_layers=1)
    packed = cache_after(model, [0, 1, 2, 0, 1], cache)
    cache_after(model, [0, 1, 2])
    cause = "several sequences in a row"
    with refused(cause) if cache == "dynamic" else refused_without_waiting(device, cause):
        one_more_token(model, packed, position)


@torch.no_grad()
def test_a_step_after_a_row_packed_by_offsets_is_refused(device):
    model, offsets = build("Llama", device), torch.tensor([0, 3, 5], device=device)
    cache = cache_after(model, [0, 1, 2, 3, 4], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    with refused("several sequences in a row"):
        one_more_token(model, cache, None)


@pytest.mark.parametrize("family", ["Llama", "Persimmon"])
@torch.no_grad()
def test_a_packed_cache_is_refused_in_a_copy_by_another_model_and_again(family):
    cache = copy.deepcopy(cache_after(build(family), [0, 1, 2, 0, 1]))
    for _ in range(2):
        with refused("several sequences in a row"):
            one_more_token(build(family), cache, None)


def step_after_one_sequence(model):
    eager = eager_twin(model)
    return one_more_token(eager, cache_after(eager, [0, 1, 2, 3, 4]), None)


@pytest.mark.parametrize("other", ["none", "dynamic"])
@torch.no_grad()
def test_a_packed_row_leaves_other_caches_alone(device, other):
    model, positions = build("Llama", device), torch.tensor([[0, 1, 2, 0, 1]], device=device)
    plain = cache_after(model, [0, 1, 2, 3, 4])
    model(positions + 3, position_ids=positions, **new_cache(model, other))
    assert_same(one_more_token(model, plain, None), step_after_one_sequence(model))


@pytest.mark.parametrize("piece", [1, 5])
@torch.no_grad()
def test_a_packed_cache_may_be_used_after_a_reset(device, piece):
    model = build("Llama", device)
    cache = cache_after(model, [0, 1, 2, 0, 1], "static")
    cache.reset()
    for tokens in torch.arange(3, 8, device=device).split(piece):
        model(tokens[None], past_key_values=cache)
    assert_same(one_more_token(model, cache, None), step_after_one_sequence(model))


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize(
    ("cache", "training"), [("dynamic", False), ("dynamic", True), ("static", False)]
)
@torch.no_grad()
def test_a_step_after_a_compiled_prompt(cache, training):
    model = build("Llama", num_hidden_layers=1).train(training)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    packed, plain = (cache_after(compiled, p, cache) for p in ([0, 1, 2, 0, 1], [0, 1, 2, 3, 4]))
    with refused("several sequences in a row"):
        one_more_token(model, copy.deepcopy(packed), None)
    with reported_as_bad_offsets():
        one_more_token(compiled, packed, None)
    assert_same(one_more_token(compiled, plain, None), step_after_one_sequence(model))


@pytest.mark.usefixtures("_compile_afresh")
@torch.no_grad()
def test_a_compiled_step_after_a_packed_row_is_refused(device):
    model = build("Llama", device, num_hidden_layers=1)
    model.compile(backend="eager", fullgraph=True)
    cache = cache_after(model, [0, 1, 2, 0, 1], "static")
    with reported_as_bad_offsets():
        one_more_token(model, cache, None)


@pytest.mark.usefixtures("_compile_afresh")
@torch.no_grad()
def test_compiled_generation_from_a_packed_cache_is_refused():
    """generate() makes a static cache's mask before it calls the model."""
    model = build("Qwen2")
    cache = cache_after(model, [0, 1, 2, 0, 1], "static")
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    with reported_as_bad_offsets():
        model.generate(torch.arange(3, 9)[None], past_key_values=cache, max_new_tokens=1)


@torch.no_grad()
def test_position_zero_right_after_cached_tokens_is_refused(device):
    model = build("Llama", device, num_hidden_layers=1)
    with refused_without_waiting(device, "return to 0"):
        one_more_token(model, cache_after(model, [0, 1, 2]), 0)
    positions, cache = torch.arange(2, device=device)[None], cache_after(model, [0, 1, 2])
    with refused("return to 0"):
        model(positions + 3, position_ids=positions, past_key_values=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left", "right", "gaps"])
def test_generation_after_packed_training(device, padding, cache):
    model = build("Llama", device)
    model.train()(**inputs_of(PACKED, device))
    model.eval()
    options = batch(padding, device) | {"max_new_tokens": 4, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    assert_same(*(each.generate(**options).logits for each in (model, eager_twin(model))))
