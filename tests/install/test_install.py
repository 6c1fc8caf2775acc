"""Installs the built tree in COVEY_BUILD_DIR, moves the prefix, and builds a C program on it."""

import os
import shlex
import shutil
from pathlib import Path

import pytest
from commands import CONSUMER, EXPECTED_OUTPUT, ROOT, VERSION, run

BUILD = Path(os.environ.get("COVEY_BUILD_DIR", ROOT / "build")).resolve()


def configure_consumer(prefix, folder, version):
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DWANTED_VERSION={version}"]
    run("cmake", "-S", CONSUMER, "-B", folder, *settings)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_only_the_public_files_are_installed(prefix):
    names = {path.name for path in prefix.rglob("*") if path.is_file() and path.suffix != ".cmake"}
    assert names == {"covey.h", "libcovey.so", "libcovey.a", "covey.pc"}


def test_package_files_name_no_folder_of_the_build(prefix):
    for path in [*prefix.rglob("*.cmake"), *prefix.rglob("*.pc")]:
        for folder in ROOT, BUILD, prefix.parent:
            assert f"{folder}/" not in path.read_text(), path


def test_find_package_gives_both_libraries(prefix, tmp_path):
    configure_consumer(prefix, tmp_path, VERSION)
    run("cmake", "--build", tmp_path)
    shared, static = tmp_path / "with_covey", tmp_path / "with_covey_static"
    assert run(shared) == run(static) == EXPECTED_OUTPUT
    assert str(prefix) in run("ldd", shared)
    assert "libcovey" not in run("ldd", static)


def test_find_package_refuses_a_version_too_new(prefix, tmp_path):
    with pytest.raises(AssertionError, match=f"version: {VERSION}"):
        configure_consumer(prefix, tmp_path, "999")


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="pkg-config is not installed")
def test_pkg_config_gives_both_libraries(prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("PKG_CONFIG_PATH", str(next(prefix.rglob("covey.pc")).parent))

    def ask(*options):
        return shlex.split(run("pkg-config", *options, "covey"))

    assert ask("--modversion") == [VERSION]
    shared = [*ask("--libs"), f"-Wl,-rpath,{ask('--variable=libdir')[0]}"]
    static = [flag.replace("-lcovey", "-l:libcovey.a") for flag in ask("--libs", "--static")]
    for libraries in shared, static:
        run("cc", CONSUMER / "main.c", "-o", tmp_path / "main", *ask("--cflags"), *libraries)
        assert run(tmp_path / "main") == EXPECTED_OUTPUT
