"""The operators of attention over a cache. Neither has a backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _native
from covey._torch import AUTOCAST_DTYPES, as_int, needs_gradients
from covey._torch.attention.layouts import new_heads, new_lse
from covey._torch.attention.options import IS_SAVED, SHARED, Attention, schema_up_to
from covey._torch.operator import Native, Operands, Operator, Options


class _OnPages(Attention):
    """Its operands begin with q and the two caches."""

    follow_the_cache: tuple[int, ...]  # The operands that autocast gives the cache's dtype.

    def dispatch(
        self, operands: Operands, options: Options, out: Any = None, share_storage: bool = False
    ) -> Any:
        """Casting the cache would copy all of it, so autocast's dtype is only the result's."""
        cache = operands[1]
        if out is not None or not _is_autocast(cache):
            return Operator.dispatch(self, operands, options, out)
        cast = [
            x.to(cache.dtype) if at in self.follow_the_cache and _is_autocast(x) else x
            for at, x in enumerate(operands)
        ]
        results = Operator.dispatch(self, cast, options)
        low = torch.get_autocast_dtype(cache.device.type)
        return (results[0].to(low), results[1]) if isinstance(results, tuple) else results.to(low)


def _is_autocast(x: object) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in AUTOCAST_DTYPES
        and (x.is_cpu or x.is_cuda)
        and torch.is_autocast_enabled(x.device.type)
    )


class Paged(_OnPages):
    entry, compute, check = _native.paged_attention, _native.compute_paged, _native.check_paged
    follow_the_cache = (0,)

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        return function(options, out, *operands)

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        q, _, v = operands[:3]
        return new_heads(q, v.shape[-1], False), new_lse(q, False)

    def gradients(self, record: Any, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        raise NotImplementedError(
            "attention with a page_table has no backward pass; pack the keys to train"
        )


def _with_offsets(caches: Sequence[Tensor]) -> Tensor:
    """A tensor with an element for each cache that starts inside its storage.

    Inductor loses the offset of a tensor that an operator writes to, and writes elsewhere.
    torch.compile can branch on a shape, but not on an offset.
    """
    return torch.empty(sum(bool(cache.storage_offset() != 0) for cache in caches))


torch.library.define("covey::_with_offsets", "(Tensor[] caches) -> Tensor")
torch.library.impl("covey::_with_offsets", "CompositeImplicitAutograd", _with_offsets)


class Appending(_OnPages):
    """Its options end with a length for all sequences, or None, and with rotary_interleaved.

    Its lse is [heads, batch, queries].
    """

    entry, compute = _native.kvcache_attention, _native.compute_kvcache
    check = _native.check_kvcache
    follow_the_cache = 0, 3, 4

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        return function(options[: IS_SAVED + 1], *options[IS_SAVED + 1 :], *operands)

    def differentiable(
        self,
        operands: Operands,
        options: Options,
        tensors: Sequence[Any],
        eager: bool,
        share_storage: bool,
    ) -> Any:
        """It refuses at once, since the caches would drop the gradients of what they are given."""
        if needs_gradients(tensors):
            name = next(label for label, x in self._named(operands, None) if x.requires_grad)
            raise RuntimeError(
                f"{name} requires a gradient, but flash_attn_with_kvcache has no backward pass; "
                "call it under torch.no_grad()"
            )
        return Operator.differentiable(self, operands, options, tensors, eager, share_storage)

    def suits(self, operands: Operands, options: Options, out: Any) -> bool:
        has_length = options[-2] is None or isinstance(options[-2], int)
        return (
            has_length
            and len(torch.ops.covey._with_offsets(operands[1:3])) == 0
            and super().suits(operands, options[: IS_SAVED + 1], out)
        )

    def traced(self, operands: Operands, options: Options) -> Any:
        if torch.compiler.is_exporting() and len(torch.ops.covey._with_offsets(operands[1:3])) > 0:
            raise NotImplementedError(
                "flash_attn_with_kvcache cannot be exported with a cache that starts inside its "
                "storage; give k_cache and v_cache an allocation each"
            )
        return super().traced(operands, options)

    def settle(self, operands: Operands, options: Options) -> Options:
        *most, length, interleaved = super().settle(operands, options)
        return *most, length if length is None else as_int(length), interleaved

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        q, _, v = operands[:3]
        batch, queries, heads, _ = q.shape
        lse = q.new_empty(
            (heads, batch, queries), dtype=torch.promote_types(q.dtype, torch.float32)
        )
        return q.new_empty((batch, queries, heads, v.shape[-1])), lse


Paged(
    "paged_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor seqused_k, Tensor page_table, "
    f"Tensor? first_slots, {SHARED}, {schema_up_to('dropout')}) -> (Tensor out, Tensor lse)",
)
Appending(
    "kvcache_attention",
    "(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, Tensor? v, Tensor? rotary_cos, "
    "Tensor? rotary_sin, Tensor? cache_seqlens, Tensor? cache_leftpad, Tensor? block_table, "
    f"Tensor? cache_batch_idx, Tensor? alibi_slopes, {schema_up_to('softcap')}, SymInt? length, "
    "bool rotary_interleaved) -> (Tensor out, Tensor lse)",
)
