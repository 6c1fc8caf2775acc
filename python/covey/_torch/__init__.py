"""The part of covey that needs torch.

The extension imports this module on its first call and looks names up in it, so it loads none of
its submodules, nor torch's compiler.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C import DisableTorchFunction, DispatchKey, DispatchKeySet, _DisableTorchDispatch

from covey import _native
from covey._quantized import Quantized

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"covey needs torch 2.10 or later, not {torch.__version__}")

EXCHANGE_TABLE = torch.Tensor.__dlpack_c_exchange_api__
LIBRARY_PATH = torch._C.__file__
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
LIST_TYPES = (list, tuple, torch.nn.ParameterList)
_PLAIN_OR_ABSENT = {*PLAIN_TYPES, type(None)}

DTYPES: tuple[Any, ...] = tuple(name and getattr(torch, name) for name in _native.TORCH_DTYPE_NAMES)
# Products of these may give float32.
WIDENING_DTYPES = tuple(dtype for dtype in DTYPES if dtype and dtype.itemsize == 2)
AUTOCAST_DTYPES = (*WIDENING_DTYPES, torch.float32)


def _bits(*keys: DispatchKey) -> int:
    return sum(DispatchKeySet(key).raw_repr() for key in keys)


# These watch torch's operators. They would see empty outputs being made and miss the products,
# unless those go through covey.ops; and that cannot serve the last.
_MODE = "a torch dispatch mode, such as make_fx's or export's"
is_transforming = torch._C._are_functorch_transforms_active
BLIND_MODES = (
    (torch._C._len_torch_dispatch_stack, _MODE),
    (partial(torch._C._dispatch_tls_is_dispatch_key_included, DispatchKey.PreDispatch), _MODE),
    (is_transforming, "a torch.func transform"),
    (torch._C._is_tracing, "torch.jit.trace"),
)
# Each of them switches one of these keys on for its thread, which is quicker to ask.
WATCHING_KEYS = _bits(
    DispatchKey.Python,
    DispatchKey.PreDispatch,
    DispatchKey.FuncTorchDynamicLayerFrontMode,
    torch._C._dispatch_key_parse("Tracer"),
)
DEVICE_KEYS = _bits(DispatchKey.CPU), _bits(DispatchKey.CUDA)
AUTOCAST_KEYS = _bits(DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)

forward_ad = torch.autograd.forward_ad
is_autocasting = torch._C._is_any_autocast_enabled
is_grad_enabled = torch.is_grad_enabled
is_deterministic = torch.are_deterministic_algorithms_enabled
increment_version = torch.autograd.graph.increment_version
empty_cache = torch.cuda.empty_cache
stream_object = torch.cuda.current_stream
# Unlike float() and int(), these leave a traced number free to vary.
as_float: Callable[[Any], float] = torch.sym_float
as_int: Callable[[Any], int] = torch.sym_int


def allows_tf32() -> bool:
    """What torch.backends.cuda.matmul.fp32_precision reads. The older switches set it too."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def example_of(number: Any, if_unknown: int = 1) -> Any:
    """The value that a number has while tracing. Asking adds no guard; each run is checked anew."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat)):
        return number
    return if_unknown if number.node.hint is None else number.node.hint


def make_probe() -> tuple[Any, ...]:
    """A tensor whose fields all differ, and their values, for the extension to find in memory."""
    with (
        DisableTorchFunction(),
        _DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        # The first call may come from inside an operator, where versions are not counted.
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
    ):
        tensor = torch.zeros(9, 11, dtype=torch.float32, device="cpu")[1:4, 2::2].zero_()
        storage = tensor.untyped_storage()
        keys = torch._C._dispatch_keys(tensor).raw_repr()
        addresses = tensor._cdata, storage._cdata, storage.data_ptr()
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return tensor, *addresses, keys, storage.nbytes(), *layout, tensor._version


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: int, gpu: int) -> torch.Tensor:
    """An output with an allocation of its own. A negative `gpu` means the CPU."""
    return torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=_device(gpu))


def empty_indices(length: int, gpu: int) -> torch.Tensor:
    return torch.empty(length, dtype=torch.int32, device=_device(gpu))


def _device(gpu: int) -> torch.device:
    return torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu)


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike Tensor.contiguous, it also moves a tensor to an aligned address."""
    return tensor.clone(memory_format=torch.contiguous_format)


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


def parts_of(operands: Sequence[Any]) -> tuple[Any, ...]:
    """The operands, with each Quantized's tensors in its place."""
    return tuple(y for x in operands for y in (x._tensors if type(x) is Quantized else (x,)))


def is_eager(tensors: Sequence[Any]) -> bool:
    """Whether nothing needs to see an operator: no tracer, mode, subclass or meta device."""
    if torch.compiler.is_dynamo_compiling() or _native.is_watched():
        return False
    if not _PLAIN_OR_ABSENT.issuperset(map(type, tensors)):
        return Quantized in map(type, tensors) and is_eager(parts_of(tensors))
    for tensor in tensors:
        if tensor is not None:
            return not tensor.is_meta
    return True


def is_unseen(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether neither autograd nor anything else needs to see work on these."""
    return not torch.is_grad_enabled() and is_eager(tensors)


def needs_gradients(tensors: Sequence[torch.Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # A generator would take three times as long.
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def refuse_jit_trace() -> None:
    if torch._C._is_tracing():
        raise RuntimeError("covey cannot run under torch.jit.trace")
