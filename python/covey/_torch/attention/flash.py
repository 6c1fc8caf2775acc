"""covey as an implementation of torch's flash attention, which overrides four of aten's operators.

They run below autograd, whose formulas join each forward operator to its backward one. Compiled
code expects each result to be laid out as `empty_like` lays out its input.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import attention

from covey import _native
from covey._torch import needs_gradients
from covey._torch.attention.forward import draw_seed


def _options(
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    window: tuple[int | None, int | None],
    heads_first: bool,
) -> tuple[Any, ...]:
    """Unlike in scaled_dot_product_attention, the causal mask is anchored bottom right."""
    reach = [-1 if side is None else max(side, -1) for side in window]
    return is_causal, scale, reach, 0.0, False, dropout_p, heads_first, True, False


def _seed_in(rng_state: Tensor, dropout_p: float) -> Tensor | None:
    return rng_state.view(torch.int64)[0] if dropout_p else None


def _attend(
    tensors: tuple[Tensor, Tensor, Tensor],
    packing: tuple[Tensor | None, ...] | None,
    slopes: Tensor | None,
    options: tuple[Any, ...],
    dropout_p: float,
    return_debug_mask: bool,
) -> tuple[Tensor, ...]:
    if return_debug_mask:
        raise NotImplementedError("return_debug_mask is set, but covey never forms that mask")
    query = tensors[0]
    state = draw_seed(query.device, (2,)) if dropout_p else query.new_empty(2, dtype=torch.int64)
    compute = _native.compute_varlen if packing else _native.compute_batched
    own, seed = packing or (None, None), _seed_in(state, dropout_p)
    out, lse = compute(options, torch.empty_like(query), *tensors, *own, None, slopes, seed)
    return (
        out,
        lse,
        state.view(torch.uint64),
        query.new_empty((), dtype=torch.uint64),
        query.new_empty(0),
    )


def _gradients(
    tensors: tuple[Tensor, Tensor, Tensor],
    packing: tuple[Tensor | None, ...] | None,
    saved: tuple[Tensor, Tensor, Tensor, Tensor | None],
    options: tuple[Any, ...],
    seed: Tensor | None,
) -> tuple[Tensor, ...]:
    compute = _native.varlen_gradients if packing else _native.batched_gradients
    out, lse, d_out, d_lse = saved
    forward = *tensors, *(packing or (None, None)), None, None, seed
    gradients = compute(options, out, *forward, lse, d_out, d_lse, None, None, None)
    return tuple(map(_laid_out_like, gradients, tensors))


def _laid_out_like(gradient: Tensor, model: Tensor) -> Tensor:
    """It takes a copy only for an unusual order of sides, such as the tokens before the batch."""
    if gradient.stride() == model.stride():
        return gradient
    wanted = torch.empty_like(model)
    sides = zip(model.shape, gradient.stride(), wanted.stride(), strict=True)
    is_alike = all(length < 2 or one == other for length, one, other in sides)
    return gradient if is_alike else wanted.copy_(gradient)


def flash_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    for name, value_given in ("block_table", block_table), ("num_splits", num_splits):
        if value_given is not None:
            raise NotImplementedError(f"{name} is given, but covey's flash attention takes none")
    tensors = query, key, value
    if (seqused_k is not None or alibi_slopes is not None) and needs_gradients(tensors):
        raise NotImplementedError(
            "torch gives neither seqused_k nor alibi_slopes to the backward pass, whose gradients "
            "would be wrong; covey.varlen_attention takes both"
        )
    if seqused_k is not None and cum_seq_q is None:
        raise ValueError("seqused_k is given, but cum_seq_q is None")
    packing = None if cum_seq_q is None else (cum_seq_q, cum_seq_k, seqused_k)
    options = _options(dropout_p, is_causal, scale, (window_size_left, window_size_right), False)
    return _attend(tensors, packing, alibi_slopes, options, dropout_p, return_debug_mask)


def flash_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    packing = (cum_seq_q, cum_seq_k, None) if query.ndim == 3 else None
    options = _options(dropout_p, is_causal, scale, (window_size_left, window_size_right), False)
    seed = _seed_in(rng_state, dropout_p)
    saved = out, logsumexp, grad_out, grad_logsumexp
    return _gradients((query, key, value), packing, saved, options, seed)


def scaled_dot_product_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    options = _options(dropout_p, is_causal, scale, (None, None), True)
    out, lse, *rest = _attend(
        (query, key, value), None, None, options, dropout_p, return_debug_mask
    )
    return out, lse, None, None, query.shape[2], key.shape[2], *rest


def scaled_dot_product_flash_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    philox_seed: Tensor,
    philox_offset: Tensor,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    options = _options(dropout_p, is_causal, scale, (None, None), True)
    seed = _seed_in(philox_seed, dropout_p)
    return _gradients((query, key, value), None, (out, logsumexp, grad_out, None), options, seed)


_KERNELS = (
    flash_attention_forward,
    flash_attention_backward,
    scaled_dot_product_flash_attention,
    scaled_dot_product_flash_attention_backward,
)


class Activation:
    """The overrides, which last until `remove`."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._order = _put_flash_first()
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for kernel in _KERNELS:
            self._library.impl(f"_{kernel.__name__}", kernel, dispatch_key)  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        self._library._destroy()  # type: ignore[no-untyped-call]
        torch._C._set_sdp_priority_order(self._order)


def _put_flash_first() -> list[int]:
    """On Hopper torch would try cuDNN first, and never come to covey. Gives the former order."""
    if torch.cuda.is_available():
        # torch's first choice of a back end overwrites the order.
        tiny = torch.empty(1, 1, 1, 8, dtype=torch.float16, device="cuda")
        torch._fused_sdp_choice(tiny, tiny, tiny)
    order = torch._C._get_sdp_priority_order()
    flash = attention.SDPBackend.FLASH_ATTENTION.value
    torch._C._set_sdp_priority_order([flash, *(x for x in order if x != flash)])
    return order


if hasattr(attention, "register_flash_attention_impl"):
    attention.register_flash_attention_impl("covey", register_fn=Activation)
