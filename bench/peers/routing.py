"""Triton kernels that make a layer of a peer's products: they sort the choices, and sum them.

A choice is a token's slot, numbered token * top_k + slot.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# A program of the sort takes one expert and one chunk of the choices.
SHORTEST_CHUNK, LONGEST_CHUNK = 128, 4096
SUMMED_COLUMNS = 1024


class Tiles(NamedTuple):
    """The choices by expert, with each expert's padded to whole tiles by the number of choices."""

    choices: Tensor
    experts: Tensor  # One for each tile.
    length: Tensor  # How much of `choices` is written.


@triton.jit
def _load_chunk(
    index: tl.tensor, total: tl.tensor, chunk: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    choice = chunk * CHUNK + tl.arange(0, CHUNK)
    return choice, tl.load(index + choice, choice < total, other=-1).to(tl.int32)


@triton.jit
def _count(
    index: tl.tensor, total: tl.tensor, counts: tl.tensor, CHUNK: tl.constexpr, BINS: tl.constexpr
) -> None:
    chunk = tl.program_id(0)
    _, chosen = _load_chunk(index, total, chunk, CHUNK)
    tl.store(counts + chunk * BINS + tl.arange(0, BINS), tl.histogram(chosen, BINS, chosen >= 0))


@triton.jit
def _rank(
    index: tl.tensor,
    total: tl.tensor,
    counts: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BINS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The chunk's choices, which are this expert's, their ranks there, and all experts' sizes."""
    expert, chunk = tl.program_id(0), tl.program_id(1)
    choice, chosen = _load_chunk(index, total, chunk, CHUNK)
    is_mine = chosen == expert
    rank = tl.cumsum(is_mine.to(tl.int32), 0) - 1
    if CHUNKS == 1:
        sizes = tl.histogram(chosen, BINS, chosen >= 0)
    else:
        chunks = tl.arange(0, CHUNKS)
        sizes = tl.sum(tl.load(counts + chunks[:, None] * BINS + tl.arange(0, BINS)[None, :]), 0)
        rank += tl.sum(tl.load(counts + chunks * BINS + expert, chunks < chunk, other=0), 0)
    return choice, is_mine, rank, sizes


@triton.jit
def _sort_into_rows(
    index: tl.tensor,
    total: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    choice, is_mine, rank, sizes = _rank(index, total, counts, CHUNK, CHUNKS, BINS)
    start = tl.sum(tl.where(tl.arange(0, BINS) < expert, sizes, 0), 0)
    tl.store(rows + choice, start + rank, is_mine)
    if tl.program_id(1) == 0:
        tl.store(offsets + expert, start)
        tl.store(offsets + expert + 1, total, expert == tl.num_programs(0) - 1)


@triton.jit
def _write_tiles(
    choice: tl.tensor,
    is_mine: tl.tensor,
    rank: tl.tensor,
    sizes: tl.tensor,
    total: tl.tensor,
    choices: tl.tensor,
    experts: tl.tensor,
    length: tl.tensor,
    HEIGHT: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    expert, bins = tl.program_id(0), tl.arange(0, BINS)
    start = tl.sum(tl.where(bins < expert, tl.cdiv(sizes, HEIGHT), 0), 0) * HEIGHT
    place = start + rank
    tl.store(choices + place, choice, is_mine)
    tl.store(experts + place // HEIGHT, expert, is_mine & (rank % HEIGHT == 0))
    if tl.program_id(1) == 0:
        size = tl.sum(tl.where(bins == expert, sizes, 0), 0)
        end = start + tl.cdiv(size, HEIGHT) * HEIGHT
        padding = start + size + tl.arange(0, 256)  # No tile is higher.
        tl.store(choices + padding, total, padding < end)
        tl.store(length, end, expert == tl.num_programs(0) - 1)


@triton.jit
def _sort_into_tiles(
    index: tl.tensor,
    total: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    experts: tl.tensor,
    length: tl.tensor,
    choices_2: tl.tensor,
    experts_2: tl.tensor,
    length_2: tl.tensor,
    HEIGHT: tl.constexpr,
    HEIGHT_2: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    choice, is_mine, rank, sizes = _rank(index, total, counts, CHUNK, CHUNKS, BINS)
    _write_tiles(choice, is_mine, rank, sizes, total, choices, experts, length, HEIGHT, BINS)
    if HEIGHT_2 != HEIGHT:
        _write_tiles(
            choice, is_mine, rank, sizes, total, choices_2, experts_2, length_2, HEIGHT_2, BINS
        )


@triton.jit
def _weighted_sum(
    products: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    summed = tl.zeros([COLUMNS], tl.float32)
    for slot in tl.static_range(TOP_K):
        choice = token * TOP_K + slot
        row = choice if rows is None else tl.load(rows + choice).to(tl.int64)
        product = tl.load(products + row * WIDTH + column, column < WIDTH)
        summed += product.to(tl.float32) * tl.load(weights + choice).to(tl.float32)
    tl.store(out + token * WIDTH + column, summed, column < WIDTH)


def _integers(index: Tensor, *shape: int) -> Tensor:
    return index.new_empty(shape, dtype=torch.int32)


def _sort(kernel: triton.JITFunction, index: Tensor, experts: int, *arguments: object) -> None:
    """One launch, and another before it that counts if there are several chunks."""
    total, bins = index.numel(), max(32, triton.next_power_of_2(experts))
    chunk = min(max(triton.next_power_of_2(total), SHORTEST_CHUNK), LONGEST_CHUNK)
    chunks = triton.next_power_of_2(triton.cdiv(total, chunk))
    settings = {"CHUNK": chunk, "BINS": bins, "num_warps": max(4, chunk // 256)}
    counts = _integers(index, chunks, bins)
    if chunks > 1:
        _count[(chunks,)](index, total, counts, **settings)
    kernel[experts, chunks](index, total, counts, *arguments, CHUNKS=chunks, **settings)


def sort_into_rows(index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each choice's row when they are sorted by expert, and the experts + 1 offsets of the runs."""
    rows, offsets = _integers(index, *index.shape), _integers(index, experts + 1)
    _sort(_sort_into_rows, index, experts, rows, offsets)
    return rows, offsets


def sort_into_tiles(index: Tensor, experts: int, heights: tuple[int, int]) -> tuple[Tiles, Tiles]:
    """For two products at once, whose tiles may differ in height."""
    tiles = {}
    for height in set(heights):
        most = index.numel() // height + experts
        tiles[height] = Tiles(*(_integers(index, size) for size in (most * height, most, 1)))
    first, second = (tiles[height] for height in heights)
    _sort(_sort_into_tiles, index, experts, *first, *second, *heights)
    return first, second


def weighted_sum(products: Tensor, weights: Tensor, rows: Tensor | None = None) -> Tensor:
    """Sums each token's products in float32. Without `rows`, they are in the choices' order."""
    (tokens, top_k), width = weights.shape, products.shape[1]
    out = products.new_empty(tokens, width)
    grid = tokens, triton.cdiv(width, SUMMED_COLUMNS)
    _weighted_sum[grid](products, weights, rows, out, width, top_k, SUMMED_COLUMNS)
    return out
