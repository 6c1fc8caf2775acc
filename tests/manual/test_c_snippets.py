"""Compiles the manual's C snippets, and the header's, into snippets.c and runs them on the CPU."""

import re
import subprocess
from pathlib import Path

from pages import PAGES, ROOT, snippets

import covey

PROGRAM = Path(__file__).with_name("snippets.c")


def c_snippets():
    """Each is named after its page and section."""
    opening_comment = (ROOT / "include" / "covey.h").read_text().partition("*/")[0]
    yield "header.inc", "\n".join(re.findall(r"^ \*   (.*)", opening_comment, re.MULTILINE))
    for page in PAGES:
        for section, code in snippets(page, "c", "cuda"):
            yield f"{page.stem}.{section}.inc", code


def for_the_cpu(code):
    return re.sub(r"<<<.*>>>", "", code).replace("COVEY_BACKEND_CUDA", "COVEY_BACKEND_CPU")


def test_the_program_includes_every_snippet():
    included = re.findall(r'#include "(.*\.inc)"', PROGRAM.read_text())
    assert sorted(name for name, _ in c_snippets()) == sorted(included)


def test_they_compute_what_they_say(tmp_path):
    for name, code in c_snippets():
        (tmp_path / name).write_text(for_the_cpu(code))
    library, program = covey.get_library_dir(), tmp_path / "snippets"
    flags = ["-std=c11", "-Wall", "-Werror", "-fopenmp", f"-I{tmp_path}", f"-I{ROOT}/include"]
    linking = [f"-L{library}", f"-Wl,-rpath,{library}", "-lcovey", "-lm"]
    subprocess.run(["cc", *flags, PROGRAM, "-o", program, *linking], check=True)
    subprocess.run([program], check=True)
