"""Builds block_linear.cpp against the covey package, and tries it. Needs g++ and ninja."""

from pathlib import Path

import torch
from torch.utils import cpp_extension

import covey


def load() -> None:
    """Compile the extension if it has changed, and add torch.ops.example.block_linear."""
    folder = covey.get_library_dir()
    compile_flags = ["-O2"]
    link_flags = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lcovey"]
    if torch.version.cuda:  # For the current stream.
        compile_flags.append("-DUSE_CUDA")
        link_flags.append("-ltorch_cuda")
    cpp_extension.load(
        "block_linear",
        [str(Path(__file__).with_suffix(".cpp"))],
        extra_include_paths=[covey.get_include()],
        extra_cflags=compile_flags,
        extra_ldflags=link_flags,
        is_python_module=False,
    )


def main() -> None:
    load()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = [torch.randn(shape, device=device) for shape in [(48, 16), (7, 100), (128, 64)]]
    x = torch.randn(300, sum(weight.shape[1] for weight in weights), device=device)
    y = torch.ops.example.block_linear(x, weights)
    dense = torch.block_diag(*weights)  # type: ignore[no-untyped-call]
    print(f"{list(y.shape)} on {device}, within {(y - x @ dense.T).abs().max():.1e} of torch")


if __name__ == "__main__":
    main()
