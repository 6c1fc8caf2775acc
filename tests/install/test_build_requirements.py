"""What pip is told to fetch before it builds."""

import importlib

import pytest
from commands import ROOT


def from_nvidia(requirements):
    return [name for name in requirements if name.startswith("nvidia")]


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("COVEY_CUDA", raising=False)
    return importlib.import_module("scikit_build_core.build")


def test_a_wheel_gets_a_pinned_nvcc(backend):
    packages = from_nvidia(backend.get_requires_for_build_wheel())
    assert any(name.startswith("nvidia-cuda-nvcc") for name in packages)
    assert all("==13.0." in name for name in packages)


def test_a_source_archive_and_a_wheel_for_the_cpu_need_nothing_from_nvidia(backend, monkeypatch):
    assert not from_nvidia(backend.get_requires_for_build_sdist())
    monkeypatch.setenv("COVEY_CUDA", "OFF")
    assert not from_nvidia(backend.get_requires_for_build_wheel())
