"""Refusals of names that covey does not know, and of values that the host cannot always read."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

HARMLESS: set[str] = set()  # The keywords and attributes that the user has vouched for.


def refuse_unknown(name: str, role: str) -> NoReturn:
    raise NotImplementedError(
        f"covey does not know {name}, {role}, and ignoring it might change the answer; "
        f'if it cannot, call covey.hf.register(harmless=["{name}"])'
    )


class Check(NamedTuple):
    passed: Tensor | bool  # A tensor holds one bool.
    message: str
    waits: bool = True  # Whether the host waits for a GPU to learn the result.
    error: type[Exception] = NotImplementedError


def unless(fault: Tensor | bool, message: str, waits: bool = True) -> Check:
    return Check(~fault if isinstance(fault, Tensor) else not fault, message, waits)


def enforce(checks: list[Check]) -> Tensor | None:
    """Raises for a check that the host can read. Gives whether all the others passed, if any."""
    unread = None
    for passed, message, waits, error in checks:
        if isinstance(passed, Tensor) and (is_tracing(passed) or not (waits or passed.is_cpu)):
            unread = passed if unread is None else unread & passed.to(unread.device)
        elif not passed:
            raise error(message)
    return unread


def spoiled_unless(passed: Tensor | None, offsets: Tensor) -> Tensor:
    """covey reports negative offsets from any device, even in compiled or captured code."""
    return offsets if passed is None else torch.where(passed.to(offsets.device), offsets, -1)
