"""Which kernels a mask takes, which tensors they get, and how often the host reads one."""

import sys
from functools import partial

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

import covey
from hf_checks import VOCABULARY, batch, build

READS = {"tolist", "item", "__bool__", "__int__", "__index__", "nonzero", "cpu", "numpy"}


class Reads(TorchFunctionMode):
    """Lists the functions of covey.hf that read a tensor, which on a GPU means a wait."""

    def __init__(self):
        super().__init__()
        self.readers = []

    def __torch_function__(self, function, _, args=(), kwargs=None):
        caller = sys._getframe(1)
        if function.__name__ in READS and caller.f_globals["__name__"].startswith("covey.hf"):
            is_free = caller.f_code.co_name == "enforce" and args[0].is_cpu
            self.readers += [] if is_free else [caller.f_code.co_name]
        return function(*args, **kwargs or {})


@pytest.fixture
def calls(monkeypatch):
    """The function's name, q, k, v and the options of each call that a layer makes."""
    made = []

    def spy(function, q, k, v, *offsets, **options):
        if options:
            made.append((function.__name__, q, k, v, options))
        return function(q, k, v, *offsets, **options)

    for name in ("batched_attention", "varlen_attention"):
        monkeypatch.setattr(covey, name, partial(spy, getattr(covey, name)))
    return made


def routes(calls):
    return {"mask" if options.get("bias") is not None else name for name, *_, options in calls}


def memory(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.mark.parametrize("padding", [None, "left", "gaps"])
@pytest.mark.parametrize("family", ["Llama", "Gemma2", "GptOss", "Bert", "ModernBert"])
def test_a_padded_batch_takes_the_plain_kernels_with_no_wait(device, calls, family, padding):
    model, inputs = build(family, device), batch(padding, device)
    with Reads() as reads:
        model(**inputs)
    assert (routes(calls), reads.readers) == ({"batched_attention"}, [])


@pytest.mark.parametrize("family", ["Llama", "Llama4", "Bert"])
def test_a_padded_batch_of_fake_tensors(family):
    model, inputs = build(family), batch("gaps")
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        logits = model(**{name: mode.from_tensor(x) for name, x in inputs.items()}).logits
    assert logits.shape == (3, 12, VOCABULARY)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_generation_reads_the_cache_in_place_and_waits_once(device, calls, family, padding, static):
    model, inputs = build(family, device), batch(padding, device)
    cache = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(model.config, max_cache_len=20)
        cache.early_initialization(3, 2, 16, torch.float32, device)
    with Reads() as reads:
        model.generate(**inputs, past_key_values=cache, max_new_tokens=4, disable_compile=True)
    assert (routes(calls), reads.readers) == ({"batched_attention"}, ["_read"])
    for (_, _, k, v, _), layer in zip(calls[-2:], cache.layers, strict=True):
        assert (memory(k), memory(v)) == (memory(layer.keys), memory(layer.values))


@pytest.mark.parametrize(
    ("rows", "use_cache", "route"),
    [(1, True, "varlen_attention"), (3, False, "varlen_attention"), (3, True, "mask")],
)
@pytest.mark.parametrize("masked", [False, True])
def test_a_packed_row_is_not_copied_and_waits_once(device, calls, masked, rows, use_cache, route):
    model, tokens = build("Gemma2", device), batch(None, device)["input_ids"][:rows]
    values = []
    projection = model.model.layers[-1].self_attn.v_proj
    projection.register_forward_hook(lambda _, __, output: values.append(output))
    positions = torch.arange(12, device=device)[None] % 5
    with Reads() as reads:
        mask = torch.ones_like(tokens) if masked else None
        cache = model(tokens, mask, positions, use_cache=use_cache).past_key_values
    assert (routes(calls), reads.readers) == ({route}, ["_read"])
    assert memory(calls[-1][3]) == memory(cache.layers[-1].values if use_cache else values[0])


def test_chunks_need_no_wait(device, calls):
    model, inputs = build("Llama4", device), batch(None, device)
    with Reads() as reads:
        model(inputs["input_ids"][:1])
    assert (routes(calls), reads.readers) == ({"varlen_attention"}, [])


def test_a_position_bias_goes_as_it_is(device, calls):
    covey.hf.register()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, attn_implementation="covey", **sizes)
    transformers.T5EncoderModel(config).to(device)(**batch("gaps", device))
    ((*_, options),) = calls
    assert (options["bias"].shape, options["key_mask"].shape) == ((1, 2, 12, 12), (3, 12))
