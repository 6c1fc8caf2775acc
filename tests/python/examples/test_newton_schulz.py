"""The example, on a small generated checkpoint."""

import importlib.util
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

SHAPES = {
    "embeddings.word_embeddings.weight": (100, 48),
    "wte.weight": (100, 48),
    "layer.0.query.weight": (48, 48),
    "layer.0.query.bias": (48,),
    "layer.0.norm.weight": (48,),
    "layer.0.up.weight": (136, 48),
    "layer.0.down.weight": (45, 131),
}


@pytest.fixture
def example():
    path = Path(__file__).parents[3] / "examples" / "newton_schulz.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def checkpoint(tmp_path):
    path = str(tmp_path / "model.safetensors")
    save_file({name: torch.randn(shape) for name, shape in SHAPES.items()}, path)
    return path


def test_checks_and_times_the_linear_layers(example, checkpoint, device, capsys):
    assert example.main([checkpoint, "--device", device]) == 0
    printed = capsys.readouterr().out
    assert "3 matrices" in printed
    assert "agrees with the torch loop" in printed
    assert "times as fast" in printed


def test_result_is_nearly_orthogonal(example, device):
    (x,) = example.covey_steps([example.starting_point(torch.randn(136, 48), device)], 5)
    singular_values = torch.linalg.svdvals(x.cpu().double())
    # Muon's polynomial trades convergence for speed: its values settle between 0.68 and 1.21.
    assert 0.65 < singular_values.min() <= singular_values.max() < 1.25


def test_notices_a_wrong_result(example, checkpoint, monkeypatch, capsys):
    right = example.covey_steps
    monkeypatch.setattr(example, "covey_steps", lambda X, steps: right(X, steps - 1))
    assert example.main([checkpoint, "--device", "cpu"]) == 1
    assert "differs from the torch loop" in capsys.readouterr().out


def test_names_a_file_that_it_cannot_read(example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        example.main([str(tmp_path / "absent.safetensors")])
    assert "cannot read" in capsys.readouterr().err
