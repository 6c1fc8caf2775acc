"""Times a training step of PyG's typed layers in float32: PyG's own, and after covey takes over.

Usage: python -m bench.pyg [CASE ...] [--rounds N]
"""

import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor

import covey
from bench.harness.command_line import read_cases_and_rounds
from bench.harness.timing import Job, take_turns

MOST_DIFFERENCE = 1e-4
Case = tuple[Any, tuple[Any, ...]]  # A layer and its arguments.


def _features(nodes: int, width: int) -> Tensor:
    return torch.randn(nodes, width, requires_grad=True)


def hetero_linear(types: int, nodes: int, width: int) -> Case:
    layer = pyg.HeteroLinear(width, width, types)
    return layer, (_features(nodes, width), torch.randint(types, (nodes,)))


def hetero_dict_linear(types: int, nodes: int, width: int) -> Case:
    counts = torch.randint(types, (nodes,)).bincount().tolist()
    features = {f"n{i}": _features(count, width) for i, count in enumerate(counts)}
    return pyg.HeteroDictLinear(width, width, list(features)), (features,)


def rgcn(relations: int, nodes: int, edges: int, width: int) -> Case:
    graph = torch.randint(nodes, (2, edges)), torch.randint(relations, (edges,))
    return pyg.RGCNConv(width, width, relations), (_features(nodes, width), *graph)


def hgt(types: int, relations: int, nodes: int, edges: int, width: int) -> Case:
    """Each type has an equal share of the nodes, and each relation of the edges."""
    features = {f"n{i}": _features(nodes // types, width) for i in range(types)}
    kinds = [(f"n{i // 2 % types}", f"r{i}", f"n{i % types}") for i in range(relations)]
    graph = {kind: torch.randint(nodes // types, (2, edges // relations)) for kind in kinds}
    return pyg.HGTConv(width, width, (list(features), kinds), heads=4), (features, graph)


CASES: dict[str, Callable[[], Case]] = {
    "HeteroLinear-128": partial(hetero_linear, 128, 100_000, 128),
    "HeteroLinear-4": partial(hetero_linear, 4, 1_000_000, 128),
    "HeteroDictLinear-64": partial(hetero_dict_linear, 64, 50_000, 128),
    "HeteroDictLinear-4": partial(hetero_dict_linear, 4, 1_000_000, 128),
    "RGCNConv-100": partial(rgcn, 100, 20_000, 300_000, 64),
    "RGCNConv-4": partial(rgcn, 4, 100_000, 2_000_000, 128),
    "HGTConv-32": partial(hgt, 8, 32, 40_000, 300_000, 128),
    "HGTConv-4": partial(hgt, 2, 4, 200_000, 1_000_000, 128),
}


def _tensors(value: Any) -> list[Tensor]:
    return list(value.values()) if isinstance(value, dict) else [value]


def _step(layer: Any, arguments: tuple[Any, ...]) -> list[Tensor]:
    """The results are their own gradients, as under a loss of their squares."""
    results = _tensors(layer(*arguments))
    constants = [x.detach() for x in results]
    leaves = [*_tensors(arguments[0]), *layer.parameters()]
    return [*constants, *torch.autograd.grad(results, leaves, constants)]


def measure(make: Callable[[], Case], device: torch.device, rounds: int) -> list[float]:
    """covey's microseconds, and then PyG's."""
    torch.manual_seed(0)
    with device:
        layer, arguments = make()
    layers = {"covey": covey.pyg.take_over(copy.deepcopy(layer)), "pyg": layer}
    steps = {name: partial(_step, each, arguments) for name, each in layers.items()}
    ours, theirs = (torch.cat([x.flatten() for x in step()]) for step in steps.values())
    difference = torch.dist(ours, theirs) / theirs.norm()
    if not difference <= MOST_DIFFERENCE:
        raise ArithmeticError(f"covey's results and gradients are {difference:.1e} off PyG's")
    jobs = {name: Job(step, device) for name, step in steps.items()}
    times = take_turns(jobs, rounds, 0, lambda _name: None)
    return [statistics.median(each) for each in times.values()]


def main() -> None:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=5)
    print("| Case | covey (ms) | PyG (ms) | Speed |")
    print("|---|--:|--:|--:|")
    for name in names:
        ours, theirs = measure(CASES[name], torch.device("cuda"), rounds)
        print(
            f"| {name} | {ours / 1e3:.2f} | {theirs / 1e3:.2f} | {theirs / ours:.2f}x |", flush=True
        )


if __name__ == "__main__":
    main()
