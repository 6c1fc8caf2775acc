"""Many matrix products of different sizes in one GPU launch.

Importing covey neither imports torch nor touches CUDA: the first call does.
"""

from covey import _native, compat
from covey._config import kernels, show_config
from covey._gemm import explain, gemm

__version__: str = _native.VERSION
__all__ = ["__version__", "compat", "explain", "gemm", "kernels", "show_config"]
