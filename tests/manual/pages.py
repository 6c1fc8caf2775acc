"""The manual's pages, parsed."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(markdown):
    """GitHub's name for each heading of a text that has no code blocks."""
    headings = re.findall(r"^#+ (.*)", markdown, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def snippets(page, *languages):
    """Each code block in one of these languages, after the anchor of its section."""
    text = page.read_text()
    return [
        (anchors(FENCE.sub("", text[: block.start()]))[-1], block[2])
        for block in FENCE.finditer(text)
        if block[1] in languages
    ]
