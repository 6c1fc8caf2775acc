"""The example's adapters learn their task, and leave the model's own weights alone."""

import runpy
from pathlib import Path


def test_the_adapters_alone_turn_the_counting_round(device):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "finetune_experts.py"))
    found = example["fine_tune"](60, device)
    assert found["trained"][0] > 0.9 > 0.5 > found["trained"][1]
    assert found["fine-tuned"][1] > 0.9
    assert found["adapters disabled"] == found["trained"]
    assert found["loaded without covey"][1] > 0.9
