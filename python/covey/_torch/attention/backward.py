"""The operators that give attention's gradients.

Their operands are the forward call's but the shared ones, and then out, lse, d_out and d_lse. A
scored one adds lse_remainder and the shared ones, and its options end with `needs`: whether each
bias, and then the sinks, need a gradient. Those that do follow the gradients of q, k and v.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _native
from covey._torch.attention.layouts import new_heads
from covey._torch.attention.options import HEADS_FIRST, IS_SAVED, Attention
from covey._torch.operator import Backward, Native, Operands, Options

# On a GPU, one block makes each square of this side of d_bias, for all that share it in turn.
_BLOCK_SIDE = 64
_BLOCKS_TO_FILL_A_GPU = 256


def bias_gradient_shape(
    bias: Sequence[int], scores: Sequence[int], is_on_gpu: bool
) -> tuple[int, ...]:
    """What to ask the library for, given a bias's shape and the scores'. torch sums the rest.

    The library sums over members and heads only, and writes nothing if there are none.
    """
    *leading, queries, keys = scores
    if 0 in leading:
        return tuple(scores)
    kept = [1, 1, 1, 1, *bias][-len(scores) : -2]
    blocks = -(-queries // _BLOCK_SIDE) * -(-keys // _BLOCK_SIDE) * math.prod(kept)
    for side in sorted(range(len(leading)), key=leading.__getitem__) if is_on_gpu else ():
        if blocks < _BLOCKS_TO_FILL_A_GPU:
            blocks *= leading[side] // kept[side]
            kept[side] = leading[side]
    return *kept, queries, keys


def _new_bias_gradient(bias: Tensor, lse: Tensor, keys: int) -> Tensor:
    return bias.new_empty(bias_gradient_shape(bias.shape, (*lse.shape, keys), bias.is_cuda))


def _summed(gradient: Tensor, like: Tensor) -> Tensor:
    """Autocast may widen a sum."""
    return gradient.sum_to_size(like.shape).to(like.dtype)


class _Gradients(Attention, Backward):
    operation = "attention"

    def _call(
        self, function: Native, operands: Operands, options: Options, d_bias: Any, d_sinks: Any
    ) -> Any:
        if not self.is_scored:
            operands = *operands, None
        end = len(operands) - 3 * self.is_scored
        out, *saved = operands[end - 5 : end]
        forward = *operands[: end - 5], *operands[end:], *self.absent, *[False] * self.takes_lists
        return function(options[: IS_SAVED + 1], out, *forward, *saved, d_bias, d_sinks)

    def _new_needed(self, biases: Sequence[Any], operands: Operands, options: Options) -> list[Any]:
        pairs = zip((*biases, operands[-3]), options[-1], strict=True)
        return [x.new_empty(x.shape) for x, is_needed in pairs if is_needed]


class ListGradients(_Gradients):
    compute = _native.attention_gradients

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        if not self.is_scored:
            return self._call(function, operands, options, None, None)
        (Q, K, _, bias, _, lse), sinks = operands[:6], operands[-3]
        *bias_needs, sinks_need = options[-1]
        d_bias = [
            _new_bias_gradient(bias[i], lse[i], K[i].shape[0]) if is_needed else None
            for i, is_needed in enumerate(bias_needs)
        ]
        d_sinks = None
        if sinks_need:
            d_sinks = lse[0].new_empty((len(Q), *sinks.shape))
        first = self._call(function, operands, options, d_bias or None, d_sinks)
        needed = [_summed(x, bias[i]) for i, x in enumerate(d_bias) if x is not None]
        return *first, needed if d_sinks is None else [*needed, _summed(d_sinks, sinks)]

    def new_results(self, operands: Operands, options: Options) -> Any:
        first = tuple([x.new_empty(x.shape) for x in members] for members in operands[:3])
        if not self.is_scored:
            return first
        return *first, self._new_needed(operands[3] or (), operands, options)


class _TensorGradients(_Gradients):
    """What a packed batch and a batch share. Only the latter's first need is ever set."""

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        if not self.is_scored or not any(options[-1]):
            return self._call(function, operands, options, None, None)
        bias, lse, sinks = operands[4], operands[-7], operands[-3]
        bias_needs, sinks_need = options[-1]
        keys = operands[1].shape[2 if options[HEADS_FIRST] else 1]
        d_bias = _new_bias_gradient(bias, lse, keys) if bias_needs else None
        d_sinks = lse.new_empty(lse.shape[:-1]) if sinks_need else None
        first = self._call(function, operands, options, d_bias, d_sinks)
        pairs = (d_bias, bias), (d_sinks, sinks)
        return *first, *(_summed(x, like) for x, like in pairs if x is not None)

    def new_results(self, operands: Operands, options: Options) -> Any:
        first = tuple(new_heads(x, x.shape[-1], options[HEADS_FIRST]) for x in operands[:3])
        if not self.is_scored:
            return first
        return [*first, *self._new_needed(operands[4:5], operands, options)]


class PackedGradients(_TensorGradients):
    compute = _native.varlen_gradients


class BatchedGradients(_TensorGradients):
    compute = _native.batched_gradients
    layout_tag = torch.Tag.needs_exact_strides  # Each gradient's strides follow from its input's.
