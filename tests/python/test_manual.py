"""Runs the snippets of a page of the manual in order. They assert what they claim."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["ragged.md", "attention.md"])
def test_snippets(device, page):
    snippets = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert snippets
    exec("".join(snippets).replace('"cuda"', repr(device)), {})
