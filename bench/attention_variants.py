"""The ways to compute an attention case, forward or backward."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import covey
from bench.attention_cases import AttentionCase
from bench.attention_operands import AttentionOperands
from bench.attention_reference import seen_keys
from bench.peer_library import MissingPeerError

FLASH_DIM_STEP = 8


@dataclass(frozen=True)
class Call:
    name: str
    run: Callable[[], Any]  # Gives a tensor, or a sequence of them.
    pack: Callable[[Any], Any] = lambda result: result  # To what the operands can check.


def _mask_options(case: AttentionCase) -> dict[str, Any]:
    if case.window:
        return {"causal": case.causal, "window": case.window_sides}
    return {"causal": True} if case.causal else {}


def _covey(operands: AttentionOperands, **options: Any) -> Call:
    packed = operands.q, operands.k, operands.v, operands.cu_q, operands.cu_k
    run = partial(covey.varlen_attention, *packed, **_mask_options(operands.case), **options)
    return Call("covey.varlen_attention", run)


def _covey_list(operands: AttentionOperands) -> Call:
    run = partial(covey.attention, *operands.members(), **_mask_options(operands.case))
    return Call("covey.attention", run, torch.cat)


def _suits_flash(operands: AttentionOperands) -> bool:
    return operands.q.element_size() == 2 and operands.case.dim % FLASH_DIM_STEP == 0


def _flash_arguments(operands: AttentionOperands) -> tuple[Any, ...]:
    longest = max(operands.case.q_lengths), max(operands.case.k_lengths)
    return operands.q, operands.k, operands.v, operands.cu_q, operands.cu_k, *longest


def _heads_first(packed: Tensor, sequences: int = 1) -> Tensor:
    """A view of equal sequences as [sequences, heads, length, dim]."""
    return packed.view(sequences, len(packed) // sequences, *packed.shape[1:]).transpose(1, 2)


def _tokens_first(batch: Tensor) -> Tensor:
    return batch.transpose(1, 2).flatten(0, 1)


def _dense_loop(operands: AttentionOperands) -> Call:
    """Its members and masks are made in advance."""
    case, steps = operands.case, []
    grouped = case.heads != case.kv_heads
    for q, k, v in zip(*operands.members(), strict=True):
        rows = torch.arange(len(q), device=q.device)
        mask = seen_keys(case, rows, len(q), len(k)) if case.causal else None
        q, k, v = map(_heads_first, (q, k, v))
        steps.append(partial(scaled_dot_product_attention, q, k, v, mask, enable_gqa=grouped))
    return Call(
        "scaled_dot_product_attention loop",
        lambda: [step() for step in steps],
        lambda outputs: torch.cat(list(map(_tokens_first, outputs))),
    )


def _torch(operands: AttentionOperands) -> Call:
    if not (operands.q.is_cuda and _suits_flash(operands)):
        return _dense_loop(operands)
    # Its docstring gives K and V as many heads as Q, but its kernel takes grouped ones as they are.
    run = partial(varlen_attn, *_flash_arguments(operands), window_size=operands.case.window_sides)
    return Call("varlen_attn", run)


def _cudnn(operands: AttentionOperands) -> Call:
    case = operands.case
    if not operands.q.is_cuda:
        raise MissingPeerError("it needs a GPU")
    q, k, v = (_heads_first(x, len(case.q_lengths)) for x in (operands.q, operands.k, operands.v))
    grouped = case.heads != case.kv_heads
    if not can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, case.causal, grouped)):
        raise NotImplementedError("torch has no cuDNN attention for these operands")

    def run() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=grouped)

    return Call("scaled_dot_product_attention", run, _tokens_first)


def _flash3(operands: AttentionOperands) -> Call:
    try:
        attend = importlib.import_module("flash_attn_interface").flash_attn_varlen_func
    except ImportError as error:
        raise MissingPeerError(str(error)) from error
    if not _suits_flash(operands):
        raise NotImplementedError(f"it needs 16 bits, and a dim that {FLASH_DIM_STEP} divides")
    mask = {"causal": operands.case.causal, "window_size": operands.case.window_sides}
    return Call("flash_attn_varlen_func", partial(attend, *_flash_arguments(operands), **mask))


FORWARD_CALLS: dict[str, Callable[[AttentionOperands], Call]] = {
    "covey": _covey,
    "covey-list": _covey_list,
    "covey-deterministic": partial(_covey, deterministic=True),
    "torch": _torch,
    "cudnn": _cudnn,
    "flash3": _flash3,
}


def call_of(variant: str, operands: AttentionOperands) -> Call:
    """For a backward case this runs the forward pass once, and the call reuses its graph."""
    forward = FORWARD_CALLS[variant](operands)
    if operands.d_out is None:
        return forward
    output, inputs = forward.pack(forward.run()), (operands.q, operands.k, operands.v)
    run = partial(torch.autograd.grad, output, inputs, operands.d_out, retain_graph=True)
    return Call(forward.name, run)


def variants_of(case: AttentionCase, chosen: list[str]) -> list[str]:
    equal = len(set(case.q_lengths)) == len(set(case.k_lengths)) == 1
    # The dense call has no window, and anchors its causal mask top-left.
    dense_mask = not case.window and (not case.causal or case.q_lengths == case.k_lengths)
    applies = {
        "covey-list": not case.backward,
        "covey-deterministic": case.backward,
        "cudnn": equal and dense_mask,
    }
    return [name for name in FORWARD_CALLS if name in chosen and applies.get(name, True)]
