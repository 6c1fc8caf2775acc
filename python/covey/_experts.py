"""A layer of experts, and its routing. A plain call goes straight to the extension."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple

from covey import _native
from covey._gemm import Matrix
from covey._quantized import Quantized

if TYPE_CHECKING:
    from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "identity"]
Gating = Literal["concatenated", "interleaved", "none"]
Clamp = Literal["before", "after", "gpt_oss"]


class Routing(NamedTuple, Generic[Matrix]):
    """Choices sorted into rows, by expert. Token t's j-th choice has the number t * top_k + j."""

    offsets: Matrix  # For each expert, the end of its rows.
    order: Matrix  # For each row, its choice's number.
    rows: Matrix  # For each choice, its row.


def experts(
    hidden: Matrix,
    top_k_index: Matrix,
    top_k_weights: Matrix,
    gate_up: Matrix | Quantized,
    down: Matrix | Quantized,
    *,
    activation: Activation | Callable[[Tensor], Tensor] = "silu",
    gating: Gating = "concatenated",
    gate_up_bias: Matrix | None = None,
    down_bias: Matrix | None = None,
    transposed: bool = False,
    clamp: Clamp | None = None,
    limit: float | None = None,
    quantize_activations: bool = False,
    gate_up_lora: tuple[Matrix, Matrix] | None = None,
    down_lora: tuple[Matrix, Matrix] | None = None,
) -> Matrix:
    """Send each token through the experts that it chose, and add up their weighted results.

        p = gate_up[e] @ hidden[t] + gate_up_bias[e]        where e = top_k_index[t, j]
        out[t] = sum over j of top_k_weights[t, j] * (down[e] @ activation(p) + down_bias[e])

    Args:
        hidden: [tokens, H]. All tensors are on one device, with any strides; or all are NumPy
            arrays, and then so is the result.
        top_k_index: [tokens, top_k], int32 or int64. -1 and the number of experts mean no
            expert. The CPU refuses any other index outside the experts. On a GPU it makes its
            token's result and the gradients NaN, and a later call or `check_errors` raises.
        top_k_weights: [tokens, top_k], of any floating-point dtype. The rest have hidden's.
        gate_up: [experts, P, H], where P is 2 I, or I without gating.
        down: [experts, H, I]. Beside a 16-bit hidden, either stack or both may be a `Quantized`.
        activation: A name; or a function from [tokens * top_k, P] to [tokens * top_k, I], with
            rows as `route` sorts them, which replaces the gating too and allows any P.
        gating: "concatenated" is f(p[:I]) * p[I:], "interleaved" is f(p[::2]) * p[1::2], and
            "none" is f(p).
        gate_up_bias: [experts, P].
        down_bias: [experts, H].
        transposed: gate_up is [experts, H, P] and down is [experts, I, H].
        clamp, limit: Each needs the other. For a gate g, whose partner clamped to within the limit
            L is v, "before" is f(min(g, L)) * v and "after" is min(f(g), L) * v. "gpt_oss" is
            x * sigmoid(1.702 * x) * (v + 1), where x = min(g, L).
        quantize_activations: Round each token and each activation to FP8, with a scale for each
            128 columns, so that both products can use FP8 tensor cores. Both stacks must be e4m3.
            The backward pass takes that rounding for the identity.
        gate_up_lora, down_lora: A pair (a, b) of [experts, rank, K] and [experts, N, rank], for a
            stack that takes K columns to N. The layer acts as if those weights were w + b @ a, but
            never forms that sum. `transposed` does not change these shapes.

    It takes part in autograd, to first order, and in autocast, torch.compile and torch.export.

    Raises:
        ValueError: A size, device or value is wrong.
        TypeError: A dtype or a kind of object is wrong.
    """
    tensors: tuple[object, ...]
    tensors = hidden, top_k_index, top_k_weights, gate_up, down, gate_up_bias, down_bias
    options = activation, gating, transposed, clamp, limit, quantize_activations
    is_plain = gate_up_lora is None and down_lora is None
    if not is_plain:
        tensors += (
            *_factors_of(gate_up_lora, "gate_up_lora"),
            *_factors_of(down_lora, "down_lora"),
        )
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        entry = _native.experts if is_plain else _native.lora_experts
        out: Matrix | None = entry(options, *tensors)
        if out is not None:
            return out
    from covey.ops import _OPERATORS

    operator = _OPERATORS["experts" if is_plain else "lora_experts"]
    return operator.dispatch(tensors, options)  # type: ignore[no-any-return]


def _factors_of(lora: object, name: str) -> tuple[object, ...]:
    if lora is None:
        return None, None
    if not isinstance(lora, (tuple, list)):
        raise TypeError(f"{name} must be a pair (a, b) or None, not {type(lora).__name__}")
    if len(lora) != 2:
        raise ValueError(f"{name} must be a pair (a, b), but it has {len(lora)} members")
    if lora[0] is None or lora[1] is None:
        raise TypeError(f"{name} must have both of its factors, but one is None")
    return tuple(lora)


def route(top_k_index: Matrix, experts: int) -> Routing[Matrix]:
    """Sort the choices by expert, keeping their order within each, with the skipped ones last.

    Args:
        top_k_index: [tokens, top_k], or [tokens] for one choice each; otherwise as for `experts`.
        experts: How many there are.

    Returns:
        Three int32 vectors on the same device. `offsets` is what `grouped_mm` takes as `offs`.
        After a bad index on a GPU every offset is -1, so that products by them are NaN.

    Raises:
        ValueError: A size, device or value is wrong.
        TypeError: A dtype or a kind of object is wrong.
    """
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        vectors = _native.route((experts,), top_k_index)
        if vectors is not None:
            return Routing(*vectors)
    from covey.ops import _OPERATORS

    return Routing(*_OPERATORS["route"].dispatch((top_k_index,), (experts,)))
