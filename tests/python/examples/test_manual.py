"""Runs each page's Python snippets in order. They assert what they claim."""

import re
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[3]
SNIPPETS = {
    page.name: code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (code := "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
}
TESTED_APART = {"README.md", "extending.md", "pyg.md", "transformers.md"}


def run_snippets(page, device):
    names = {}
    exec(compile(SNIPPETS[page].replace('"cuda"', repr(device)), page, "exec"), names)
    return names


@pytest.mark.parametrize("page", sorted(SNIPPETS.keys() - TESTED_APART))
def test_snippets(device, page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)  # For the benchmark.
    run_snippets(page, device)


def test_readme_snippet(device):
    names = run_snippets("README.md", device)
    for a, b, d in zip(names["A"], names["B"], names["D"], strict=True):
        assert d.double().allclose(a.double() @ b.double(), rtol=2**-10, atol=1e-3)
    for name, shape in {
        "y": (322, 32),
        "out": (322, 1, 64),
        "attended": (2, 1, 161, 64),
        "z": (322, 64),
    }.items():
        assert names[name].shape == shape
        assert names[name].isfinite().all()


def test_extending_snippet_finds_the_header_and_the_library():
    """The test of examples/extension compiles with the same flags."""
    with mock.patch("torch.utils.cpp_extension.load") as load:
        run_snippets("extending.md", "cpu")
    flags = load.call_args.kwargs
    assert Path(*flags["extra_include_paths"], "covey.h").exists()
    assert Path(flags["extra_ldflags"][0].removeprefix("-L"), "libcovey.so").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pyg_snippets(device):
    pytest.importorskip("torch_geometric")
    run_snippets("pyg.md", device)


def test_transformers_snippets():
    pytest.importorskip("transformers")
    run_snippets("transformers.md", "cpu")
