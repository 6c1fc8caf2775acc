"""Refusals of names that covey does not know, and of values that the host cannot always read."""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

import covey

HARMLESS: set[str] = set()  # The keywords and attributes that the user has vouched for.


def refuse_unknown(name: str, role: str) -> NoReturn:
    raise NotImplementedError(
        f"covey does not know {name}, {role}, and ignoring it might change the answer; "
        f'if it cannot, call covey.hf.register(harmless=["{name}"])'
    )


class Fault(NamedTuple):
    present: Tensor | bool  # A tensor holds one bool.
    message: str
    error: type[Exception] = NotImplementedError


def enforce(faults: list[Fault]) -> Tensor | None:
    """Raises for a fault that the host can read at once. Gives whether any other is present."""
    unread = None
    for present, message, error in faults:
        if isinstance(present, Tensor) and (not present.is_cpu or is_tracing(present)):
            unread = present if unread is None else unread | present.to(unread.device)
        elif present:
            raise error(message)
    return unread


def alarm(fault: Tensor) -> Tensor:
    """A scalar: 0, or NaN if there is a fault, which a later covey call then raises.

    covey reports negative offsets from any device, even in compiled or captured code.
    """
    offsets = -fault.expand(2).int()
    token = torch.zeros(1, 1, 1, dtype=torch.float32, device=fault.device)
    return covey.varlen_attention(token, token, token, offsets, offsets).view(())
