"""What this installation has, and what it runs on."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING

from covey import _native

if TYPE_CHECKING:
    import torch


def kernels(device: torch.device | str, dtype: torch.dtype) -> list[str]:
    """Name the kernels that `device` has for products of `dtype`.

    The set differs between devices and versions: ask for names, do not store them.
    """
    from covey import _torch

    return _native.kernels(_torch.gpu_index(device), dtype)


def get_include() -> str:
    """The folder that holds covey.h, for a compiler's -I."""
    return os.path.join(get_library_dir(), "include")


def get_library_dir() -> str:
    """The folder that holds libcovey.so, for a linker's -L and -rpath."""
    return os.path.dirname(os.path.abspath(__file__))


def show_config() -> None:
    """Print the version, the GPU code in this build, and the devices and torch that it finds."""
    gpu, torch_line = 0, "not installed"
    if importlib.util.find_spec("torch") is not None:
        import torch

        route = "direct" if _native.direct_route() else "public (slower: unknown torch internals)"
        torch_line = f"{torch.__version__}, tensor access {route}"
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            gpu = torch.cuda.current_device()
    try:
        gpu_line = _native.describe(gpu)
    except RuntimeError as error:
        gpu_line = f"none ({error})"

    print(f"covey     {_native.VERSION}, in {get_library_dir()}")
    print(f"GPU code  {_native.GPU_TARGETS or 'left out of this build'}")
    print(f"GPU       {gpu_line}")
    print(f"CPU       {_native.describe(None)}")
    print(f"torch     {torch_line}")
