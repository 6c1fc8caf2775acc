"""Run by test_gpu_graphs.py in a new process, so that covey has never run before the capture."""

import torch

import covey
from gemm_checks import assert_exact_products, mixed_sizes, operands
from table_checks import blank_outputs, table_of


def on_cpu(tensors):
    return [tensor.cpu() for tensor in tensors]


if __name__ == "__main__":
    A, B = operands(mixed_sizes(8), torch.bfloat16, "cuda")
    results = {"table": blank_outputs(A, B)}
    table = table_of(A, B, results["table"])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results["list"] = covey.gemm(A, B)
        results["plan"] = covey.plan(A, B).run()
        covey.gemm_table(table, dtype=torch.bfloat16)
    for a in A:
        a.neg_()
    graph.replay()
    covey.check_errors()
    for source, D in results.items():
        assert_exact_products(on_cpu(D), on_cpu(A), on_cpu(B), f"From the {source}.")
