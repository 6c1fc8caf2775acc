"""Recognises transformers' mask functions, which are closures, by the code that they run.

Evaluating one instead would cost a matrix of queries by keys, and a read by the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]


class Pattern(NamedTuple):
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    sequence_ids: Tensor | None = None  # [batch, tokens], where rows hold several sequences


def is_plain(function: MaskFunction) -> bool:
    return (
        function is masking_utils.causal_mask_function
        or function is masking_utils.bidirectional_mask_function
    )


def read_pattern(function: MaskFunction) -> Pattern:
    pattern = Pattern()
    for term in _terms(function):
        if term is masking_utils.causal_mask_function:
            pattern = pattern._replace(causal=True)
        elif term is masking_utils.bidirectional_mask_function:
            continue
        elif _made_by(term, masking_utils.packed_sequence_mask_function):
            if pattern.sequence_ids is not None:
                raise NotImplementedError("covey cannot express two packings of one batch")
            pattern = pattern._replace(sequence_ids=_argument(term))
        elif _made_by(term, masking_utils.sliding_window_overlay) and _argument(term) > 0:
            pattern = _narrowed(pattern, _argument(term) - 1, -1)
        elif _made_by(term, masking_utils.sliding_window_bidirectional_overlay):
            pattern = _narrowed(pattern, _argument(term), _argument(term))
        else:
            name = getattr(term, "__qualname__", repr(term))
            raise NotImplementedError(
                f"covey cannot express the mask function {name}; "
                "it has causal, bidirectional and sliding masks, padding and packing"
            )
    return pattern


def _terms(function: MaskFunction) -> list[MaskFunction]:
    if _made_by(function, masking_utils.and_masks):
        return [term for part in _argument(function) for term in _terms(part)]
    return [function]


def _made_by(function: Any, factory: Callable[..., MaskFunction]) -> bool:
    return hasattr(function, "__code__") and function.__code__ in factory.__code__.co_consts


def _argument(closure: Any) -> Any:
    (cell,) = closure.__closure__
    return cell.cell_contents


def _narrowed(pattern: Pattern, left: int, right: int) -> Pattern:
    def nearer(a: int, b: int) -> int:
        return max(a, b) if -1 in (a, b) else min(a, b)

    window = nearer(pattern.window[0], left), nearer(pattern.window[1], right)
    return pattern._replace(window=window)
