"""transformers' Qwen3MoeExperts under its own implementations and covey's, checked against f64."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

import covey.hf
from bench.harness.cases import ELEMENT_BYTES, Measure, Settings, floor_us, read_workloads
from bench.harness.checking import DTYPES, poison
from bench.harness.results import EXPERTS_VARIANTS, Entry, timed_entry
from bench.harness.timing import HEAVY_FLOOR_US, Job, take_turns

# A light case takes these in turn, so that a call never finds the last one's experts in L2.
ROTATED_BATCHES = 16
# A result has passed through up to a dozen roundings, each relative to a term of its sum.
ROUNDINGS = 8
RESULT_NAMES = ("out", "d_hidden", "d_top_k_weights", "d_gate_up", "d_down")


@dataclass(frozen=True)
class ExpertsCase:
    """A gated layer. Each token chooses `top_k` different experts, all equally likely."""

    name: str
    dtype: str
    hidden_size: int
    width: int
    experts: int
    top_k: int
    tokens: int
    train: bool = False
    seed: int = 0

    @property
    def problems(self) -> int:
        return self.experts

    @property
    def floor_us(self) -> float:
        """Only the weights' bytes count."""
        expert_elements = 3 * self.hidden_size * self.width
        operations = (6 if self.train else 2) * self.tokens * self.top_k * expert_elements
        busy = self.experts * (1 - (1 - self.top_k / self.experts) ** self.tokens)
        # Training reads a busy expert twice, and writes an idle one's gradient too.
        touched = 2 * busy + self.experts if self.train else busy
        touched_bytes = touched * expert_elements * ELEMENT_BYTES[self.dtype]
        return floor_us(self.dtype, operations, touched_bytes)

    def measures(self, settings: Settings) -> dict[str, Measure]:
        run = partial(run_measure, self, device=settings.device, rounds=settings.rounds)
        variants = [name for name in EXPERTS_VARIANTS if name in settings.variants]
        return {"experts": Measure(variants, run)}


def load_cases(seed: int | None = None) -> dict[str, ExpertsCase]:
    """A seed redraws every case's routing."""
    layers = read_workloads("experts")
    return {name: ExpertsCase(name, **layer, seed=seed or 0) for name, layer in layers.items()}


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

    def worst_token_error(self, out: Tensor) -> float:
        """Of the first batch's output, the largest of its rows' errors, relative to their norms."""
        expected = self._expected[0]
        errors = torch.linalg.vector_norm(out - expected, dim=1)
        return float((errors / torch.linalg.vector_norm(expected, dim=1)).max())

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


def new_module(implementation: str, operands: ExpertsOperands) -> torch.nn.Module:
    """transformers' module under one experts_implementation, on the operands' own weights."""
    # Late, since it takes seconds and the other suites run without it.
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    covey.hf.register()
    case = operands.case
    config = Qwen3MoeConfig(
        hidden_size=case.hidden_size, moe_intermediate_size=case.width, num_experts=case.experts
    )
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = modeling_qwen3_moe.Qwen3MoeExperts(config)  # type: ignore[no-untyped-call]
    module.gate_up_proj, module.down_proj = operands.gate_up, operands.down
    return module


class Layer:
    def __init__(self, implementation: str, operands: ExpertsOperands) -> None:
        self.implementation = implementation
        self._module = new_module(implementation, operands)
        self._operands = operands

    @property
    def job(self) -> Job:
        # Not stored: a cycle would free these tensors late, while another case's memory is watched.
        return Job(self._rotate, self._operands.device, calls_per_run=len(self._operands.batches))

    def _step(self, batch: Batch) -> list[Tensor]:
        out, operands = self._module(*batch), self._operands
        if not operands.case.train:
            return [out]
        inputs = batch.hidden, batch.top_k_weights, operands.gate_up, operands.down
        return [out, *torch.autograd.grad(out, inputs, operands.d_out)]

    def _rotate(self) -> None:
        for batch in self._operands.batches:
            self._step(batch)

    def fault(self) -> str | None:
        batch = self._operands.batches[0]
        # Twice, because the first run may grow the pool and so change which block comes next.
        for _ in range(2):
            poison([result.detach() for result in self._step(batch)])
        return self._operands.fault_in(self._step(batch))

    def peak_bytes(self) -> int:
        """The most that a training step holds beyond the weights and their gradients."""
        operands, batch = self._operands, self._operands.batches[0]
        inputs = sum(tensor.nbytes for tensor in (*batch, operands.d_out))
        gradients = operands.gate_up.nbytes + operands.down.nbytes
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self._step(batch)
        return torch.cuda.max_memory_allocated() - before + inputs - gradients


def _implementations(variant: str, case: ExpertsCase) -> list[str]:
    if variant == "covey":
        return ["covey"]
    # batched_mm copies an expert's weights for each choice, so it has a chance only on a few.
    return ["grouped_mm", *(["batched_mm"] if case.tokens * case.top_k <= case.experts else [])]


def run_measure(
    case: ExpertsCase,
    variants: list[str],
    device: torch.device,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Entry]:
    """A variant that gets the case wrong is reported and not timed."""
    if not find_spec("transformers"):
        return {name: Entry(absent="missing", reason="it needs transformers") for name in variants}
    operands = ExpertsOperands(case, device)
    # Before any is announced, so that a slow import is not taken for a hang.
    candidates = {
        variant: [Layer(name, operands) for name in _implementations(variant, case)]
        for variant in variants
    }
    entries: dict[str, Entry] = {}
    jobs = {}
    with torch.set_grad_enabled(case.train):
        for variant, layers in candidates.items():
            announce(variant)
            layer = min(layers, key=lambda one: one.job.estimate_us()) if layers[1:] else layers[0]
            entry = entries[variant] = Entry(kernel=layer.implementation)
            if fault := layer.fault():
                entry |= {"absent": "wrong", "reason": fault}
                continue
            if case.train and device.type == "cuda":
                entry["peak_bytes"] = layer.peak_bytes()
            jobs[variant] = layer.job
        times = take_turns(jobs, rounds, case.floor_us, announce)
    return entries | {variant: entries[variant] | timed_entry(times[variant]) for variant in jobs}
