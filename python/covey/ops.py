"""The torch operators that tracers, modes and tensor subclasses see in place of covey's functions.

Importing this module registers them, which loading an exported program needs. It also offers
"covey" to torch.nn.attention.activate_flash_attention_impl.
"""

import covey._torch.attention.flash
import covey._torch.attention.forward
import covey._torch.attention.pages
import covey._torch.attention.sdpa
import covey._torch.experts
import covey._torch.gemm
import covey._torch.lora
import covey._torch.operator
import covey._torch.quantizing
import covey._torch.ragged

__all__: list[str] = []

# The public functions take theirs from here, so that the first to need one registers them all.
_OPERATORS = covey._torch.operator.OPERATORS
_as_torch_does = covey._torch.attention.sdpa.attend
_quantize = covey._torch.quantizing.quantize
