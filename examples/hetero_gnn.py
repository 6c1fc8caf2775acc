"""Trains a heterogeneous graph network whose linear layers, one for each type, are grouped.

The graph is made up, and drawn anew for each batch, so every product changes its shape each step.
A paper's topic shows only in the features of its neighbours: the network must pass messages.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from covey.compat import grouped_matmul

FEATURES = {"paper": 24, "author": 40, "venue": 8, "keyword": 64}
NEIGHBOURS = ("author", "venue", "keyword")
TOPICS, HIDDEN, EDGES_PER_PAPER = 4, 32, 3

GroupedMatmul = Callable[[list[Tensor], list[Tensor], list[Tensor]], list[Tensor]]


@dataclass
class Batch:
    features: dict[str, Tensor]
    edges: dict[str, Tensor]  # For each neighbouring type, [papers, EDGES_PER_PAPER] of its nodes.
    topics: Tensor


def draw_batch(device: str) -> Batch:
    """Node i of a neighbouring type belongs to topic i % TOPICS, and papers link within theirs."""
    topics = torch.randint(TOPICS, (int(torch.randint(50, 200, ())),))
    features, edges = {"paper": torch.randn(len(topics), FEATURES["paper"])}, {}
    for kind in NEIGHBOURS:
        per_topic = int(torch.randint(2, 40, ()))
        features[kind] = torch.randn(per_topic * TOPICS, FEATURES[kind])
        features[kind][:, :TOPICS] += 2 * torch.eye(TOPICS).repeat(per_topic, 1)
        picks = torch.randint(per_topic, (len(topics), EDGES_PER_PAPER))
        edges[kind] = (picks * TOPICS + topics[:, None]).to(device)
    return Batch({kind: x.to(device) for kind, x in features.items()}, edges, topics.to(device))


class PerTypeLinear(nn.Module):
    def __init__(self, widths: list[int], out_width: int, matmul: GroupedMatmul) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(w, out_width) / w**0.5 for w in widths)
        self.biases = nn.ParameterList(torch.zeros(out_width) for _ in widths)
        self.matmul = matmul

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return self.matmul(inputs, list(self.weights), list(self.biases))


class Network(nn.Module):
    def __init__(self, matmul: GroupedMatmul) -> None:
        super().__init__()
        self.embed = PerTypeLinear(list(FEATURES.values()), HIDDEN, matmul)
        self.message = PerTypeLinear([HIDDEN] * len(FEATURES), TOPICS, matmul)

    def forward(self, batch: Batch) -> Tensor:
        hidden = [x.relu_() for x in self.embed([batch.features[kind] for kind in FEATURES])]
        messages: dict[str, Tensor] = dict(zip(FEATURES, self.message(hidden), strict=True))
        received = (messages[kind][batch.edges[kind]].mean(1) for kind in NEIGHBOURS)
        return sum(received, messages["paper"])


def train(steps: int, device: str, matmul: GroupedMatmul = grouped_matmul) -> list[float]:
    """Returns the loss of each step, on a batch that the network had not seen."""
    torch.manual_seed(0)
    network = Network(matmul).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(steps):
        batch = draw_batch(device)
        loss = nn.functional.cross_entropy(network(batch), batch.topics)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    for step, loss in enumerate(train(arguments.steps, arguments.device), 1):
        if step in (1, arguments.steps) or step % 10 == 0:
            print(f"step {step:4}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
