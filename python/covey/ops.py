"""The torch operators that tracers, modes and tensor subclasses see in place of covey's functions.

Importing this module registers them, which loading an exported program needs.
"""

from covey import _attention_ops, _experts_ops, _gemm_ops, _ragged_ops  # noqa: F401

__all__: list[str] = []
