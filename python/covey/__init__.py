"""Many matrix products, or many attentions, of different sizes in one GPU launch.

Importing covey neither imports torch nor touches CUDA: the first call does.
"""

from covey import _native, compat, hf, optim, pyg
from covey._attention import attention, varlen_attention
from covey._batched_attention import batched_attention, scaled_dot_product_attention
from covey._config import get_include, get_library_dir, kernels, show_config
from covey._experts import Routing, experts, route
from covey._gemm import explain, gemm, grouped_mm, plan
from covey._lora import lora
from covey._native import Plan
from covey._quantized import Quantized, quantize
from covey._record import RECORD_OFFSETS, RECORD_WORDS
from covey._table import check_errors, gemm_table, new_table, table_fields

__version__: str = _native.VERSION
__all__ = [
    "RECORD_OFFSETS",
    "RECORD_WORDS",
    "Plan",
    "Quantized",
    "Routing",
    "__version__",
    "attention",
    "batched_attention",
    "check_errors",
    "compat",
    "experts",
    "explain",
    "gemm",
    "gemm_table",
    "get_include",
    "get_library_dir",
    "grouped_mm",
    "hf",
    "kernels",
    "lora",
    "new_table",
    "optim",
    "plan",
    "pyg",
    "quantize",
    "route",
    "scaled_dot_product_attention",
    "show_config",
    "table_fields",
    "varlen_attention",
]
