"""Seeded random attention calls."""

import math
import random

import torch

from attention_checks import offsets, packed_operands
from ragged_checks import stack_layout

LENGTHS = [0, 1, 1, 2, 7, 16, 33, 64, 65, 129, 200]
HEADS = [(1, 1), (2, 2), (2, 1), (3, 1), (4, 2), (6, 2)]
ALIGNED_DIMS = [8, 40, 64, 64, 80, 96, 128, 128, 192, 256]
ODD_DIMS = [1, 3, 20, 68, 129, 255]
# Arguments of stack_layout: dimensions from the fastest, padding, and the first element's place.
ALIGNED_LAYOUTS = [((2, 1, 0), 0, 0), ((2, 0, 1), 0, 0), ((2, 1, 0), 8, 8)]
ODD_LAYOUTS = [((2, 1, 0), 0, 1), ((2, 1, 0), 3, 0), ((0, 1, 2), 0, 0), ((1, 2, 0), 1, 1)]


class Draw(random.Random):
    """Even seeds keep to what the fast kernel takes."""

    def __init__(self, seed, dtype, device):
        super().__init__(f"{seed} {dtype}")
        self.aligned, self.dtype, self.device = seed % 2 == 0, dtype, device

    def sides(self):
        dims = ALIGNED_DIMS + ([] if self.aligned else ODD_DIMS)
        dim = self.choice(dims)
        return self.choice(HEADS), (dim, self.choice([dim, self.choice(dims)]))

    def options(self, dim):
        factors = [0.5, 1.5] + ([] if self.aligned else [0, -1])
        return {
            "causal": self.choice([False, True, "top_left"]),
            "scale": self.choice([None, self.choice(factors) / math.sqrt(dim)]),
            "window": self.choice([(-1, -1), self.choices([-1, 0, 1, 20, 70], k=2)]),
            "softcap": self.choice([0, 0, 1.5, 30]),
        }

    def operands(self, queries, keys, sides):
        return packed_operands([queries], [keys], *sides, dtype=self.dtype)[:3]

    def place(self, values):
        layout = self.choice(ALIGNED_LAYOUTS + ([] if self.aligned else ODD_LAYOUTS))
        return stack_layout(values, *layout, self.device)

    def blank_out(self, q, v):
        return self.place(q.new_full((*q.shape[:2], v.shape[2]), math.nan))

    def index_type(self):
        return self.choice([torch.int32, torch.int64])

    def packed_call(self):
        """On the CPU: q, k and v, with tokens in no sequence; and cu_q, cu_k and seqused_k."""
        count, start = self.randint(1, 4), self.choice([0, 0, 3])
        queries, keys = (self.choices(LENGTHS, k=count) for _ in range(2))
        operands = self.operands(sum(queries) + 5, sum(keys) + 5, self.sides())
        cu = offsets(queries, start, self.index_type()), offsets(keys, start, self.index_type())
        used = torch.tensor([self.randint(0, n) for n in keys], dtype=self.index_type())
        return operands, (*cu, self.choice([None, used]))
