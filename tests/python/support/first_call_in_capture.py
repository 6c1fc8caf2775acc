"""Run by test_gpu_graphs.py in a new process, so that covey has never run before the capture."""

import torch

import covey
from attention_checks import as_lists, assert_attention, assert_packed, packed_operands
from attention_gradient_checks import as_leaves, assert_packed_gradients
from experts_checks import assert_results, new_layer, training_step
from gemm_checks import assert_exact_products, mixed_sizes, operands
from ragged_checks import assert_ragged, ragged_operands
from table_checks import blank_outputs, table_of


def on_cpu(tensors):
    return [tensor.cpu() for tensor in tensors]


if __name__ == "__main__":
    A, B = operands(mixed_sizes(8), torch.bfloat16, "cuda")
    results = {"table": blank_outputs(A, B)}
    table = table_of(A, B, results["table"])
    x, w, offs = ragged_operands("m", [100, 0, 156], 64, dtype=torch.bfloat16, device="cuda")
    packed = packed_operands([70, 9], dims=(64, 64), dtype=torch.float16, device="cuda")
    lists = as_lists(*packed_operands([20, 3], device="cuda"))
    trained, d_out = as_leaves(packed[:3]), torch.randn_like(packed[0])
    layers = [new_layer(n, 2, 4, 512, 256, dtype=torch.bfloat16, device="cuda") for n in (1, 600)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [layer.run() for layer in layers]
        step = training_step(layers[1].trainable(), layers[1].hidden)
        attended = covey.varlen_attention(*packed, return_lse=True)
        gradients = torch.autograd.grad(
            covey.varlen_attention(*trained, *packed[3:]), trained, d_out
        )
        listed = covey.attention(*lists, return_lse=True)
        y = covey.grouped_mm(x, w, offs)
        results["list"] = covey.gemm(A, B)
        results["plan"] = covey.plan(A, B).run()
        covey.gemm_table(table, dtype=torch.bfloat16)
    for a in A:
        a.neg_()
    offs[0] = 7
    packed[3][1] = 7
    for layer in layers:
        layer.top_k_index.random_(1, 5)
    graph.replay()
    covey.check_errors()
    assert_packed(on_cpu(attended), *on_cpu(packed))
    assert_packed_gradients(on_cpu(gradients), d_out.cpu(), None, *on_cpu(packed))
    assert_attention(*map(on_cpu, (*listed, *lists)))
    assert_ragged(y.cpu(), *on_cpu([x, w, offs]))
    few, many = (layer._make(on_cpu(layer[:7]) + list(layer[7:])) for layer in layers)
    assert_results({"out": outs[0].cpu()}, few)
    assert_results({"out": outs[1].cpu()}, many)
    assert_results({name: x.cpu() for name, x in step.items()}, many, many.hidden)
    for source, D in results.items():
        assert_exact_products(on_cpu(D), on_cpu(A), on_cpu(B), f"From the {source}.")
