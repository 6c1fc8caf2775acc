"""Each folder of C code includes only the folders below it, and no modules include each other."""

import graphlib
import re
from pathlib import PurePosixPath

import pytest
from pages import ROOT

OPERATIONS = {"gemm", "attention", "moe", "lora", "quantize"}

# What a folder may include beside itself. The binding's and the kernels' folders mirror these.
BELOW = {
    "core": set(),
    "gemm": {"core"},
    "attention": {"core", "gemm"},
    "moe": {"core", "gemm"},
    "lora": {"core", "gemm", "moe"},
    "quantize": {"core"},
    "cpu": {"core", *OPERATIONS},
    "cuda": {"core", *OPERATIONS},
}


def sources():
    """The text of each file, by the name that an include gives it."""
    return {
        path.relative_to(base).as_posix(): path.read_text()
        for base, folder in [(ROOT / "src", "."), (ROOT / "python", "native")]
        for path in (base / folder).rglob("*")
        if path.suffix in {".c", ".h", ".cu", ".cuh"}
    }


def includes(files):
    for name, text in files.items():
        for included in re.findall(r'^\s*#\s*include "([^"]+)"', text, re.MULTILINE):
            if included != "covey.h":
                yield name, included


def place(name):
    """A file's tree, which is "" for the library's host code, and its folder there."""
    folders = list(PurePosixPath(name).parent.parts)
    tree = folders.pop(0) if folders[0] in {"native", "kernels"} else ""
    if not folders:
        # At the top of a tree, a header serves all folders and a source puts them together.
        return tree, "core" if name.endswith(".h") else None
    return tree, folders[0].replace("common", "core")


def may_include(name, included):
    (tree, folder), (its_tree, its_folder) = place(name), place(included)
    allowed = {folder, *BELOW[folder]} if folder else {"core", *OPERATIONS}
    return its_tree in {tree, ""} and its_folder in allowed


def upward_includes(files):
    return [
        (name, included)
        for name, included in includes(files)
        if included not in files or not may_include(name, included)
    ]


def module_cycle(files):
    """A source and its header are one module."""
    order = graphlib.TopologicalSorter()
    for pair in includes(files):
        module, used = (name.rpartition(".")[0] for name in pair)
        if module != used:
            order.add(module, used)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def planted(name, included):
    files = sources()
    files.setdefault(included, "")
    files[name] = files.get(name, "") + f'#include "{included}"\n'
    return files


def test_folders_include_only_those_below():
    assert upward_includes(sources()) == []


def test_modules_form_no_cycle():
    assert module_cycle(sources()) == []


@pytest.mark.parametrize(
    ("name", "included"),
    [
        ("core/backend.h", "gemm/call.h"),
        ("core/context.c", "cpu/context.h"),
        ("gemm/plan.c", "cpu/pool.h"),
        ("gemm/plan.c", "moe/step.h"),
        ("moe/moe.c", "attention/call.h"),
        ("attention/choose.c", "cuda/driver.h"),
        ("cpu/context.c", "cuda/driver.h"),
        ("cuda/context.c", "kernels/common/ptx.cuh"),
        ("kernels/common/ptx.cuh", "gemm/call.h"),
        ("native/core/new.c", "native/gemm/new.h"),
        ("native/module.c", "cpu/pool.h"),
    ],
)
def test_a_planted_upward_include_is_found(name, included):
    assert (name, included) in upward_includes(planted(name, included))


def test_a_planted_cycle_is_found():
    assert "cpu/pool" in module_cycle(planted("cpu/pool.c", "cpu/context.h"))
