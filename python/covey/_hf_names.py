"""Keywords and attributes that covey does not know, and those that the user has vouched for."""

from typing import NoReturn

HARMLESS: set[str] = set()


def refuse_unknown(name: str, role: str) -> NoReturn:
    raise NotImplementedError(
        f"covey does not know {name}, {role}, and ignoring it might change the answer; "
        f'if it cannot, call covey.hf.register(harmless=["{name}"])'
    )
