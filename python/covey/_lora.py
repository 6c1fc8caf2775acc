"""LoRA with an adapter for each token. A plain call goes straight to the extension."""

from __future__ import annotations

import sys

from covey import _native
from covey._gemm import Matrix


def lora(
    x: Matrix, index: Matrix, a: Matrix, b: Matrix, *, scale: float = 1.0, out: Matrix | None = None
) -> Matrix:
    """Apply each token's own adapter: row t of the result is scale * b[g] @ a[g] @ x[t].

    Args:
        x: [tokens, in_features], with any strides. If it is a NumPy array, so are the others and
            the result.
        index: [tokens], int32 or int64: each token's adapter g, or -1 for none, in any order. The
            CPU refuses any other value. On a GPU it makes that row NaN, or adds nothing to `out`,
            and a later call or `check_errors` raises.
        a: [adapters, rank, in_features], of x's dtype.
        b: [adapters, out_features, rank], of x's dtype.
        scale: LoRA's alpha / rank.
        out: [tokens, out_features], such as the base layer's output. The result is added to it,
            and it is returned. The rows of tokens without an adapter keep their bits.

    It takes part in autograd, autocast, torch.compile and torch.export, with `out` too.

    Raises:
        ValueError: A size, device or value is wrong.
        TypeError: A dtype or a kind of object is wrong.
    """
    loaded_torch = sys.modules.get("torch")
    if loaded_torch is None or not loaded_torch.compiler.is_dynamo_compiling():
        result: Matrix | None = _native.lora((scale,), x, index, a, b, None, out)
        if result is not None:
            return result
    from covey.ops import _OPERATORS

    return _OPERATORS["lora"].dispatch((x, index, a, b, None), (scale,), out)  # type: ignore[no-any-return]
