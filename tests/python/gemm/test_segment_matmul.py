"""pyg-lib's signatures: a product that is cut along its rows, and a list of products."""

import pytest
import torch

import covey
from covey.compat import grouped_matmul, segment_matmul
from ragged_checks import (
    assert_ragged,
    assert_trains_like_the_loop,
    ragged_operands,
    trainable_operands,
)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_ptr_and_inputs_on_either_device(device, index_type):
    for inputs_device, ptr_device in {(device, device), (device, "cpu"), ("cpu", device)}:
        ptr = torch.tensor([0, 3, 3, 7], dtype=index_type, device=ptr_device)
        assert_trains_like_the_loop(
            lambda x, w, _, bias, ptr=ptr: segment_matmul(x, ptr, w, bias),
            *trainable_operands("m", (3, 0, 4), device=inputs_device),
        )


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"ptr": torch.tensor([1, 3, 7])}, ValueError, "ptr must begin with 0, not 1"),
        ({"ptr": torch.tensor([3, 7])}, ValueError, "ptr has length 2, but needs one more"),
        ({"ptr": torch.tensor([0.0, 3, 7])}, TypeError, "ptr has dtype torch.float32"),
        ({"ptr": [0, 3, 7]}, TypeError, "ptr must be a torch.Tensor, not list"),
        ({"other": torch.ones(5, 3)}, ValueError, "other must be 3-D, not 2-D"),
    ],
)
def test_refusals(device, change, kind, message):
    x, w, _ = ragged_operands("m", [3, 4], device=device)
    with pytest.raises(kind, match=message):
        segment_matmul(**{"inputs": x, "ptr": torch.tensor([0, 3, 7]), "other": w} | change)


@pytest.mark.gpu
def test_wrong_start_on_a_gpu_is_reported():
    x, w, _ = ragged_operands("m", [3, 4], device="cuda")
    y = segment_matmul(x, torch.tensor([1, 3, 7], device="cuda"), w)
    with pytest.raises(ValueError, match=r"^offs\["):
        covey.check_errors()
    assert y.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("ptr_device", ["cpu", "cuda"])
def test_neither_waits_nor_breaks_a_capture(ptr_device):
    x, w, offs = ragged_operands("m", [3, 4], device="cuda")
    ptr = torch.tensor([0, 3, 7], device=ptr_device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = segment_matmul(x, ptr, w)
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(10_000_000)
        queued = segment_matmul(x, ptr, w)
        ptr.zero_()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_ragged(replayed, x, w, offs)
    assert_ragged(queued, x, w, offs)


def test_a_ptr_without_dense_values_is_refused_by_name():
    inputs, ptr, other = torch.ones(8, 4), torch.tensor([0, 3, 8]), torch.ones(2, 4, 5)
    with pytest.raises(TypeError, match="ptr has layout"):
        covey.compat.segment_matmul(inputs, ptr.to_sparse(), other)
    with pytest.raises(ValueError, match="ptr is on meta"):
        covey.compat.segment_matmul(inputs, ptr.to("meta"), other)


def integers(*shape, device, dtype):
    return torch.randint(-3, 4, shape, device=device).to(dtype).requires_grad_()


def assert_same_with_gradients(results, expected, leaves):
    """Small integers make both exact. The dtypes must agree too."""
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    losses = (sum(x.float().sum() for x in each) for each in (results, expected))
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves) for x in losses), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bias_shape", [(3, 3), (3,)], ids=str)
def test_a_segments_bias_leaves_the_dtype_alone(device, dtype, bias_shape):
    x, w = (integers(*shape, device=device, dtype=dtype) for shape in [(7, 4), (3, 4, 3)])
    bias = integers(*bias_shape, device=device, dtype=torch.float32)
    pieces = [(rows @ w[g]).add_(bias[g]) for g, rows in enumerate(x.split([2, 1, 4]))]
    y = segment_matmul(x, torch.tensor([0, 2, 3, 7]), w, bias)
    assert_same_with_gradients([y], [torch.cat(pieces)], [x, w, bias])


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "kinds",
    [
        [],
        [(torch.bfloat16, 5)],
        [(torch.float32, 5)],
        [(torch.float32, 5), (torch.float32, 1, 5)],
        [(torch.bfloat16, 5), (torch.float32, 5)],
        [(torch.float32,), (torch.float16, 5)],
        [(torch.float64, 5), (torch.bfloat16,)],
    ],
    ids=str,
)
def test_a_lists_biases_are_added_as_torch_adds(device, kinds, compiled):
    inputs = [integers(m, 4, device=device, dtype=torch.bfloat16) for m in (3, 6)]
    others = [integers(4, 5, device=device, dtype=torch.bfloat16) for _ in inputs]
    biases = [integers(*shape, device=device, dtype=dtype) for dtype, *shape in kinds]
    expected = [x @ w for x, w in zip(inputs, others, strict=True)]
    for i, bias in enumerate(biases):
        expected[i] = expected[i] + bias
    run = grouped_matmul
    if compiled:
        run = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_same_with_gradients(run(inputs, others, biases), expected, inputs + others + biases)


def test_more_biases_than_products():
    x = torch.ones(2, 2)
    with pytest.raises(ValueError, match="bias"):
        grouped_matmul([x], [x], [x[0], x[0]])
    assert grouped_matmul([], [], []) == []


def test_a_row_as_bias_is_told_how_to_be_shared():
    inputs, ptr, other = torch.ones(4, 8), torch.tensor([0, 1, 4]), torch.ones(2, 8, 16)
    with pytest.raises(ValueError, match=r"each of the 2 segments; .* pass bias\[None\]"):
        covey.compat.segment_matmul(inputs, ptr, other, torch.ones(16))
