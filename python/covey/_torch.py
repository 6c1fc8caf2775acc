"""What the extension needs from torch, and its slow path for unusual tensors.

The extension imports this module on its first call and looks these names up.
"""

import torch
from torch.autograd import forward_ad

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"covey needs torch 2.10 or later, not {torch.__version__}")

EXCHANGE_TABLE = torch.Tensor.__dlpack_c_exchange_api__
LIBRARY_PATH = torch._C.__file__
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)  # by covey_dtype

# These watch torch's operators. They would see empty outputs being made and miss the products.
BLIND_MODES = (
    (torch._C._len_torch_dispatch_stack, "a torch dispatch mode, such as make_fx's or export's"),
    (torch._C._are_functorch_transforms_active, "a torch.func transform"),
    (torch._C._is_tracing, "torch.jit.trace"),
)

is_grad_enabled = torch.is_grad_enabled
increment_version = torch.autograd.graph.increment_version


def empty(rows: int, columns: int, dtype: int, gpu: int) -> torch.Tensor:
    """An output with an allocation of its own. A negative `gpu` means the CPU."""
    device = torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu)
    return torch.empty(rows, columns, dtype=DTYPES[dtype], device=device)


def gpu_index(device: torch.device | str) -> int | None:
    """CUDA's number for a device, or None for the CPU."""
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}: {error}") from None
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        raise ValueError(f"device is {device}; covey runs on cpu and cuda")
    if device.index is None and torch.cuda.is_available():
        return torch.cuda.current_device()
    return device.index or 0


def in_memory(tensor: object, argument: str, index: int) -> torch.Tensor:
    """Return `tensor`, or a copy if its memory differs from its values; or refuse it."""
    name = f"{argument}[{index}]"
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    _refuse_other_kinds(tensor, name)
    _refuse_gradients(tensor, name)

    is_zero = tensor._is_zerotensor()
    if is_zero or tensor.is_neg():
        if argument == "out":
            kind = "an immutable zero tensor" if is_zero else "a negated view"
            raise ValueError(f"{name} is {kind}, which covey cannot write")
        return tensor.new_zeros(tensor.shape) if is_zero else tensor.resolve_neg()
    if tensor.numel() > 0 and tensor.untyped_storage().data_ptr() == 0:
        raise ValueError(f"{name} has shape {list(tensor.shape)} but its storage holds no memory")
    return tensor


def _refuse_other_kinds(tensor: torch.Tensor, name: str) -> None:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, whose __torch_dispatch__ covey would bypass"
        )
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    if is_wrapped or torch._is_functional_tensor(tensor):
        raise TypeError(
            f"{name} is wrapped by a torch.func transform, which covey does not support"
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "is nested" if tensor.is_nested else f"has layout {tensor.layout}"
        raise TypeError(f"{name} {kind}; covey takes dense tensors")
    if tensor.dtype not in DTYPES:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; covey takes float16, bfloat16, float32 and float64"
        )
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; covey runs on cpu and cuda")


def _refuse_gradients(tensor: torch.Tensor, name: str) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which covey does not compute; "
            "detach it or call under torch.no_grad()"
        )
    if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise ValueError(f"{name} has a forward-mode tangent, which covey does not propagate")
