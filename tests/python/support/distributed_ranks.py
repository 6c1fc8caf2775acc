"""What each of test_distributed.py's processes runs. It saves its results in the given folder."""

import runpy
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import covey
from processes import RANKS

EXAMPLE = str(Path(__file__).parents[3] / "examples" / "expert_parallel.py")
EXPERTS, HIDDEN, WIDTH, TOP_K = 6, 10, 7, 3
# Each rank's number of tokens, and the indices that they choose from.
ROUTINGS = {
    "even": ([16, 16], range(EXPERTS)),
    "uneven": ([5, 23], [0, 4, 4, 4, 5]),
    "rank 1 receives nothing": ([9, 4], [0, 2]),
    "rank 0 has no tokens": ([0, 11], range(EXPERTS)),
    "rank 0 neither sends nor receives": ([0, 6], [3, 5]),
    "skipped choices": ([8, 8], [1, 3, EXPERTS, -1]),
    "routing weights in a wider dtype": ([7, 7], range(EXPERTS)),
}


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def draw(routing):
    """The whole layer's arguments and its output's gradient, the same in every process."""
    torch.manual_seed(0)
    counts, pool = ROUTINGS[routing]
    tokens = sum(counts)
    index = torch.tensor(pool)[torch.randint(len(pool), (tokens, TOP_K))]
    dtype = torch.float32 if "wider dtype" in routing else torch.float64
    return {
        "hidden": normal(tokens, HIDDEN).to(dtype),
        "top_k_index": index,
        "top_k_weights": normal(tokens, TOP_K).where((index >= 0) & (index < EXPERTS), torch.nan),
        "gate_up": normal(EXPERTS, 2 * WIDTH, HIDDEN).to(dtype) / 3,
        "down": normal(EXPERTS, HIDDEN, WIDTH).to(dtype) / 3,
        "d_out": normal(tokens, HIDDEN).to(dtype),
    }


def outcome(layer, d_out, **arguments):
    leaves = {name: x.requires_grad_() for name, x in arguments.items() if x.is_floating_point()}
    out = layer(*arguments.values())
    out.backward(d_out)
    return {"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()}


def share_of(routing, rank):
    return {
        name: x.chunk(RANKS)[rank] if x.dim() == 3 else x.split(ROUTINGS[routing][0])[rank]
        for name, x in draw(routing).items()
    }


class Replicated(torch.nn.Module):
    """A whole layer, whose router never chooses the last expert."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.router = torch.nn.Parameter(normal(HIDDEN, EXPERTS - 1))
        self.gate_up = torch.nn.Parameter(normal(EXPERTS, 2 * WIDTH, HIDDEN) / 3)
        self.down = torch.nn.Parameter(normal(EXPERTS, HIDDEN, WIDTH) / 3)

    def forward(self, hidden):
        scores, index = (hidden @ self.router).topk(TOP_K)
        return covey.experts(hidden, index, scores.softmax(-1), self.gate_up, self.down)


def trained(model, hidden):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimiser.zero_grad()
        model(hidden).square().mean().backward()
        optimiser.step()
    return [(parameter.detach(), parameter.grad) for parameter in model.parameters()]


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    rank, example = dist.get_rank(), runpy.run_path(EXAMPLE)
    results = {
        routing: outcome(example["parallel_experts"], **share_of(routing, rank))
        for routing in ROUTINGS
    }
    model = torch.nn.parallel.DistributedDataParallel(Replicated())
    results["DDP"] = trained(model, share_of("even", rank)["hidden"])
    torch.save(results, Path(sys.argv[1]) / f"{rank}.pt")
    dist.destroy_process_group()
