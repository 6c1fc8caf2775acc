"""Gathers paged keys and values into a packed batch, without a wait for the GPU."""

import torch
from torch import Tensor

from covey._torch.inspection import strided


def gather(
    k: Tensor, v: Tensor, cu_k: Tensor, table: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """k, v, cu_k and seqused_k, with room for all of a row of the table in each sequence."""
    _check(k, v, cu_k, table)
    (pages, page_size), (sequences, width) = k.shape[:2], table.shape
    lengths = cu_k.diff()
    is_used = torch.arange(width, device=table.device) * page_size < lengths[:, None]
    page = table.clamp(0, pages - 1)
    is_bad = (is_used & (page != table)).any(1)
    if table.is_cpu and not torch.compiler.is_compiling() and is_bad.any():
        row = is_bad.nonzero()[0].item()
        raise ValueError(f"block_table[{row}] uses a page outside the {pages} that k has")
    offsets = torch.arange(sequences + 1, device=table.device) * (width * page_size)
    # A bad length is what a GPU can report later.
    return k[page].flatten(0, 2), v[page].flatten(0, 2), offsets, lengths.masked_fill(is_bad, -1)


def _check(k: Tensor, v: Tensor, cu_k: Tensor, table: Tensor) -> None:
    for name, x in ("k", k), ("v", v), ("cu_k", cu_k), ("block_table", table):
        if strided(x, name).device != k.device:
            raise ValueError(f"{name} is on {x.device}, but k is on {k.device}")
    if table.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"block_table has dtype {table.dtype}; it must be torch.int32 or torch.int64"
        )
    if k.ndim != 4 or k.shape[0] == 0 or v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            "with block_table, k and v must be [pages, page_size, heads, dim], with a page at "
            f"least: k has shape {list(k.shape)} and v has {list(v.shape)}"
        )
    if table.ndim != 2 or cu_k.shape != (table.shape[0] + 1,):
        raise ValueError(
            f"block_table has shape {list(table.shape)} and cu_k has {list(cu_k.shape)}, but they "
            "must be [sequences, pages] and [sequences + 1]"
        )
