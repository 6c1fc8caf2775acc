"""An expert layer's tensors, and the check of its results against f64."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from bench.experts_cases import ExpertsCase
from bench.list_operands import DTYPES
from bench.timing import HEAVY_FLOOR_US

# A light case takes these in turn, so that a call never finds the last one's experts in L2.
ROTATED_BATCHES = 16
# A result has passed through up to a dozen roundings, each relative to a term of its sum.
ROUNDINGS = 8
RESULT_NAMES = ("out", "d_hidden", "d_top_k_weights", "d_gate_up", "d_down")


class Batch(NamedTuple):
    hidden: Tensor
    top_k_index: Tensor
    top_k_weights: Tensor


class ExpertsOperands:
    """Random normal data. The weights are scaled so that each product keeps its input's size."""

    def __init__(self, case: ExpertsCase, device: torch.device) -> None:
        self.case = case
        self.device = device
        torch.manual_seed(case.seed)
        self.gate_up = self._weights(2 * case.width, case.hidden_size)
        self.down = self._weights(case.hidden_size, case.width)
        count = 1 if case.train or case.floor_us > HEAVY_FLOOR_US else ROTATED_BATCHES
        self.batches = [self._batch() for _ in range(count)]
        self.d_out = self._normal(case.tokens, case.hidden_size)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=DTYPES[self.case.dtype], device=self.device)

    def _weights(self, outputs: int, inputs: int) -> torch.nn.Parameter:
        stack = self._normal(self.case.experts, outputs, inputs)
        return torch.nn.Parameter(stack.mul_(inputs**-0.5))

    def _batch(self) -> Batch:
        case = self.case
        scores, index = torch.randn(case.tokens, case.experts, device=self.device).topk(case.top_k)
        hidden = self._normal(case.tokens, case.hidden_size)
        weights = scores.softmax(-1).to(hidden.dtype)
        return Batch(hidden.requires_grad_(case.train), index, weights.requires_grad_(case.train))

    @cached_property
    def _expected(self) -> list[Tensor]:
        """The first batch's results in RESULT_NAMES' order; without training, only the first."""
        train, index = self.case.train, self.batches[0].top_k_index
        hidden, _, weights = (tensor.detach().double() for tensor in self.batches[0])
        results = [torch.zeros_like(hidden)]
        if train:
            inputs = hidden, weights, self.gate_up, self.down
            results += [torch.zeros_like(tensor, dtype=torch.float64) for tensor in inputs]
        for expert in index.unique().tolist():  # type: ignore[no-untyped-call]
            token, slot = torch.where(index == expert)
            parts = hidden[token], weights[token, slot], self.gate_up[expert], self.down[expert]
            leaves = [part.detach().double().requires_grad_(train) for part in parts]
            x, weight, gate_up, down = leaves
            gate, up = (x @ gate_up.T).chunk(2, -1)
            y = (torch.nn.functional.silu(gate) * up) @ down.T * weight[:, None]
            results[0][token] += y.detach()
            if train:
                gradients = torch.autograd.grad(y, leaves, self.d_out[token].double())
                places: list[tuple[Tensor | int, ...]] = [
                    (token,),
                    (token, slot),
                    (expert,),
                    (expert,),
                ]
                for result, place, gradient in zip(results[1:], places, gradients, strict=True):
                    result[place] += gradient
        return results

    def fault_in(self, results: Sequence[Tensor]) -> str | None:
        """Says how the first batch's results are wrong, if they are."""
        for name, result, expected in zip(RESULT_NAMES, results, self._expected, strict=False):
            if result.shape != expected.shape:
                return f"{name} has shape {list(result.shape)}, not {list(expected.shape)}"
            # The typical size is a token's or an expert's own, but top_k weights are too few.
            sides = tuple(range(0 if name == "d_top_k_weights" else 1, expected.dim()))
            typical = expected.square().mean(sides, keepdim=True).sqrt()
            tolerance = (expected.abs() + typical).mul_(ROUNDINGS * torch.finfo(result.dtype).eps)
            wrong = ~((result.detach() - expected).abs_() <= tolerance)
            if count := int(wrong.sum()):
                first = torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)
                return (
                    f"{name}: {count} wrong elements; {list(map(int, first))} is "
                    f"{result[first].item():.5g}, not {expected[first].item():.5g}"
                )
        return None
