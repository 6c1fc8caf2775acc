"""The keywords that reach an attention call are applied, known to be harmless, or refused."""

import ast
import re
from pathlib import Path

import pytest
import torch
import transformers

import covey
from covey.hf import _keywords
from hf_checks import DECODER, assert_same, batch, build, eager_twin, refused

IMAGE = 96
TOWER = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.15}


def test_an_unknown_keyword_is_refused_by_name():
    model, inputs = build("Llama"), batch(None)
    with refused("temperature_of_scores, a keyword of LlamaAttention"):
        model(**inputs, temperature_of_scores=0.5)
    assert model(**inputs, temperature_of_scores=None).logits.equal(model(**inputs).logits)


def test_a_keyword_declared_harmless():
    model, inputs = build("Llama"), batch(None)
    with pytest.raises(TypeError, match="list of names"):
        covey.hf.register(harmless="name_of_the_task")
    covey.hf.register(harmless=["name_of_the_task"])
    covey.hf.register()
    assert model(**inputs, name_of_the_task="qa").logits.equal(model(**inputs).logits)


def test_what_a_trainer_and_a_tokenizer_add():
    model, inputs = build("Llama"), batch(None)
    tokens = inputs["input_ids"]
    inputs |= {"labels": tokens, "shift_labels": tokens, "num_items_in_batch": 30}
    inputs |= {"token_type_ids": tokens * 0, "output_hidden_states": True, "return_dict": True}
    assert_same(model(**inputs).loss, eager_twin(model)(**inputs).loss)


def test_every_keyword_that_a_model_names_has_been_judged():
    names = set(transformers.utils.TransformersKwargs.__annotations__)
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        calls = re.findall(r"= (attention_interface\(\n.*?\n +\))\n", path.read_text(), re.DOTALL)
        for call in calls:
            names |= {keyword.arg for keyword in ast.parse(call).body[0].value.keywords}
    assert {"s_aux", "softcap"} < names
    named = {"query", "key", "value", "attention_mask", "dropout", "scaling", None}
    assert names - named - _keywords.KNOWN - _keywords.LACKING.keys() == set()


def qwen(device):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    config = transformers.Qwen2_5_VLConfig(
        text_config=DECODER | {"rope_parameters": rope},
        vision_config=TOWER | {"depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 64},
        image_token_id=IMAGE,
    )
    image = {
        "pixel_values": torch.randn(16, 24, device=device),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=device),
    }
    return transformers.Qwen2_5_VLForConditionalGeneration(config), image, 4


def llava(device):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8, "patch_size": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**DECODER),
        vision_config=transformers.SiglipVisionConfig(**TOWER, **sizes),
        vision_feature_select_strategy="full",
        image_token_id=IMAGE,
    )
    image = {"pixel_values": torch.randn(1, 3, 8, 8, device=device)}
    return transformers.LlavaForConditionalGeneration(config), image, 16


@pytest.mark.parametrize(("make", "second"), [(qwen, 3), (qwen, 10), (llava, 3)])
@torch.no_grad()
def test_a_vision_tower_ignores_the_offsets_of_the_text(device, make, second):
    """With a second sequence of 10, Qwen's text is exactly as long as its image."""
    covey.hf.register()
    model, image, places = make(device)
    eager = eager_twin(model.to(device).eval())
    model.set_attn_implementation("covey")
    sequences = [[5, *[IMAGE] * places, 6], list(range(7, 7 + second))]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": sequence} for sequence in sequences])
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}

    def alone(sequence, **others):
        tokens = torch.tensor([sequence], device=device)
        positions = torch.arange(len(sequence), device=device)[None]
        return eager(input_ids=tokens, position_ids=positions, **others).logits

    with torch.backends.cudnn.flags(enabled=False):  # It is slow to load, and may use TF32.
        apart = torch.cat([alone(sequences[0], **image), alone(sequences[1])], 1)
        assert_same(model(**inputs, **image).logits, apart)


@pytest.mark.parametrize("shape", [(1, 5), (3, 1, 5), (4, 1, 5)])
@torch.no_grad()
def test_a_row_packed_by_positions_with_coordinates(shape):
    covey.hf.register()
    model, tokens = qwen("cpu")[0].eval(), torch.arange(5, 10)[None]
    eager = eager_twin(model)
    model.set_attn_implementation("covey")
    packed = model(tokens, position_ids=torch.tensor([0, 1, 2, 0, 1]).expand(shape)).logits
    assert_same(packed, torch.cat([eager(each).logits for each in tokens.split(3, 1)], 1))
    in_an_image = torch.tensor([[[0, 1, 1, 1, 1]], [[0, 1, 1, 2, 2]], [[0, 1, 2, 1, 2]]])
    assert_same(*(each(tokens, position_ids=in_an_image).logits for each in (model, eager)))
