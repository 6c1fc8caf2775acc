"""The example whose tables a Triton kernel writes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"

ON_THE_CPU = """
import torch, covey, lora_table
layer = lora_table.random_layer(64, 40, [8, 3, 16, 5, 24], "cpu")
tokens = torch.randn(50, 64, dtype=lora_table.DTYPE)
for adapters in ([0, 1, 2, 3, 4], [1, 4], [2]):
    routing = torch.tensor(adapters * 50)[:50]
    lora_table.check(layer, tokens, routing, layer(tokens, routing))
    covey.check_errors()
    assert layer.record_count == len(adapters)
"""


@pytest.mark.gpu
def test_replays_match_torch(capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import lora_table

    lora_table.main()
    assert capsys.readouterr().out.count("matches torch") == 4


def test_layer_under_tritons_interpreter():
    """In a new process, because Triton reads its setting on import."""
    script = f"import sys; sys.path.append({str(EXAMPLES)!r})\n{ON_THE_CPU}"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
