"""Installs the wheel in dist/ into a new environment, and uses it from another folder.

`make test-wheel` builds that wheel and names this file, which pytest does not collect by itself.
"""

import os
import platform
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from commands import CONSUMER, EXPECTED_OUTPUT, HEADER, ROOT, VERSION, run


@pytest.fixture(scope="module")
def wheel():
    (only,) = (ROOT / "dist").glob("*.whl")
    return only


@pytest.fixture
def python(wheel, tmp_path, monkeypatch):
    """The interpreter of an environment that holds the wheel and nothing else."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel)
    return python


def ask(python, expression):
    return run(python, "-c", f"import covey; print({expression})")


def test_it_is_small_and_serves_every_python_from_3_11(wheel):
    assert wheel.name == f"covey-{VERSION}-cp311-abi3-linux_{platform.machine()}.whl"
    assert wheel.stat().st_size < 25_000_000


def test_it_holds_the_package_with_its_header_types_and_licence(wheel):
    archive = zipfile.ZipFile(wheel)
    files = {entry.filename for entry in archive.infolist() if not entry.is_dir()}
    modules = {str(path.relative_to(ROOT / "python")) for path in ROOT.glob("python/covey/**/*.py")}
    others = "_native.abi3.so", "_native.pyi", "py.typed", "libcovey.so", "include/covey.h"
    info = f"covey-{VERSION}.dist-info/"
    assert {name for name in files if not name.startswith(info)} == modules | {
        f"covey/{name}" for name in others
    }
    assert archive.read("covey/include/covey.h").decode() == HEADER
    assert archive.read(info + "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()


def test_it_has_gpu_code_unless_that_was_switched_off(python):
    wanted = "" if os.environ.get("COVEY_CUDA") == "OFF" else "sm_80 sm_90a compute_80"
    assert ask(python, "covey._native.GPU_TARGETS") == wanted


def test_a_c_program_builds_on_it(python, tmp_path):
    include, library = ask(python, "covey.get_include()"), ask(python, "covey.get_library_dir()")
    assert Path(library).is_relative_to(tmp_path)
    flags = f"-I{include}", f"-L{library}", f"-Wl,-rpath,{library}", "-lcovey"
    run("cc", CONSUMER / "main.c", *flags)
    assert run("./a.out") == EXPECTED_OUTPUT


def test_it_runs_the_main_job(python):
    library = Path(ask(python, "covey.get_library_dir()"))
    # torch is gigabytes, so it is borrowed from this environment, at the end of the search path.
    (library.parent / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    output = run(python, Path(__file__).with_name("main_job.py"), "cpu")
    assert "an expert layer is right" in output
    assert f"in {library}\n" in output
