"""What the extension needs from torch, and its slow path for unusual tensors.

The extension imports this module on its first call and looks these names up.
"""

from collections.abc import Callable

import torch
from torch._C import DisableTorchFunction, _DisableTorchDispatch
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
stream_object = torch.cuda.current_stream
_unpack_dual: Callable[[torch.Tensor], forward_ad.UnpackedDualTensor] = forward_ad.unpack_dual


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


def record_streams(
    tensors: tuple[torch.Tensor | None, ...], streams: dict[int, torch.cuda.Stream]
) -> None:
    """Keep the allocator from reusing the tensors' memory while the streams have work queued.

    The garbage collector may call this at any time. It makes no CUDA call, which could end a
    capture, and it hides from whatever mode is tracing.
    """
    with DisableTorchFunction(), _DisableTorchDispatch():
        for stream in tuple(streams.values()):
            for tensor in tensors:
                if tensor is not None:
                    tensor.record_stream(stream)


def in_memory(tensor: object, argument: str, index: int, in_plan: bool) -> torch.Tensor:
    """Return `tensor`, or a copy if its memory differs from its values; or refuse it."""
    name = f"{argument}[{index}]"
    tensor = dense(tensor, name)
    if tensor.dtype not in DTYPES:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; covey takes float16, bfloat16, float32 and float64"
        )
    if not in_plan:
        _refuse_gradients(tensor, name)

    is_zero = tensor._is_zerotensor()
    if is_zero or tensor.is_neg():
        kind = "an immutable zero tensor" if is_zero else "a negated view"
        if argument == "out":
            raise ValueError(f"{name} is {kind}, which covey cannot write")
        if in_plan:
            raise ValueError(f"{name} is {kind}, which a plan cannot read in place; clone it")
        return tensor.new_zeros(tensor.shape) if is_zero else tensor.resolve_neg()
    refuse_freed(tensor, name)
    return tensor


def refuse_freed(tensor: torch.Tensor, name: str) -> None:
    if tensor.numel() > 0 and tensor.untyped_storage().data_ptr() == 0:
        raise ValueError(f"{name} has shape {list(tensor.shape)} but its storage holds no memory")


def dense(tensor: object, name: str) -> torch.Tensor:
    """Return `tensor` if it is a real, strided tensor on a device that covey runs on."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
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
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} is on {tensor.device}; covey runs on cpu and cuda")
    return tensor


def _refuse_gradients(tensor: torch.Tensor, name: str) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which covey does not compute; "
            "detach it or call under torch.no_grad()"
        )
    if _unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{name} has a forward-mode tangent, which covey does not propagate")
