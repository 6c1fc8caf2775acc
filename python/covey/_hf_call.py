"""What a model was called with, which its mask builder and its attention layers may not be told."""

import threading
from dataclasses import dataclass

from torch import Tensor


@dataclass
class Call:
    outer: "Call | None"  # That of the model which holds this one.
    positions: Tensor | None
    takes_positions: bool  # Otherwise the model numbers a row's tokens itself.
    may_cache: bool
    packed_before: bool | Tensor  # The mark on its cache.
    packed: bool | Tensor | None = None  # The next mark, once a causal layer has run.


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None  # torch.compile misreads a default that is on the class.


# A checkpointed layer runs again after its call has ended, and then only its mask has that call.
RUNNING = _Running()
