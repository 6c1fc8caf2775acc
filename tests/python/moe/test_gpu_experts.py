"""The expert layer on streams and in graphs, and what it asks of the GPU."""

import pytest
import torch

import covey
from experts_checks import (
    assert_exact_training,
    assert_results,
    assert_routing,
    assert_same_bits,
    new_layer,
    training_step,
)
from gemm_checks import assert_full
from launch_checks import kernels_of_warm_calls

pytestmark = pytest.mark.gpu


def gpu_layer(tokens, top_k=2, experts=4, hidden_size=512, width=256, **options):
    where = {"dtype": torch.bfloat16, "device": "cuda"}
    return new_layer(tokens, top_k, experts, hidden_size, width, **where, **options)


@pytest.mark.parametrize("tokens", [1, 40, 2500])
def test_replay_follows_new_routing(tokens):
    layer = gpu_layer(tokens)
    trained, d_out, index = layer.trainable(), torch.randn_like(layer.hidden), layer.top_k_index
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, routing, results = layer.run(), covey.route(index, 4), training_step(trained, d_out)
    for first, end in [(2, 3), (0, 5)]:
        index.random_(first, end)
        graph.replay()
        assert_routing(routing, index, 4)
        assert_results({"out": out}, layer)
        assert_results(results, layer, d_out)


def test_two_streams_share_no_scratch():
    lanes = [(torch.cuda.Stream(), gpu_layer(tokens)) for tokens in (2, 2, 2500, 2500)]
    expected = [layer.run() for _, layer in lanes]
    torch.cuda.synchronize()
    seen = []
    for stream, layer in lanes * 10:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000)
            seen.append(layer._replace(top_k_index=layer.top_k_index.clone()).run())
    torch.cuda.synchronize()
    assert_same_bits(seen, expected * 10)


def test_warm_calls_neither_copy_nor_wait(tmp_path):
    layers = [gpu_layer(tokens) for tokens in (1, 40, 2500)]
    trained = layers[-1].trainable()

    def work():
        outs = [layer.run() for layer in layers]
        covey.route(trained.top_k_index, 4)
        training_step(trained, outs[-1])

    kernels = kernels_of_warm_calls(work, 2, tmp_path)
    assert kernels
    assert all(name.startswith("covey_") for name in kernels), kernels


def test_a_layer_so_large_that_the_backward_pass_takes_it_in_slabs():
    assert_exact_training(gpu_layer(4200, 8, 5, 2056, 64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("gating", "transposed"), [("concatenated", False), ("interleaved", True)])
@pytest.mark.parametrize(
    "sizes",
    [(2000, 4, 24, 1096, 200), (2100, 8, 40, 2056, 136), (67_000, 1, 1, 2104, 512)],
    ids=["lent", "lent_in_slabs", "two_levels"],
)
def test_large_layers_whose_products_gather(sizes, gating, transposed, dtype):
    """d_gate_up lends its memory to d_hidden's rows, or an expert's sum takes two levels."""
    layer = new_layer(*sizes, dtype=dtype, device="cuda", gating=gating, transposed=transposed)
    layer.top_k_index[::200, -1] = -1
    assert_exact_training(layer)


def test_peak_memory_of_a_training_step():
    """gate_up's gradient is the largest thing, and the projection must be gone when it comes."""
    tokens, top_k, hidden_size, width = 2048, 4, 256, 1024
    layer = gpu_layer(tokens, top_k, 64, hidden_size, width, biases=False).trainable()
    d_out = torch.randn_like(layer.hidden)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer.run().backward(d_out)
    peak = torch.cuda.max_memory_allocated() - before
    gradients = sum(x.grad.nbytes for x in layer.floats().values())
    projection = tokens * top_k * 2 * width * d_out.itemsize
    # The projection's gradient, and less than a second projection for scratch and the result.
    assert peak - gradients < 2 * projection, (peak, gradients, projection)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_follows_torch(monkeypatch, precision):
    """TF32 drops the 2^-13 in each of the two products, forward and backward."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    options = {"device": "cuda", "biases": False, "activation": "identity", "gating": "none"}
    layer = new_layer(200, 1, 2, 64, 64, **options)
    eye, nearly_one = torch.eye(64, device="cuda"), 1 + 2**-13
    layer.hidden.fill_(1)
    layer.top_k_weights.fill_(1)
    for first, second in [(nearly_one, 1), (1, nearly_one)]:
        layer.gate_up.copy_(eye * first)
        layer.down.copy_(eye * second)
        results = training_step(layer.trainable(), layer.hidden)
        for result in (layer.run(), results["out"], results["hidden"]):
            assert_full(result, 1 if precision == "tf32" else nearly_one)
