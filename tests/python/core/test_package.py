"""Importing covey, and asking it about itself."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import covey
from covey import _native


def test_import_loads_neither_torch_nor_cuda():
    script = (
        "import sys, covey\n"
        "assert 'torch' not in sys.modules\n"
        "assert 'libcuda' not in open('/proc/self/maps').read()\n"
        "sys.modules['torch'] = None\n"
        "covey.show_config()\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search("torch +not installed", result.stdout)


def test_import_beside_torch_loads_only_covey_and_opens_no_driver():
    """Each other module would add to the time. The loader logs failed searches too."""
    script = (
        "import sys, torch\n"
        "before = set(sys.modules)\n"
        "print('importing covey', file=sys.stderr, flush=True)\n"
        "import covey\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})\n"
    )
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"LD_DEBUG": "files"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.split() == ["covey"]
    loaded = re.findall(
        r"file=(\S+) .*(?:needed|loaded) by", result.stderr.split("importing covey")[1]
    )
    assert {Path(name).name for name in loaded} == {"_native.abi3.so", "libcovey.so"}


def test_this_torch_gets_the_direct_route():
    assert _native.direct_route(), (
        f"calls are slow: torch {torch.__version__} changed its internals"
    )


def test_a_first_call_from_inside_an_operator_gets_it_too():
    script = (
        "import torch, covey\n"
        "with torch._C._AutoDispatchBelowADInplaceOrView():\n"
        "    assert covey._native.direct_route()\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_show_config(capsys):
    covey.show_config()
    shown = capsys.readouterr().out
    assert re.fullmatch(r"\d+\.\d+\.\d+", covey.__version__)
    assert covey.__version__ in shown
    assert torch.__version__ in shown
    assert (_native.GPU_TARGETS or "left out") in shown


def test_kernels_takes_a_device_or_its_name(device):
    names = covey.kernels(device, torch.float16)
    assert len(set(names)) == len(names) > 0
    assert covey.kernels(torch.empty(0, device=device).device, torch.float16) == names


@pytest.mark.parametrize(
    ("where", "dtype", "kind", "message"),
    [
        ("meta", torch.float16, ValueError, "device is meta"),
        ("gpu", torch.float16, ValueError, "device is 'gpu'"),
        ("cpu", torch.int8, TypeError, "not torch.int8"),
        ("cuda:100", torch.float16, RuntimeError, "GPU|driver|cuInit"),
    ],
)
def test_kernels_refuses(where, dtype, kind, message):
    with pytest.raises(kind, match=message):
        covey.kernels(where, dtype)


def test_header_and_library_are_in_the_package():
    header = Path(__file__).parents[3] / "include" / "covey.h"
    assert (Path(covey.get_include()) / "covey.h").read_text() == header.read_text()
    library = ctypes.CDLL(str(Path(covey.get_library_dir()) / "libcovey.so"))
    library.covey_version.restype = ctypes.c_char_p
    assert library.covey_version().decode() == covey.__version__
