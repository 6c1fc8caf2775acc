"""Everything public, against tests/interface. What is pinned there may grow, but never change."""

import ast
import inspect
import re
import subprocess
from pathlib import Path

import pytest
import torch

import covey
import covey.ops

PINNED = Path(__file__).parents[2] / "interface"
HEADER = Path(covey.get_include()) / "covey.h"


def c_declarations(header):
    """Each function, limit, enumerator and field, in order and with its type."""
    text = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    lines = re.findall(r"^#define COVEY_MAX_.*", text, re.MULTILINE)
    for kind, name, body in re.findall(r"typedef (struct|enum) (\w+) \{(.*?)\}", text, re.DOTALL):
        members = filter(str.strip, body.split(";" if kind == "struct" else ","))
        lines += [f"{name} {place}: {member}" for place, member in enumerate(members)]
    lines += re.findall(r"^COVEY_API ([^;]*);", text, re.MULTILINE)
    return [" ".join(line.split()) for line in lines]


def describe(name, value):
    if hasattr(value, "_fields"):  # Callers unpack it, so it cannot grow.
        return f"tuple {name}: {', '.join(value._fields)}"
    if inspect.isclass(value):
        return f"class {name}: {', '.join(x for x in vars(value) if x[0] != '_')}"
    if not callable(value):
        return name
    signature = inspect.signature(value)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def plan_run_signature():
    stub = ast.parse((Path(covey.__file__).parent / "_native.pyi").read_text())
    run = next(x for x in ast.walk(stub) if isinstance(x, ast.FunctionDef) and x.name == "run")
    for parameter in ast.walk(run.args):
        parameter.annotation = None
    return f"covey.Plan.run({ast.unparse(run.args)})"


def python_signatures():
    return [
        describe(f"{module.__name__}.{name}", getattr(module, name))
        for module in (covey, covey.compat, covey.hf, covey.pyg)
        for name in module.__all__
    ] + [plan_run_signature(), describe("covey.optim.Muon", covey.optim.Muon.__init__)]


def operator_schemas():
    return sorted(str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("covey::"))


def pinned(name):
    return (PINNED / name).read_text().splitlines()


def broken_declarations(promised, present):
    """Reserved words may get a meaning. test_interface.c holds their records to their sizes."""
    reserved = [x for x in promised if re.search(r": \w+ reserved\b", x)]
    broken = [x for x in promised if x not in present and x not in reserved]
    fields = [x for x in promised if re.match(r"covey_\w+ \d+: (?!COVEY_)", x)]
    growing = reserved + [x for x in fields if x.endswith(" 0: size_t size")]
    fixed = {x.split()[0] for x in fields} - {x.split()[0] for x in growing}
    added = [x for x in present if x not in promised and re.match(r"\w+ \d+: ", x)]
    return broken + [x for x in added if x.split()[0] in fixed]


def parameters_of(signature):
    """Those that may come by position, in order, and the keywords; each with its default."""
    given = ast.parse(f"def f{signature[signature.index('(') :]}: pass").body[0].args
    by_position = [x.arg + "/" for x in given.posonlyargs] + [x.arg for x in given.args]
    defaults = [None] * (len(by_position) - len(given.defaults)) + given.defaults
    pairs = zip(
        by_position + [x.arg for x in given.kwonlyargs], defaults + given.kw_defaults, strict=True
    )
    every = [(name, default and ast.unparse(default)) for name, default in pairs]
    return every[: len(by_position)], set(every)


def python_keeps(old, new):
    if old.startswith("class "):
        (name, members), (new_name, new_members) = old.split(":"), new.partition(":")[::2]
        return name == new_name and set(members.split(",")) <= set(new_members.split(","))
    if "(" not in old or not new.startswith(old[: old.index("(") + 1]):
        return old == new
    (places, every), (new_places, new_every) = parameters_of(old), parameters_of(new)
    optional = all(default for _, default in new_every - every)
    return new_places[: len(places)] == places and every <= new_every and optional


def operator_keeps(old, new):
    def parts(text):
        schema = torch._C.parse_schema(text)
        arguments = [
            (
                x.name,
                str(x.real_type),
                x.kwarg_only,
                x.is_write,
                x.has_default_value(),
                x.default_value,
            )
            for x in schema.arguments
        ]
        return (schema.name, schema.overload_name, text.partition("->")[2]), arguments, schema

    (identity, arguments, _), (new_identity, new_arguments, schema) = parts(old), parts(new)
    optional = all(x.has_default_value() for x in schema.arguments[len(arguments) :])
    return identity == new_identity and new_arguments[: len(arguments)] == arguments and optional


def broken_lines(promised, present, keeps):
    return [old for old in promised if not any(keeps(old, new) for new in present)]


def test_the_header():
    assert broken_declarations(pinned("c.txt"), c_declarations(HEADER.read_text())) == []


def test_the_exported_symbols():
    library = Path(covey.get_library_dir()) / "libcovey.so"
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    functions = re.findall(r"(covey_\w+)\(", "\n".join(c_declarations(HEADER.read_text())))
    assert sorted(line.split()[-1] for line in listing.splitlines()) == sorted(functions)


def test_the_python_signatures():
    assert broken_lines(pinned("python.txt"), python_signatures(), python_keeps) == []


def test_the_operators():
    assert broken_lines(pinned("operators.txt"), operator_schemas(), operator_keeps) == []


SMALL_HEADER = """
#define COVEY_MAX_SIDE 8
typedef enum covey_kind { COVEY_ONE = 0, COVEY_TWO = 1 } covey_kind;
typedef struct covey_pair { int x; int y; } covey_pair;
typedef struct covey_record { int m; int64_t reserved[2]; } covey_record;
typedef struct covey_options { size_t size; int first; int last; } covey_options;
COVEY_API int covey_run(int count);
"""


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        ("int last;", "int last; int later;", True),
        ("COVEY_TWO = 1", "COVEY_TWO = 1, COVEY_THREE = 2", True),
        ("int64_t reserved[2];", "int64_t n; int64_t reserved[1];", True),
        ("COVEY_API", "COVEY_API int covey_stop(void);\nCOVEY_API", True),
        ("int last;", "int between; int last;", False),
        ("int last;", "", False),
        ("int last;", "long last;", False),
        ("int y;", "int y; int z;", False),
        ("COVEY_TWO = 1", "COVEY_TWO = 2", False),
        ("SIDE 8", "SIDE 4", False),
        ("int count", "int count, int more", False),
        ("covey_run", "covey_start", False),
    ],
)
def test_what_the_header_may_become(old, new, allowed):
    present = c_declarations(SMALL_HEADER.replace(old, new))
    assert (broken_declarations(c_declarations(SMALL_HEADER), present) == []) == allowed


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        ("out=None", "fast=False, out=None", True),
        ("b=1", "b=1, c=None", True),
        ("run, out", "run, explain, out", True),
        ("covey.LIMIT", "covey.LIMIT\ncovey.g(x)", True),
        ("out=None", "out=None, needed", False),
        ("b=1", "c=0, b=1", False),
        ("b=1", "b=2", False),
        ("b=1", "b", False),
        ("b=1, *", "*, b=1", False),
        ("(a,", "(x,", False),
        ("(a,", "(a, /,", False),
        (", *, out=None", "", False),
        ("covey.f(", "covey.g(", False),
        ("run, out", "run", False),
        ("order, rows", "order, rows, more", False),
        ("covey.LIMIT", "", False),
    ],
)
def test_what_python_may_become(old, new, allowed):
    promised = (
        "covey.f(a, b=1, *, out=None)\nclass covey.Plan: run, out\n"
        "tuple covey.Routing: order, rows\ncovey.LIMIT"
    )
    present = promised.replace(old, new).splitlines()
    assert (broken_lines(promised.splitlines(), present, python_keeps) == []) == allowed


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        ("n=1", "n=1, bool fast=False", True),
        ("n=1", "n=1, *, bool needed", False),
        ("n=1", "n=2", False),
        ("SymInt n", "bool fast=False, SymInt n", False),
        ("SymInt n", "float n", False),
        ("Tensor a", "Tensor(x!) a", False),
        (", SymInt n=1", "", False),
        ("-> Tensor", "-> Tensor[]", False),
        ("::f", "::g", False),
    ],
)
def test_what_an_operator_may_become(old, new, allowed):
    promised = "covey::f(Tensor a, SymInt n=1) -> Tensor"
    assert operator_keeps(promised, promised.replace(old, new)) == allowed
