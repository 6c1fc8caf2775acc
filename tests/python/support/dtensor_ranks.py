"""What each of test_dtensor.py's processes runs. It saves its results in the given folder."""

import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode

import covey

INTEGERS = {"offs": [2, 2, 6], "top_k_index": [[0, 2], [1, 3], [2, -1], [2, 1], [0, 0]]}
FORMS = {
    "m": {"a": (7, 5), "b": (3, 5, 3), "offs": None},
    "n": {"a": (3, 3, 5), "b": (5, 7), "offs": None},
    "k": {"a": (3, 7), "b": (7, 5), "offs": None},
    "nothing": {"a": (3, 3, 5), "b": (3, 5, 7)},
}


def layer(gating="concatenated", transposed=False, width=5, adapters=False, **options):
    columns = width if gating == "none" else 2 * width
    shapes = {"hidden": (5, 6), "top_k_index": None, "top_k_weights": (5, 2)}
    shapes["gate_up"] = (3, 6, columns) if transposed else (3, columns, 6)
    shapes["down"] = (3, width, 6) if transposed else (3, 6, width)
    shapes |= {"gate_up_bias": (3, columns), "down_bias": (3, 6)}
    if adapters:
        shapes |= {"ua": (3, 2, 6), "ub": (3, columns, 2), "da": (3, 2, width), "db": (3, 6, 2)}

    def call(ua=None, ub=None, da=None, db=None, **operands):
        pairs = {"gate_up_lora": (ua, ub), "down_lora": (da, db)} if adapters else {}
        return covey.experts(**operands, gating=gating, transposed=transposed, **pairs, **options)

    return call, shapes


def cases():
    """Each has a call, its operands' shapes, and the sides along which some are sharded."""
    for cut, shapes in FORMS.items():
        rows, columns = shapes["a"][-2], shapes["b"][-1]
        layouts = [{}, *({name: side} for name in "ab" for side in range(len(shapes[name])))]
        for bias in (columns,), (3, 1), (3, rows, columns):
            for sharded in [*layouts, {"a": 0, "b": 1, "bias": 0}]:
                name = f"cut along {cut}, bias {bias}, {sharded}"
                yield name, (covey.grouped_mm, shapes | {"bias": bias}, sharded)
    for options in (
        {},
        {"transposed": True, "clamp": "gpt_oss", "limit": 2.0},
        {"gating": "interleaved"},
        {"gating": "interleaved", "width": 4},
        {"gating": "none"},
        {"adapters": True},
        {"width": 1},
    ):
        wide = 2 if options.get("transposed") else 1
        for sharded in (
            {},
            {"gate_up": 0, "down": 0},
            {"gate_up": 0, "down": 0, "hidden": 0, "top_k_weights": 0, "top_k_index": 0},
            {"gate_up": wide, "down": 3 - wide},
            {"gate_up": 3 - wide, "down": wide, "hidden": 0},
            {"hidden": 0, "top_k_weights": 0, "top_k_index": 0},
        ):
            yield f"experts {options}, {sharded}", (*layer(**options), sharded)
    yield "a function", (*layer(gating="none", activation=torch.tanh), {})
    one_group = {"a": (1, 3, 5), "b": (1, 5, 7)}
    yield "fewer groups than processes", (covey.grouped_mm, one_group, {"b": 0})


CASES = dict(cases())
BY_EXPERT = "experts {}, {'gate_up': 0, 'down': 0}"
BY_COLUMN = "experts {}, {'gate_up': 1, 'down': 2}"
BY_GROUP = "cut along m, bias (3,), {'b': 0}"
SOME = BY_EXPERT, BY_COLUMN, BY_GROUP


def draw(shapes):
    torch.manual_seed(0)
    return {
        name: torch.randn(shape, dtype=torch.float64) if shape else torch.tensor(INTEGERS[name])
        for name, shape in shapes.items()
    }


def spread(mesh, operands, sharded):
    """Along the mesh's last dimension. Integers stay plain unless they are sharded."""
    return {
        name: distribute_tensor(x, mesh, placements(mesh, sharded.get(name)), src_data_rank=None)
        if x.is_floating_point() or name in sharded
        else x
        for name, x in operands.items()
    }


def placements(mesh, side):
    return [Shard(0)] * (mesh.ndim - 1) + [Replicate() if side is None else Shard(side)]


def full(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def outcome(call, operands):
    leaves = {name: x.requires_grad_() for name, x in operands.items() if x.is_floating_point()}
    out = full(call(**operands))
    out.sin().sum().backward()
    return {"out": out.detach()} | {name: full(leaf.grad) for name, leaf in leaves.items()}


def spread_outcome(mesh, name, wrap=lambda call: call):
    call, shapes, sharded = CASES[name]
    return outcome(wrap(call), spread(mesh, draw(shapes), sharded))


def chained(a, b, offs, bias):
    """The second product takes the first's partial sums."""
    return covey.grouped_mm(covey.grouped_mm(a, b, offs, bias), b.mT, offs)


def masked(mesh):
    """A sum along k, with a bias of minus infinity."""
    operands = draw(FORMS["nothing"]) | {"bias": torch.full((7,), -torch.inf, dtype=torch.float64)}
    return full(covey.grouped_mm(**spread(mesh, operands, {"b": 1})))


def traffic(mesh, name):
    """The forward pass's count of collectives, and whether its result is a partial sum."""
    call, shapes, sharded = CASES[name]
    operands = spread(mesh, draw(shapes), sharded)
    with CommDebugMode() as mode:
        out = call(**operands)
    return mode.get_total_counts(), out.placements == (Partial(),)


def refusal(mesh, name, **changes):
    call, shapes, sharded = CASES[name]
    try:
        call(**spread(mesh, draw(shapes), sharded) | changes)
    except (TypeError, ValueError, NotImplementedError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def refusals(mesh, other_mesh):
    bias = torch.ones(3, dtype=torch.float64)
    call, shapes = layer(gating="none", activation=torch.tanh)
    CASES["a sharded function"] = call, shapes, {"gate_up": 0}
    return {
        "offs": refusal(mesh, BY_GROUP, offs=torch.tensor([2, 3, 8])),
        "index": refusal(mesh, BY_EXPERT, top_k_index=torch.full((5, 2), 4)),
        "plain": refusal(mesh, BY_GROUP, bias=bias),
        "mesh": refusal(mesh, BY_GROUP, bias=distribute_tensor(bias, other_mesh)),
        "shape": refusal(mesh, BY_GROUP, offs=torch.tensor([2, 3])),
        "out": refusal(mesh, BY_GROUP, out=torch.empty(7, 3, dtype=torch.float64)),
        "function": refusal(mesh, "a sharded function"),
    }


# The budget holds four of the stacks' matrices, and the first stack is shared unequally.
MUON_LAYOUTS = [((3, 4, 7), 0), ((3, 4, 7), 2), ((9, 6), None), ((9, 6), 0), ((9, 6), 1)]


def trained_by_muon(place):
    torch.manual_seed(0)
    weights = [place(torch.randn(shape), side) for shape, side in MUON_LAYOUTS]
    optimizer = covey.optim.Muon(weights, lr=0.1, memory_budget=1024)
    for _ in range(2):
        for x, (shape, side) in zip(weights, MUON_LAYOUTS, strict=True):
            x.grad = place(torch.randn(shape), side)
        optimizer.step()
    return [(full(x), full(optimizer.state[x]["momentum_buffer"])) for x in weights]


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    line, grid = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [[0, 1]])
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager", dynamic=False)
    results = {name: spread_outcome(line, name) for name in CASES}
    results["grid"] = {name: spread_outcome(grid, name) for name in SOME}
    results["compiled"] = {name: spread_outcome(line, name, compiled) for name in SOME}
    results["chained"] = spread_outcome(line, BY_GROUP, lambda _: chained)
    results["masked"] = masked(line)
    results["traffic"] = {name: traffic(line, name) for name in SOME}
    results["refusals"] = refusals(line, grid)
    results["muon"] = trained_by_muon(
        lambda x, side: distribute_tensor(x, line, placements(line, side))
    )
    torch.save(results, Path(sys.argv[1]) / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
