"""The formats of quantised weights that are timed, as their checkpoints have them."""

from collections.abc import Callable

import torch
from torch import Tensor

import covey

FORMATS: dict[str, Callable[[Tensor], covey.Quantized]] = {
    "fp8": lambda w: covey.quantize(w, "e4m3", (128, 128)),
    "mxfp4": lambda w: covey.quantize(w, "e2m1", (1, 32), scale_dtype=torch.float8_e8m0fnu),
    "nvfp4": lambda w: covey.quantize(w, "e2m1", (1, 16), scale_dtype=torch.float8_e4m3fn),
    "int4": lambda w: covey.quantize(w, "int4", (1, 128), scale_dtype=torch.bfloat16),
}
