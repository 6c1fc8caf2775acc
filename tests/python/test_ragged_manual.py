"""Runs the snippets of docs/ragged.md in order. They assert what they claim."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "ragged.md"


def test_snippets(device):
    snippets = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert snippets
    exec("".join(snippets).replace('"cuda"', repr(device)), {})
