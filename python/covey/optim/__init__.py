"""Optimizers whose products covey groups. torch is imported when one is first asked for."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.optim._muon import Muon

__all__ = ["Muon"]


def __getattr__(name: str) -> Any:
    if name != "Muon":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from covey.optim._muon import Muon

    return Muon
