"""What the manual names exists: links, commands, files, functions and limits."""

import re
import tomllib

import pytest
from pages import PAGES, ROOT, anchors, prose, snippets

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    """The file and the anchor of each link within the project."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def commands(page):
    """The lines of its shell snippets, and whatever it sets as code within a sentence."""
    lines = [line for _, code in snippets(page, "sh") for line in code.splitlines()]
    return [line.partition(" #")[0] for line in lines] + re.findall(r"`([^`]+)`", prose(page))


def named(page, pattern):
    return {name for command in commands(page) for name in re.findall(pattern, command)}


@each_page
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(prose(path)), f"{path.name}#{anchor}"


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}


@each_page
def test_make_has_the_targets(page):
    targets = set(re.findall(r"^([a-z][\w-]*):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    assert set(" ".join(named(page, r"^make((?: [a-z][\w-]*)+)")).split()) <= targets


@each_page
def test_the_package_has_the_extras(page):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert named(page, r'pip install "(?:\.|covey)\[(\w+)\]') <= {*project["optional-dependencies"]}


@each_page
def test_files_and_programs_exist(page):
    folders = "src|python|tests|examples|bench|include|cmake"
    paths = named(page, rf"(?:^| )((?:{folders})/[\w./*-]*[\w*])")
    paths |= {f"tests/c/*/{name}.c" for name in named(page, r"^build/tests/(test_\w+)")}
    paths |= {f"bench/{name}.py" for name in named(page, r"-m bench\.(\w+)")}
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_limits_are_the_headers():
    header = (ROOT / "include" / "covey.h").read_text()
    defined = {
        (name, 1 << int(shift) if shift else int(number))
        for name, shift, number in re.findall(
            r"#define (COVEY_MAX_\w+) (?:\(INT64_C\(1\) << (\d+)\)|(\d+))", header
        )
    }
    rows = re.findall(r"2\^(\d+) \| `(COVEY_MAX_\w+)`", prose(ROOT / "docs" / "limits.md"))
    assert rows
    assert {(name, 1 << int(power)) for power, name in rows} == defined


def test_each_example_is_described_and_tested():
    described = (ROOT / "docs" / "examples.md").read_text()
    runners = [*(ROOT / "tests").rglob("*.py"), ROOT / "examples" / "CMakeLists.txt"]
    tested = "".join(path.read_text() for path in runners)
    programs = [*(ROOT / "examples").rglob("*.py"), *(ROOT / "examples").glob("*.c*")]
    assert programs
    for path in programs:
        assert path.name in described
        runs = (f'"{path.name}"', f"import {path.stem}", f"COMMAND {path.stem})")
        assert any(run in tested for run in runs), path.name
