"""The mask that a model gets for "covey". It becomes a tensor if the model computes with it."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from covey.hf._calls import RUNNING
from covey.hf._pattern import Pattern, Request
from covey.hf._plan import Layer, make_plan, record_packing
from covey.hf._refusals import alarm

KNOWN_ARGUMENTS = frozenset(each.name for each in fields(Request))
# These models skip what they must do to a mask unless it is an instance of Tensor.
NEED_TENSORS = ("deepseek_v4", "weathernext2")
OPERATORS = "add radd iadd sub rsub mul rmul imul truediv neg eq ne lt le gt ge getitem setitem len"


class Mask:
    """Acts as eager attention's mask: 0 where a query sees a key, and else the lowest number.

    That is the form which every model knows, and takes for any name but "sdpa".
    """

    # generate() hands a static cache's mask to the model, which converts any of two dimensions.
    ndim = 4

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        self.device = pattern.request.device
        self.dense: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        request = self.pattern.request
        return torch.Size((request.batch_size, 1, request.q_length, request.kv_length))

    @property
    def dtype(self) -> torch.dtype:
        return self.pattern.request.dtype

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Mask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """A model that is spread over devices moves its mask to each layer."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.dtype != self.dtype:
            return self.tensor().to(*args, **kwargs)
        if target.device != self.device:
            self.device = target.device
        return self

    def tensor(self) -> Tensor:
        if self.dense is None:
            if torch.compiler.is_compiling():
                self.dense = _additive(self.pattern)
            else:
                with torch.inference_mode(False):  # So that it counts the writes to it.
                    self.dense = _additive(self.pattern)
        return self.dense.to(self.device)

    def may_be_changed(self) -> bool:
        """Whether the model may have written to the tensor, so that the pattern is out of date."""
        if self.dense is None:
            return False
        return torch.compiler.is_compiling() or self.dense._version > 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        named = {name: _as_tensors(value) for name, value in (kwargs or {}).items()}
        return function(*_as_tensors(args), **named)


def _as_tensors(value: Any) -> Any:
    if isinstance(value, Mask):
        return value.tensor()
    return type(value)([_as_tensors(x) for x in value]) if type(value) in (list, tuple) else value


def _operator(name: str) -> Callable[..., Any]:
    def apply(mask: Mask, *others: Any) -> Any:
        return getattr(mask.tensor(), name)(*_as_tensors(others))

    return apply


for _name in OPERATORS.split():
    setattr(Mask, f"__{_name}__", _operator(f"__{_name}__"))


def _additive(pattern: Pattern) -> Tensor:
    request = pattern.request
    cu_q, cu_k = (None, None) if pattern.call is None else pattern.call.offsets
    layer = Layer(request.config, None, cu_q, cu_k, False, takes_offsets=False, flattens=False)
    plan, packed, fault = make_plan(pattern, layer)
    record_packing(pattern, packed)
    allowed = pattern.evaluate(pattern.padding)
    if plan.allowed is not None:
        allowed = allowed & plan.allowed
    zero = torch.zeros((), dtype=request.dtype, device=allowed.device)
    if fault is not None:
        zero = zero + alarm(fault).to(zero)
    return torch.where(allowed, zero, torch.finfo(request.dtype).min)


def make_mask(**arguments: Any) -> Mask | Tensor | None:
    given, call = arguments.get("attention_mask"), RUNNING.call
    form = None if call is None else call.mask_form
    if isinstance(given, Mask):
        return given.tensor() if form == "eager" else given
    if form is not None:
        return masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[form](**arguments)  # type: ignore[no-any-return]
    if given is not None and given.ndim != 2:
        raise NotImplementedError(
            "covey takes an attention_mask of [batch, tokens] or [batch, heads, queries, keys], "
            f"but this one is {list(given.shape)}"
        )
    pattern = Pattern(Request(**{k: x for k, x in arguments.items() if k in KNOWN_ARGUMENTS}))
    for name, value in arguments.items():
        if name not in KNOWN_ARGUMENTS and value is not None:
            pattern.refusal = f"covey does not know the mask argument {name}"
    mask = Mask(pattern)
    model_type = getattr(pattern.request.config, "model_type", None)
    return mask.tensor() if model_type in NEED_TENSORS else mask
