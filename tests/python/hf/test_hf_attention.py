"""attn_implementation="covey" against each model's eager attention."""

import itertools

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import covey
from hf_checks import PADDINGS, VOCABULARY, assert_same, batch, build, eager_twin, outcome

PACKED_ROWS = [[5, 1, 6], [12], [2, 10]]
SMALL_EXPERTS = {
    "experts_implementation": "eager",
    "num_experts": 4,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}


@pytest.mark.parametrize(
    ("family", "padding"),
    [
        *itertools.product(["Llama", "Bert"], [None, *PADDINGS]),
        *itertools.product(["Mistral", "Gemma2", "ModernBert"], [None, "left", "right", "gaps"]),
        *itertools.product(["GptOss", "Llama4"], [None, "both", "gaps"]),
    ],
)
def test_loss_and_gradients(device, family, padding):
    model, inputs = build(family, device), batch(padding, device)
    real = inputs.get("attention_mask")
    assert_same(outcome(model, real, **inputs), outcome(eager_twin(model), real, **inputs))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Llama4", "Bert", "ModernBert"])
def test_padded_positions_get_what_sdpa_gives_them(device, family, padding):
    model, inputs = build(family, device), batch(padding, device)
    with sdpa_kernel(SDPBackend.MATH):
        expected = outcome(eager_twin(model, "sdpa"), **inputs)
    assert_same(outcome(model, **inputs), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("heads", [1, 4])
def test_a_mask_of_four_dimensions_is_the_whole_mask(device, heads, dtype):
    """Positions that fall start no sequence under it, as in a tree of drafts."""
    model, inputs = build("Mistral", device), batch(None, device)
    mask = (torch.rand(3, heads, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    if dtype != torch.bool:
        mask = torch.where(mask, torch.randn(mask.shape), -torch.inf)
    inputs |= {"attention_mask": mask.to(device), "position_ids": packed_positions(device)}
    assert_same(outcome(model, **inputs), outcome(eager_twin(model, "sdpa"), **inputs))


def t5(device, attention):
    covey.hf.register()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, decoder_start_token_id=0, attn_implementation=attention, **sizes
    )
    torch.manual_seed(0)
    return transformers.T5ForConditionalGeneration(config).to(device).eval()


def test_a_position_bias(device):
    both, inputs = (t5(device, "covey"), t5(device, "eager")), batch("gaps", device)
    decoded = torch.randint(VOCABULARY, (3, 5), device=device)
    assert_same(*(outcome(each, **inputs, decoder_input_ids=decoded) for each in both))
    for cache in ("dynamic", "static"):
        options = {"max_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        assert_same(*(each.generate(**inputs, **options).logits for each in both))


@pytest.mark.parametrize("packed", [False, True])
def test_dropout_follows_the_seed_and_the_mode(device, packed):
    model, inputs = build("Llama", device, attention_dropout=0.25), batch(None, device)
    inputs |= {"use_cache": False, "position_ids": packed_positions(device) if packed else None}
    resting = outcome(model, **inputs)
    assert_same(resting, outcome(eager_twin(model), **inputs))

    def trained(seed):
        torch.manual_seed(seed)
        return outcome(model.train(), **inputs)

    first = trained(1)
    for other in (resting, trained(2)):
        assert not first["logits"].allclose(other["logits"], atol=0.01)
    model.gradient_checkpointing_enable()
    assert_same(trained(1), first)


def packed_positions(device):
    return torch.stack([torch.cat([*map(torch.arange, row)]) for row in PACKED_ROWS]).to(device)


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_by_position_ids(device, family, use_cache):
    model = build(family, device).train()
    inputs = batch(None, device) | {"position_ids": packed_positions(device)}
    eager = outcome(eager_twin(model), **inputs, use_cache=False)
    assert_same(outcome(model, **inputs, use_cache=use_cache), eager)


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "GptOss", "Llama4", "Bert"])
def test_packed_by_offsets(device, family):
    model = build(family, device)
    sequences = [torch.randint(VOCABULARY, (n,)).tolist() for n in (7, 1, 12)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": sequence} for sequence in sequences])
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    eager = eager_twin(model)
    apart = [eager(torch.tensor([sequence], device=device)).logits for sequence in sequences]
    assert_same(model(**inputs).logits, torch.cat(apart, 1))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("family", "padding"),
    [
        *itertools.product(["Llama"], [None, "left", "right", "gaps"]),
        ("Mistral", None),
        ("Gemma2", "left"),
        ("Gemma2", "gaps"),
        ("GptOss", "left"),
    ],
)
def test_greedy_generation(device, family, padding, cache):
    model = build(family, device)
    options = batch(padding, device) | {"max_new_tokens": 6, "cache_implementation": cache}
    options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    ours, eager = (each.generate(**options) for each in (model, eager_twin(model)))
    assert ours.sequences.tolist() == eager.sequences.tolist()
    assert_same(ours.logits, eager.logits)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("family", ["Gemma2", "Llama4"])
@torch.no_grad()
def test_a_cache_filled_in_pieces(device, family, padding, static):
    model, inputs = build(family, device), batch(padding, device)
    cache = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(model.config, max_cache_len=16)
    real, pieces = inputs.get("attention_mask"), []
    for start, end in itertools.pairwise([0, 2, 3, 7, 8, 12]):
        seen = None if real is None else real[:, :end]
        pieces.append(model(inputs["input_ids"][:, start:end], seen, past_key_values=cache).logits)
    kept = ... if real is None else real.bool()
    assert_same(torch.cat(pieces, 1)[kept], eager_twin(model)(**inputs).logits[kept])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("cached", [0, 4])
@torch.no_grad()
def test_a_last_position_that_is_padding(device, cached, static):
    """Generation reads it. Its window reaches 5, 3 and 1 real tokens."""
    model, tokens = build("Gemma2", device), batch(None, device)["input_ids"]
    real = torch.arange(12, device=device) < torch.tensor([[12], [10], [8]], device=device)
    cache = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(model.config, max_cache_len=16)
    if cached:
        model(tokens[:, :cached], real[:, :cached], past_key_values=cache)
    ours = model(tokens[:, cached:], real, past_key_values=cache).logits
    assert_same(ours[:, -1], eager_twin(model)(tokens, real).logits[:, -1])


@pytest.mark.parametrize("decoded", [5, 12])
def test_cross_attention_keeps_every_query(device, decoded):
    covey.hf.register()
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in sides.items()}
    config = transformers.BartConfig(
        vocab_size=VOCABULARY, d_model=32, init_std=0.15, attn_implementation="covey", **sizes
    )
    model = transformers.BartForConditionalGeneration(config).to(device).eval()
    inputs = batch("right", device)
    inputs["decoder_input_ids"] = torch.randint(VOCABULARY, (3, decoded), device=device)
    assert_same(outcome(model, **inputs), outcome(eager_twin(model), **inputs))


def test_a_vision_model_that_makes_no_mask(device):
    covey.hf.register()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(
        num_hidden_layers=1, image_size=8, patch_size=2, attn_implementation="covey", **sizes
    )
    model = transformers.CLIPVisionModel(config).to(device).eval()
    pixels = torch.randn(2, 3, 8, 8, device=device)
    with torch.backends.cudnn.flags(enabled=False):  # It is slow to load, and may use TF32.
        assert_same(*(each(pixels).last_hidden_state for each in (model, eager_twin(model))))


def test_a_mask_that_no_layer_uses(device):
    model, inputs = build("Qwen2Moe", device, **SMALL_EXPERTS), batch("left", device)
    assert model.config.sliding_window == 0
    real = inputs["attention_mask"]
    assert_same(outcome(model, real, **inputs), outcome(eager_twin(model), real, **inputs))


def test_generation_without_a_cache_after_right_padding(device):
    """generate() counts on from the padding's position of 0, which starts no sequence."""
    model = build("Llama", device)
    options = batch("right", device) | {"max_new_tokens": 3, "use_cache": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    assert_same(*(each.generate(**options).logits for each in (model, eager_twin(model))))


def test_bfloat16_autocast_is_as_near_to_float32_as_eager_is(device):
    model, inputs = build("Llama", device, head_dim=64).train(), batch("left", device)
    eager, real = eager_twin(model), inputs["attention_mask"]
    exact = outcome(eager, real, **inputs)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (outcome(each, real, **inputs) for each in (model, eager))
    del exact["loss"]  # One number can be right by luck.
    for name, right in exact.items():
        assert (ours[name] - right).norm() <= 2 * (theirs[name] - right).norm(), name


@pytest.mark.parametrize("padding", [None, "left"])
def test_gradient_checkpointing(padding):
    model, inputs = build("Llama").train(), batch(padding)
    real = inputs.get("attention_mask")
    eager = outcome(eager_twin(model), real, **inputs)
    model.gradient_checkpointing_enable()
    assert_same(outcome(model, real, **inputs), eager)


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize(
    ("family", "padding", "use_cache", "checkpoints"),
    [
        ("Llama", "left", False, False),
        ("StableLm", "left", False, True),  # transformers 5.27 cannot do this for Llama.
        ("Llama", None, True, False),
        ("Llama", None, False, False),
        ("Mistral", "gaps", False, False),
    ],
)
def test_a_training_step_compiles_as_one_graph(family, padding, use_cache, checkpoints):
    model, inputs = build(family).train(), batch(padding)
    if padding is None:
        inputs["position_ids"] = packed_positions("cpu")
    real = inputs.get("attention_mask")
    eager = outcome(eager_twin(model), real, **inputs, use_cache=False)
    if checkpoints:
        model.gradient_checkpointing_enable()
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same(outcome(model, real, **inputs, use_cache=use_cache), eager)


@pytest.mark.usefixtures("_compile_afresh")
def test_a_compiled_last_position_that_is_padding():
    model, inputs = build("Llama"), batch("right")
    last = torch.arange(12).expand(3, 12) == 11
    eager = outcome(eager_twin(model), last, **inputs)
    model.compile(backend="aot_eager", fullgraph=True)
    assert_same(outcome(model, last, **inputs), eager)


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_compiled_generation(family):
    model = build(family)
    options = batch("left") | {"max_new_tokens": 4, "cache_implementation": "static"}
    eager = eager_twin(model).generate(**options)
    compiling = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    compiling._compile_all_devices = True
    assert model.generate(**options, compile_config=compiling).equal(eager)
    # A sliding cache counts on the host, so its second step is compiled again, for any count.
    assert 0 < torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 2
