"""torch.optim.Muon's step, on as many matrices at once as fit a budget of memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from covey._torch import increment_version
from covey._torch.inspection import is_dtensor
from covey.optim._newton_schulz import NewtonSchulz, working_bytes

if TYPE_CHECKING:
    from covey.optim._sharded import CutMatrices

_STEP_LIMIT = 100  # As in torch.


class _Run(NamedTuple):
    """Some neighbouring matrices of one parameter. Each is [matrices, rows, columns]."""

    weights: Tensor
    gradients: Tensor
    momenta: Tensor
    shape: torch.Size  # Of a whole matrix.
    cut: "CutMatrices | None"  # Set if the tensors hold only this process's part of each matrix.

    def some(self, chosen: slice) -> "_Run":
        return _Run(self.weights[chosen], self.gradients[chosen], self.momenta[chosen], *self[3:])


class Muon(Optimizer):
    """torch.optim.Muon, with its arguments and its state, on grouped products.

    A 3-D parameter is a stack of matrices, such as a layer's experts, and each is updated as if it
    were a parameter of its own.

    Args:
        memory_budget: The bytes that a step may borrow. A matrix that needs more is taken alone.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        memory_budget: int = 512 * 2**20,
    ) -> None:
        if isinstance(memory_budget, bool) or not isinstance(memory_budget, int):
            raise TypeError(f"memory_budget must be an int, not {type(memory_budget).__name__}")
        if memory_budget < 0:
            raise ValueError(f"memory_budget is {memory_budget}; it must be at least 0")
        self.memory_budget = memory_budget
        self._iterations: dict[Any, NewtonSchulz] = {}  # Those of the last step, by their shapes.
        # torch checks the options and names them, so that its state has the same keys.
        options: Any = (
            lr,
            weight_decay,
            momentum,
            nesterov,
            ns_coefficients,
            eps,
            ns_steps,
            adjust_lr_fn,
        )
        model = torch.optim.Muon([torch.empty(0, 0)], *options)
        super().__init__(params, model.defaults)
        for group in self.param_groups:
            for parameter in group["params"]:
                _check_shape(parameter)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "memory_budget": self.memory_budget, "_iterations": {}}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return what `closure` returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [(group, _checked_parameters(group)) for group in self.param_groups]
        earlier, self._iterations = self._iterations, {}
        for group, parameters in work:
            by_place: dict[Any, list[_Run]] = {}
            for parameter in parameters:
                by_place.setdefault(_place_of(parameter), []).append(self._run_of(parameter))
            for runs in by_place.values():
                for batch in _batches(runs, self.memory_budget):
                    self._update(batch, group, earlier)
        return loss

    def _update(self, batch: list[_Run], group: dict[str, Any], earlier: dict[Any, Any]) -> None:
        counts: dict[torch.Size, int] = {}  # Matrices of one shape share a stack.
        places = []
        for run in batch:
            first = counts.get(run.shape, 0)
            counts[run.shape] = first + len(run.weights)
            places.append(slice(first, counts[run.shape]))
        shapes = sorted(counts)
        key = tuple((counts[shape], *shape) for shape in shapes), batch[0].weights.device
        iteration = self._iterations.get(key) or earlier.get(key) or NewtonSchulz(*key)
        self._iterations[key] = iteration

        def of_each_run(stacks: Sequence[Tensor]) -> list[Tensor]:
            by_shape = dict(zip(shapes, stacks, strict=True))
            return [by_shape[run.shape][place] for run, place in zip(batch, places, strict=True)]

        # The last product applies the learning rate, so that the weights are passed over only once.
        lr = float(group["lr"])
        rates = [-lr * _lr_factor(group["adjust_lr_fn"], *shape) for shape in shapes]
        options = group["ns_coefficients"], group["ns_steps"], group["eps"]
        with iteration.borrowed() as stacks:
            _write_directions(batch, of_each_run(stacks), group["momentum"], group["nesterov"])
            updates = of_each_run(iteration.orthogonalize(rates, *options))
            _add_updates(batch, updates, 1 - lr * group["weight_decay"])

    def _run_of(self, parameter: Any) -> _Run:
        gradient, state, is_spread = parameter.grad, self.state[parameter], is_dtensor(parameter)
        if is_spread:
            gradient = gradient.redistribute(placements=parameter.placements)
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        tensors, cut = [parameter, gradient, state["momentum_buffer"]], None
        if is_spread:
            from covey.optim._sharded import cut_matrices_of

            increment_version(parameter)
            tensors, cut = [x.to_local() for x in tensors], cut_matrices_of(parameter)
        weights, gradients, momenta = (x if x.ndim == 3 else x[None] for x in tensors)
        return _Run(weights, gradients, momenta, parameter.shape[-2:], cut)


def _check_shape(parameter: Tensor) -> None:
    if parameter.ndim not in (2, 3):
        raise ValueError(
            f"a parameter has shape {list(parameter.shape)}, but Muon takes only matrices and "
            "3-D stacks of them"
        )


def _checked_parameters(group: dict[str, Any]) -> list[Tensor]:
    """Those with a gradient. A group may have been added or edited since the last step."""
    parameters = [x for x in group["params"] if x.grad is not None]
    for parameter in parameters:
        _check_shape(parameter)
        if parameter.is_complex():
            raise RuntimeError(f"a parameter is {parameter.dtype}, but Muon takes no complex ones")
        if parameter.grad.layout != torch.strided:
            raise RuntimeError("a gradient is sparse, but Muon takes only dense ones")
    if parameters and group["ns_steps"] >= _STEP_LIMIT:
        raise ValueError(f"ns_steps is {group['ns_steps']}; it must be less than {_STEP_LIMIT}")
    if parameters and len(group["ns_coefficients"]) != 3:
        raise ValueError(f"ns_coefficients is {group['ns_coefficients']}; it must hold 3 numbers")
    return parameters


def _place_of(parameter: Any) -> Any:
    """Parameters share batches only if this is equal.

    Processes may hold unequal shares of a stack. Those that gather a matrix together, or hold
    copies of it, must still form the same batches.
    """
    if is_dtensor(parameter):
        return parameter.device_mesh, parameter.placements, parameter.ndim
    return parameter.device


def _batches(runs: Sequence[_Run], budget: int) -> Iterator[list[_Run]]:
    """Keeps the model's order, in which short products lie beside long ones and fill their gaps."""
    batch: list[_Run] = []
    room = budget
    for run in runs:
        count, each, first = len(run.weights), working_bytes(*run.shape), 0
        while each and first < count:
            if batch and each > room:
                yield batch
                batch, room = [], budget
            taken = min(count - first, max(room // each, 1))
            batch.append(run if taken == count else run.some(slice(first, first + taken)))
            first, room = first + taken, room - taken * each
    if batch:
        yield batch


def _write_directions(
    batch: list[_Run], directions: list[Tensor], momentum: float, nesterov: bool
) -> None:
    torch._foreach_lerp_([x.momenta for x in batch], [x.gradients for x in batch], 1 - momentum)
    for run, whole in zip(batch, directions, strict=True):
        own = whole if run.cut is None else whole.new_empty(run.weights.shape)
        if nesterov:
            torch.lerp(run.gradients, run.momenta, momentum, out=own)
        else:
            own.copy_(run.momenta)
        if run.cut is not None:
            whole.copy_(run.cut.gather(own))


def _add_updates(batch: list[_Run], updates: list[Tensor], decay: float) -> None:
    for run, whole in zip(batch, updates, strict=True):
        own = whole if run.cut is None else run.cut.own_parts(whole)
        if run.weights.dtype == own.dtype:  # On the CPU, alpha would be rounded to bfloat16.
            run.weights.mul_(decay).add_(own)
        else:
            torch.add(own, run.weights, alpha=decay, out=run.weights)


def _lr_factor(rule: str | None, rows: int, columns: int) -> float:
    if rule in (None, "original"):
        return math.sqrt(max(1, rows / columns))
    return 0.2 * math.sqrt(max(rows, columns)) if rule == "match_rms_adamw" else 1.0
