"""Run by test_gpu_graphs.py in a new process, so that covey has never run before the capture."""

import torch

import covey
from gemm_checks import assert_exact_products, mixed_sizes, operands

if __name__ == "__main__":
    A, B = operands(mixed_sizes(8), torch.bfloat16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        D = covey.gemm(A, B)
    for a in A:
        a.neg_()
    graph.replay()
    assert_exact_products([d.cpu() for d in D], [a.cpu() for a in A], [b.cpu() for b in B])
