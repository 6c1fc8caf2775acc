"""Runs the snippets of a page of the manual in order. They assert what they claim."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def run_snippets(page, device):
    snippets = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert snippets
    exec("".join(snippets).replace('"cuda"', repr(device)), {})


@pytest.mark.parametrize("page", ["ragged.md", "attention.md", "experts.md"])
def test_snippets(device, page):
    run_snippets(page, device)


def test_transformers_snippets():
    pytest.importorskip("transformers")
    run_snippets("transformers.md", "cpu")
