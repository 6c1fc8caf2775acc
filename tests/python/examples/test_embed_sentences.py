"""The example, on the real model. It is downloaded, so these stay out of the offline GPU run."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import covey


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[3] / "examples" / "embed_sentences.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


def test_embeddings_match_the_models_eager_attention(example):
    arguments = example.SENTENCES, example.DEFAULT_MODEL, "cpu"
    with mock.patch.object(covey, "batched_attention", wraps=covey.batched_attention) as spy:
        ours, eager = example.embed(*arguments), example.embed(*arguments, "eager")
    assert spy.call_count == 6  # One for each layer.
    torch.testing.assert_close(ours, eager, rtol=0, atol=1e-6)


def test_prints_a_neighbour_on_the_same_subject(example, capsys):
    example.main(["--device", "cpu"])
    neighbours = [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()[1::2]]
    assert [example.SENTENCES.index(sentence) for sentence in neighbours] == [2, 4, 0, 5, 1, 3]
