"""Trains a mixture of experts whose experts are spread over processes. Start it with torchrun.

Each process has tokens of its own, a copy of the router, and an equal share of the experts.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.nn.functional import all_to_all_single

import covey

HIDDEN, WIDTH, EXPERTS_PER_RANK, TOP_K, TOKENS = 32, 64, 4, 2, 256


def exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    """Sends sent[r] rows to each rank r in turn. Gradients travel the opposite way."""
    arrivals = rows.new_empty(sum(received), rows.shape[1])
    return all_to_all_single(arrivals, rows, received, sent)  # type: ignore[no-any-return,no-untyped-call]


def parallel_experts(
    hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """covey.experts, where rank r holds the r-th share of the experts. Every rank must call it."""
    ranks, share = dist.get_world_size(), len(gate_up)
    # Choices sorted by expert are sorted by rank too.
    offsets, order, rows = covey.route(top_k_index, ranks * share)
    counts_out = offsets.diff(prepend=offsets.new_zeros(1))
    counts_in = torch.empty_like(counts_out)
    dist.all_to_all_single(counts_in, counts_out)
    # The one wait for the device: all-to-all takes its sizes from the host.
    sent, received = torch.stack([counts_out, counts_in]).view(2, ranks, share).sum(-1).tolist()

    tokens = order[: sum(sent)] // top_k_index.shape[1]
    arrived = exchange(hidden[tokens], sent, received)
    own_experts = torch.arange(share, device=hidden.device).repeat(ranks)
    choices = own_experts.repeat_interleave(counts_in, output_size=len(arrived))[:, None]
    results = covey.experts(arrived, choices, arrived.new_ones(choices.shape), gate_up, down)
    returned = exchange(results, received, sent)

    # Choices of no expert were sorted last and never sent. They contribute zero.
    returned = nn.functional.pad(returned, (0, 0, 0, len(order) - len(returned)))
    rows = rows.view(top_k_index.shape)
    weights = top_k_weights.where(rows < len(tokens), 0)
    return (returned[rows] * weights[..., None]).sum(1).to(results.dtype)


def train(steps: int, device: torch.device) -> None:
    """Learns to give each token's absolute values."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    router = nn.parallel.DistributedDataParallel(
        nn.Linear(HIDDEN, ranks * EXPERTS_PER_RANK, device=device)
    )
    gate_up, down = (
        nn.Parameter(torch.randn(EXPERTS_PER_RANK, outputs, inputs, device=device) / inputs**0.5)
        for outputs, inputs in [(2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    )
    for weights in (gate_up, down):
        # An expert's gradient sums over every rank's loss, where DDP averages the router's.
        weights.register_hook(lambda gradient: gradient / ranks)  # type: ignore[no-untyped-call]
    optimiser = torch.optim.Adam([*router.parameters(), gate_up, down], lr=1e-2)

    for step in range(steps):
        hidden = torch.randn(TOKENS, HIDDEN, device=device)
        scores, top_k_index = router(hidden).topk(TOP_K)
        out = parallel_experts(hidden, top_k_index, scores.softmax(-1), gate_up, down)
        loss = nn.functional.mse_loss(out, hidden.abs())
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --standalone --nproc-per-node 2 ...")

    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
    train(arguments.steps, torch.device(arguments.device))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
