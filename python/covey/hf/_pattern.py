"""What a model asks of a mask, as far as the host can tell without reading a tensor.

The mask function is only ever called: how transformers composes it changes between releases, and
torch.compile cannot look inside it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from covey.hf._calls import RUNNING, Call

NO_WINDOW = (-1, -1)


@dataclass
class Request:
    """The hook's arguments. Query i is token q_offset + i, and key j is token kv_offset + j."""

    mask_function: Callable[..., Any]
    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int | Tensor = 0  # A static cache keeps it on the device.
    kv_offset: int = 0
    attention_mask: Tensor | None = None
    local_size: int | None = None
    allow_is_causal_skip: bool = False
    allow_is_bidirectional_skip: bool | None = None  # Only bidirectional masks come with it.
    use_vmap: bool = False  # Set if the model has added a function of its own.
    device: torch.device | str = "cpu"
    dtype: torch.dtype = torch.float32
    config: Any = None


class Pattern:
    """One is made for each mask of a forward pass, and serves all of its layers.

    `kind` says how much of the mask function `causal`, `window` and `chunk` describe:

    - stated: all of it.
    - row: there is one query, and `key_mask` holds the whole mask.
    - packed: all but where sequences start, if a probe of the function agrees.
    - opaque: nothing but whether it is a decoder's.
    """

    kind: Literal["stated", "row", "packed", "opaque"]
    causal: bool
    window: tuple[int, int]
    chunk: int | None

    def __init__(self, request: Request, implied: bool = False) -> None:
        self.request = request
        self.implied = implied  # The model made no mask.
        self.refusal: str | None = None  # Models make masks that no layer uses, so a layer raises.
        self.join(RUNNING.call)
        if isinstance(request.q_offset, Tensor):  # The cache will move it on in place.
            request.q_offset = request.q_offset.reshape(()).clone()
        self.cached = request.q_offset
        self.padding = self.key_mask = None
        if request.attention_mask is not None:
            self.padding = self.key_mask = masking_utils.prepare_padding_mask(
                request.attention_mask.bool(), request.kv_length, request.kv_offset
            )
            if self.padding is not None and self.padding.shape[1] != request.kv_length:
                self.key_mask = self.padding.narrow(1, request.kv_offset, request.kv_length)
        self._classify()
        if request.q_length == 1 and not self._is_a_plain_step():
            self.kind, self.window, self.chunk = "row", NO_WINDOW, None
            self.key_mask = self.evaluate(self.padding)[:, 0, 0]
            if not isinstance(self.cached, Tensor) and self.cached > 0:
                # generate() makes a static cache's mask, and a new int would recompile its step.
                self.cached = torch.full((), self.cached, device=request.device)

    def join(self, call: Call | None) -> None:
        """Makes this a mask of that call, and forgets what was found for any other."""
        self.call = call
        self.findings: dict[bool, Any] = {}  # By whether the layer was given offsets.
        self.shared: Any = None  # The first layer's plan, and what it came from.
        if call is not None and not torch.compiler.is_compiling():
            call.patterns.append(self)

    def evaluate(self, padding: Tensor | None) -> Tensor:
        """[batch, 1, queries, keys], as sdpa gets it."""
        request = self.request
        return masking_utils.sdpa_mask(  # type: ignore[no-any-return]
            batch_size=request.batch_size,
            q_length=request.q_length,
            kv_length=request.kv_length,
            q_offset=request.q_offset,
            kv_offset=request.kv_offset,
            mask_function=request.mask_function,
            attention_mask=padding,
            allow_is_causal_skip=False,
            use_vmap=request.use_vmap,
            device=request.device,
        )

    def _classify(self) -> None:
        request, function = self.request, self.request.mask_function
        self.window, self.chunk = NO_WINDOW, None
        self.kind, self.causal = "stated", function is masking_utils.causal_mask_function
        if self.causal or function is masking_utils.bidirectional_mask_function:
            return
        self.causal = request.allow_is_bidirectional_skip is None
        size = request.local_size
        if request.use_vmap or (size is not None and not self._read_local_size(size)):
            self.kind = "opaque"
        # transformers lets sdpa skip a mask only if nothing has been laid over it.
        elif size is None or not (
            request.allow_is_causal_skip or request.allow_is_bidirectional_skip
        ):
            self.kind = "packed" if self._may_be_packed() else "opaque"

    def _read_local_size(self, size: int) -> bool:
        """Takes it as a window or as a chunk, if it is certainly one of them."""
        request = self.request
        slides = size == getattr(request.config, "sliding_window", None)
        if slides == (size == getattr(request.config, "attention_chunk_size", None)) or size < 1:
            return False
        if slides and self.causal:
            self.window = size - 1, -1
        elif slides:
            # Eager attention gets no mask for so few keys, and some layers then bring more.
            may_skip = request.allow_is_bidirectional_skip and request.attention_mask is None
            self.window = NO_WINDOW if may_skip and request.kv_length < size else (size, size)
        elif request.kv_offset + request.kv_length > size:
            self.chunk = size
        return True

    def _may_be_packed(self) -> bool:
        """transformers packs only where there is no padding and nothing cached."""
        request, call = self.request, self.call
        if (
            request.attention_mask is not None
            or isinstance(request.q_offset, Tensor)
            or request.q_offset != 0
            or request.q_length != request.kv_length
        ):
            return False
        if is_tracing():  # A probe could only refuse the blocks that token types make.
            return call is None or not call.has_token_types
        return call is not None and call.positions is not None

    def _is_a_plain_step(self) -> bool:
        request = self.request
        if self.kind != "stated" or self.chunk is not None:
            return False
        if not self.causal and self.window == NO_WINDOW:
            return True
        return (
            not isinstance(request.q_offset, Tensor)
            and request.q_offset + 1 == request.kv_offset + request.kv_length
        )
