"""generate_batch on covey's pages, against generate with eager attention."""

import dataclasses
import re

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import initialization
from transformers.generation.continuous_batching.model_runner import ModelRunner

import covey
from hf_checks import VOCABULARY, build, eager_twin

NEW_TOKENS = 6
FIELDS = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
LATENTS = {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 8}
LATENTS |= {"kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 12}


def prompts():
    """Some take several steps, and two start with the same pages."""
    rows = [torch.randint(3, VOCABULARY, (length,)).tolist() for length in (21, 1, 6, 13)]
    return [*rows, rows[0][:10]]


def generate_batch(model, rows, **settings):
    size = {"page_size" if "page_size" in FIELDS else "block_size": 4}
    batching = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=12, **size, **settings)
    generating = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(rows, generating, batching, progress_bar=False)
    return list(results.values())


def assert_gives_the_tokens_of_generate(model, **settings):
    rows, twin = prompts(), eager_twin(model)
    results = generate_batch(model, rows, **settings)
    assert [result.error for result in results] == [None] * len(rows)
    for row, result in zip(rows, results, strict=True):
        alone = twin.generate(torch.tensor([row], device=model.device), max_new_tokens=NEW_TOKENS)
        assert result.generated_tokens == alone[0, len(row) :].tolist()
    assert model.config._attn_implementation == "covey"


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Gemma2", "GptOss"])
def test_it_gives_the_tokens_of_generate_and_copies_no_cache(device, family, monkeypatch):
    attend, page_sizes, storages = covey.varlen_attention, set(), set()

    def watch(q, k, v, **options):
        if "page_table" in options:
            page_sizes.add(k.shape[1])
            storages.add(k.untyped_storage().nbytes() >= 64 * 4 * k[0, 0].nbytes)
        else:
            assert len(k) == len(q)
        return attend(q, k, v, **options)

    monkeypatch.setattr(covey, "varlen_attention", watch)
    assert_gives_the_tokens_of_generate(build(family, device))
    assert page_sizes == {1, 4}
    assert storages == {True}


@pytest.mark.parametrize(
    ("family", "changes", "may_capture"),
    [
        ("Llama", {}, True),
        ("Llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, False),
        ("GptOss", {}, False),
        ("GptOss", {"experts_implementation": "covey"}, True),
    ],
)
def test_no_graph_captures_a_read_on_the_host(device, family, changes, may_capture, monkeypatch):
    decide, asked = initialization.decide_use_cuda_graphs, []

    def watch(cb_config, **facts):
        asked.append(cb_config.use_cuda_graph)
        decide(cb_config, **facts)

    monkeypatch.setattr(initialization, "decide_use_cuda_graphs", watch)
    assert_gives_the_tokens_of_generate(build(family, device, **changes))
    assert asked == [None if may_capture and device == "cuda" else False]


def test_without_a_block_table(device):
    assert_gives_the_tokens_of_generate(build("GptOss", device), max_blocks_per_request=0)


def test_steps_that_are_padded_as_for_a_graph(monkeypatch):
    always = property(lambda _: True, lambda *_: None)
    monkeypatch.setattr(ModelRunner, "pad_inputs", always, raising=False)
    padding = {"q_padding_interval_size": 8, "kv_padding_interval_size": 16}
    assert_gives_the_tokens_of_generate(build("Gemma2"), **padding)


@pytest.mark.skipif("page_size" not in FIELDS, reason="this transformers has no cache of latents")
def test_a_cache_of_latents():
    assert_gives_the_tokens_of_generate(build("DeepseekV3", **LATENTS))


@pytest.mark.parametrize(
    ("family", "cause"),
    [("DiffLlama", "attends twice|changes its keys or values"), ("Doge", "a mask of its own")],
)
def test_what_pages_cannot_hold_is_refused(family, cause):
    (result,) = generate_batch(build(family), prompts()[:1])
    assert re.search(cause, result.error)


def test_other_implementations_batch_as_before():
    model, rows = build("Mistral"), prompts()
    ours, eager = (generate_batch(each, rows) for each in (model, eager_twin(model)))
    assert [x.generated_tokens for x in ours] == [x.generated_tokens for x in eager]


def test_a_direct_call_beside_a_manager_is_right_or_refused():
    model, row = build("Mistral"), torch.tensor(prompts()[:1])
    expected = model(row).logits
    room = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=12)
    model.init_continuous_batching(GenerationConfig(eos_token_id=-1), room)
    if model.config._attn_implementation != "covey":
        with pytest.raises(NotImplementedError, match="set up for continuous batching"):
            model(row)
        generate_batch(model, prompts())
    assert model(row).logits.equal(expected)
