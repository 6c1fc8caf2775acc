"""The script that compares transformers' architectures with their eager code, on a sample."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import covey

ROOT = Path(__file__).parents[3]
# Each does something unusual with its mask, its positions or the implementation's name.
EXPECTED = {
    "t5": "matches",
    "gemma3": "matches",
    "deepseek_v4": "matches",
    "decision_transformer": "matches",
    "muse_glimmer_assistant": "matches",
    "gpt_neo": "own attention",
}


def test_a_sample(device, tmp_path):
    record, page = tmp_path / "record.json", tmp_path / "page.md"
    command = [sys.executable, "-m", "tests.architectures", *EXPECTED, "--sample", "3"]
    command += ["--device", device, "--record", record, "--page", page, "--seconds", "30"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    verdicts = json.loads(record.read_text())
    assert {name: verdicts[name][0] for name in EXPECTED} == EXPECTED, run.stdout
    assert all(f"`{name}`" in page.read_text() for name in verdicts)


@pytest.mark.parametrize(
    ("lost", "check"), [("key_mask", "forward"), ("causal", "forward"), ("dropout", "dropout")]
)
def test_an_option_that_is_lost_shows(lost, check, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests")
    from architectures.sweep import judge

    def without_it(function):
        return lambda *args, **options: function(*args, **options | {lost: nothing[lost]})

    nothing = {"key_mask": None, "causal": False, "dropout": 0.0}
    covey.hf.register()
    if lost == "dropout":  # The script stands between the layer and the kernel for this one.
        interface = transformers.AttentionInterface._global_mapping
        monkeypatch.setitem(interface, "covey", without_it(interface["covey"]))
    else:
        monkeypatch.setattr(covey, "batched_attention", without_it(covey.batched_attention))
    verdict = judge("gpt2", "cpu", 60)
    assert (verdict.status, verdict.detail.partition(":")[0]) == ("wrong", check)
