"""A LoRA layer whose adapters have different ranks, in one CUDA graph.

Each token names an adapter, and only the GPU knows how many tokens each adapter gets. A Triton
kernel turns those counts into two tables of products, which covey runs:

    hidden = tokens @ down.T             [count, rank]
    output += scale * hidden @ up.T      [count, out_features]

The graph is captured once and replayed with new routing. Each replay is checked against torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

import covey

DTYPE = torch.bfloat16


@triton.jit
def write_product(
    record: tl.tensor,
    mask: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a: tl.tensor,
    a_pitch: tl.tensor,
    weight: tl.tensor,
    d: tl.tensor,
    d_pitch: tl.tensor,
) -> None:
    """Describe D = A @ weight.T, all three stored by rows."""
    tl.store(record + covey.RECORD_OFFSETS.m, m, mask)
    tl.store(record + covey.RECORD_OFFSETS.n, n, mask)
    tl.store(record + covey.RECORD_OFFSETS.k, k, mask)
    tl.store(record + covey.RECORD_OFFSETS.a, a.to(tl.int64), mask)
    tl.store(record + covey.RECORD_OFFSETS.a_row_stride, a_pitch, mask)
    tl.store(record + covey.RECORD_OFFSETS.b, weight, mask)
    tl.store(record + covey.RECORD_OFFSETS.b_col_stride, k, mask)
    tl.store(record + covey.RECORD_OFFSETS.d, d.to(tl.int64), mask)
    tl.store(record + covey.RECORD_OFFSETS.d_row_stride, d_pitch, mask)


@triton.jit
def write_tables(
    shrink: tl.tensor,
    expand: tl.tensor,
    record_count: tl.tensor,
    token_counts: tl.tensor,
    ranks: tl.tensor,
    downs: tl.tensor,
    ups: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    hidden: tl.tensor,
    output: tl.tensor,
    ADAPTERS: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    HIDDEN_PITCH: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One lane an adapter. The tokens are sorted by adapter, and an idle one gets no record."""
    adapter = tl.arange(0, LANES)
    m = tl.load(token_counts + adapter, adapter < ADAPTERS, other=0)
    busy = m > 0
    first_row = tl.cumsum(m, 0) - m
    word = (tl.cumsum(busy.to(tl.int32), 0) - 1) * covey.RECORD_WORDS
    tl.store(record_count, tl.sum(busy.to(tl.int32), 0))

    rank = tl.load(ranks + adapter, busy)
    down, up = tl.load(downs + adapter, busy), tl.load(ups + adapter, busy)
    x = tokens + first_row * IN_FEATURES
    h = hidden + first_row * HIDDEN_PITCH
    y = output + first_row * OUT_FEATURES
    write_product(shrink + word, busy, m, rank, IN_FEATURES, x, IN_FEATURES, down, h, HIDDEN_PITCH)
    write_product(expand + word, busy, m, OUT_FEATURES, rank, h, HIDDEN_PITCH, up, y, OUT_FEATURES)
    scale_bits = tl.load(scales + adapter, busy).to(tl.int64, bitcast=True)
    tl.store(expand + word + covey.RECORD_OFFSETS.alpha, scale_bits, busy)
    tl.store(expand + word + covey.RECORD_OFFSETS.c, y.to(tl.int64), busy)


@dataclass
class Adapter:
    down: torch.Tensor  # [rank, in_features], contiguous
    up: torch.Tensor  # [out_features, rank], contiguous
    scale: float


class LoraLayer:
    def __init__(self, weight: torch.Tensor, adapters: Sequence[Adapter]) -> None:
        self.weight = weight
        self.adapters = adapters  # The tables hold bare addresses: this keeps the memory alive.
        device = weight.device
        ranks = [len(adapter.down) for adapter in adapters]
        self.hidden_pitch = triton.cdiv(max(ranks), 8) * 8  # Rows of 16 bytes get faster kernels.
        self.ranks = torch.tensor(ranks, device=device)
        self.downs = torch.tensor([adapter.down.data_ptr() for adapter in adapters], device=device)
        self.ups = torch.tensor([adapter.up.data_ptr() for adapter in adapters], device=device)
        self.scales = torch.tensor([a.scale for a in adapters], dtype=torch.float64, device=device)
        self.record_count = torch.zeros((), dtype=torch.int32, device=device)

        # What no routing changes is written once.
        self.shrink = covey.new_table(len(adapters), device=device)
        self.expand = covey.new_table(len(adapters), device=device)
        shrink, expand = covey.table_fields(self.shrink), covey.table_fields(self.expand)
        for fields in (shrink, expand):
            fields.a_col_stride[:] = fields.b_row_stride[:] = fields.d_col_stride[:] = 1
        shrink.alpha[:] = expand.beta[:] = expand.c_col_stride[:] = 1
        expand.c_row_stride[:] = len(weight)

    def __call__(self, tokens: torch.Tensor, routing: torch.Tensor) -> torch.Tensor:
        """`tokens` is [T, in_features], and `routing` holds each token's adapter."""
        order = routing.argsort()
        token_counts = torch.zeros_like(self.ranks).index_add_(0, routing, torch.ones_like(routing))
        tokens = tokens.index_select(0, order)
        hidden = tokens.new_empty(len(tokens), self.hidden_pitch)
        output = tokens @ self.weight.T
        write_tables[(1,)](
            *(self.shrink, self.expand, self.record_count, token_counts),
            *(self.ranks, self.downs, self.ups, self.scales),
            *(tokens, hidden, output),
            ADAPTERS=len(self.adapters),
            IN_FEATURES=tokens.shape[1],
            HIDDEN_PITCH=self.hidden_pitch,
            OUT_FEATURES=output.shape[1],
            LANES=triton.next_power_of_2(len(self.adapters)),
        )
        covey.gemm_table(self.shrink, self.record_count, dtype=tokens.dtype)
        covey.gemm_table(self.expand, self.record_count, dtype=tokens.dtype)
        return torch.empty_like(output).index_copy_(0, order, output)


def check(
    layer: LoraLayer, tokens: torch.Tensor, routing: torch.Tensor, result: torch.Tensor
) -> None:
    """Compare with a float64 loop over the adapters, element by element."""
    x = tokens.double()
    base = x @ layer.weight.double().T
    expected, magnitude = base.clone(), base.abs()
    for index, adapter in enumerate(layer.adapters):
        rows = routing == index
        hidden = x[rows] @ adapter.down.double().T
        expected[rows] += adapter.scale * hidden @ adapter.up.double().T
        magnitude[rows] += adapter.scale * hidden.abs() @ adapter.up.double().abs().T
    # The base product, the hidden values and the sum are each rounded once.
    bound = 2 * torch.finfo(DTYPE).eps * magnitude
    wrong = ~((result.double() - expected).abs() <= bound)
    if wrong.any():
        adapters = sorted(set(routing[wrong.any(1)].tolist()))
        raise AssertionError(f"{int(wrong.sum())} elements differ, under adapters {adapters}")


def random_layer(
    in_features: int, out_features: int, ranks: Sequence[int], device: str
) -> LoraLayer:
    def weight(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, device=device).mul_(columns**-0.5).to(DTYPE)

    adapters = [Adapter(weight(r, in_features), weight(out_features, r), 16 / r) for r in ranks]
    return LoraLayer(weight(out_features, in_features), adapters)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This example needs a CUDA GPU.")
    torch.manual_seed(0)
    ranks = [8, 64, 4, 16, 128, 32]
    layer = random_layer(1024, 2048, ranks, "cuda")
    tokens = torch.randn(2048, 1024, dtype=DTYPE, device="cuda")
    routing = torch.zeros(len(tokens), dtype=torch.int64, device="cuda")

    layer(tokens, routing)  # Triton compiles and cuBLAS starts up outside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(tokens, routing)

    print(f"ranks {ranks}")
    for shares in ([1, 1, 1, 1, 1, 1], [50, 0, 1, 0, 9, 0], [0, 0, 0, 0, 0, 1], [1, 2, 4, 8, 0, 9]):
        routing.copy_(torch.tensor(shares, dtype=torch.float32).multinomial(len(tokens), True))
        tokens.normal_()
        graph.replay()
        covey.check_errors()
        check(layer, tokens, routing, result)
        print(f"tokens {routing.bincount(minlength=len(ranks)).tolist()}: matches torch")


if __name__ == "__main__":
    main()
