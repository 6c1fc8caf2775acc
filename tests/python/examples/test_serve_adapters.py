"""The example gives each request its own adapter, as PEFT does."""

import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[3] / "examples" / "serve_adapters.py"))


def test_each_adapter_generates_pefts_tokens_and_no_other_adapters(example, device):
    found, expected = example["generate_both_ways"](["code", "law", "__base__", "poems"], device)
    assert found.equal(expected)
    assert len(found.unique(dim=0)) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "use_dora": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
)
def test_what_is_not_plain_lora_is_refused(example, options):
    adapted = example["new_adapted_model"]("cpu")
    adapted.add_adapter("other", example["peft"].LoraConfig(**options))
    with pytest.raises(ValueError, match=r"not (plain|by) LoRA"):
        example["serve"](adapted)
