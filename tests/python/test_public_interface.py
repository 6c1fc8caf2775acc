"""Everything public, against tests/interface, where a line may be added but never changed."""

import inspect
import re
import subprocess
from pathlib import Path

import torch

import covey
import covey.ops

PINNED = Path(__file__).parents[1] / "interface"
HEADER = Path(covey.get_include()) / "covey.h"


def c_declarations():
    """Each function, limit, enumerator and field, in order and with its type."""
    text = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    lines = re.findall(r"^#define COVEY_MAX_.*", text, re.MULTILINE)
    for kind, name, body in re.findall(r"typedef (struct|enum) (\w+) \{(.*?)\}", text, re.DOTALL):
        members = filter(str.strip, body.split(";" if kind == "struct" else ","))
        lines += [f"{name} {place}: {member}" for place, member in enumerate(members)]
    lines += re.findall(r"^COVEY_API ([^;]*);", text, re.MULTILINE)
    return [" ".join(line.split()) for line in lines]


def describe(name, value):
    if inspect.isclass(value):
        members = getattr(value, "_fields", None) or [x for x in vars(value) if x[0] != "_"]
        return f"class {name}: {', '.join(members)}"
    if not callable(value):
        return name
    signature = inspect.signature(value)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def python_signatures():
    stub = (Path(covey.__file__).parent / "_native.pyi").read_text()
    run = re.search(r"def run\((.*?)\) ->", stub, re.DOTALL)[1]
    return [
        describe(f"{module.__name__}.{name}", getattr(module, name))
        for module in (covey, covey.compat, covey.hf)
        for name in module.__all__
    ] + [f"covey.Plan.run({', '.join(re.findall(r'(?m)^ +([*a-zA-Z]+)', run))})"]


def operator_schemas():
    return sorted(str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("covey::"))


def pinned(name):
    return (PINNED / name).read_text().splitlines()


def test_the_header():
    assert c_declarations() == pinned("c.txt")


def test_the_exported_symbols():
    library = Path(covey.get_library_dir()) / "libcovey.so"
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    functions = re.findall(r"(covey_\w+)\(", "\n".join(pinned("c.txt")))
    assert sorted(line.split()[-1] for line in listing.splitlines()) == sorted(functions)


def test_the_python_signatures():
    assert python_signatures() == pinned("python.txt")


def test_the_operators():
    assert operator_schemas() == pinned("operators.txt")
