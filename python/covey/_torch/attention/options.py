"""How attention's options travel: as one tuple, and as the tail of an operator's arguments.

The tuple has causal, scale, window, the plain options, return_lse, and whether the results are
saved for a backward pass. An operator's always are, and so it always gives lse.
"""

from typing import Any

from covey._torch import as_float, as_int
from covey._torch.operator import Call, Operands, Operator, Options

# Only the extension interprets these. A schema has the first few, and the rest keep these values.
PLAIN_OPTIONS = {"softcap": 0.0, "deterministic": False, "dropout": 0.0, "heads_first": False}
DROPOUT, HEADS_FIRST = (3 + list(PLAIN_OPTIONS).index(x) for x in ("dropout", "heads_first"))
IS_SAVED = 4 + len(PLAIN_OPTIONS)

_DEFAULTS = tuple(PLAIN_OPTIONS.values())
_KINDS = tuple((bool,) if type(x) is bool else (int, float) for x in (*_DEFAULTS, False, False))

# What a scored operator's tensors end with, for all its problems.
SHARED = "Tensor? sinks, Tensor? alibi_slopes, Tensor? seed"


def schema_up_to(last: str) -> str:
    """The options' part of a schema that ends with the plain option `last`."""
    names = list(PLAIN_OPTIONS)
    plain = [
        f"{'bool' if type(PLAIN_OPTIONS[name]) is bool else 'Scalar'} {name}"
        for name in names[: names.index(last) + 1]
    ]
    return ", ".join(
        ["str? causal, Scalar? scale, SymInt window_left, SymInt window_right", *plain]
    )


class Attention(Operator):
    """What the operators of both passes share.

    One that is not scored lacks a bias, the shared tensors and dropout.
    """

    masks = ("bias", "key_mask")

    def __init__(self, name: str, schema: str) -> None:
        super().__init__(name, schema)
        self.is_scored = SHARED in schema
        self.plain_count = sum(f" {option}" in schema for option in PLAIN_OPTIONS)
        # What the extension takes in place of those tensors.
        self.absent = () if self.is_scored else (None,) * (4 if self.takes_lists else 3)

    def suits(self, operands: Operands, options: Options, out: Any) -> bool:
        causal, scale, window = options[:3]
        return (
            (isinstance(causal, bool) or causal in ("bottom_right", "top_left"))
            and (scale is None or isinstance(scale, (int, float)))
            and isinstance(window, (list, tuple))
            and len(window) == 2
            and all(isinstance(side, int) for side in window)
            and all(isinstance(x, _KINDS[i]) for i, x in enumerate(options[3:]))
        )

    def settle(self, operands: Operands, options: Options) -> Options:
        causal, scale, (left, right) = options[:3]
        if scale is not None and type(scale) is not float:
            scale = as_float(scale)
        if type(left) is not int or type(right) is not int:
            left, right = as_int(left), as_int(right)
        given = options[3 : IS_SAVED - 1]
        plain = [x if type(x) is float or type(x) is bool else as_float(x) for x in given]
        return causal, scale, (left, right), *plain, True, True, *options[IS_SAVED + 1 :]

    def to_schema(self, operands: Operands, options: Options, out: Any) -> tuple[Any, ...]:
        causal, scale, window = options[:3]
        if isinstance(causal, bool):
            causal = "bottom_right" if causal else None
        lists = [members or [] for members in operands[: self.list_count]]
        tensors = *lists, *operands[self.list_count :]
        plain = options[3 : 3 + self.plain_count]
        return *tensors, causal, scale, *window, *plain, *options[IS_SAVED + 1 :]

    def from_schema(self, arguments: tuple[Any, ...]) -> Call:
        operands = list(arguments[: len(self.labels)])
        for at in range(self.list_count):
            if self.optional[at] and not operands[at]:
                operands[at] = None
        causal, scale, left, right, *rest = arguments[len(self.labels) :]
        rest[self.plain_count : self.plain_count] = *_DEFAULTS[self.plain_count :], True, True
        return operands, (False if causal is None else causal, scale, (left, right), *rest)
