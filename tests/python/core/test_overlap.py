"""An output that shares an element with another array is refused, and nothing is written."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import covey


def integers(*shape, device="cpu"):
    return torch.randint(-3, 4, shape, device=device).float()


def assert_refused(beginning, call, written):
    before = torch.as_tensor(written).clone()
    with pytest.raises(ValueError, match="overlaps") as caught:
        call()
    assert str(caught.value).startswith(beginning)
    assert torch.equal(torch.as_tensor(written), before)


MISTAKES = {
    "out[0] overlaps A[0]:": lambda run, t, w: run([t[:-1]], [w], out=[t[1:]]),
    "out[0] overlaps B[0]:": lambda run, t, w: run([w], [t[:8]], out=[t[7:15]]),
    "out[0] overlaps C[0]:": lambda run, t, w: run([w], [w], [t[:8]], out=[t[1:9]]),
    "out[0] overlaps bias[0]:": lambda run, t, w: run([w], [w], bias=[t[5]], out=[t[:8]]),
    "out[1] overlaps out[0]:": lambda run, t, w: run([w, w], [w, w], out=[t[:8], t[4:12]]),
    "out[0] overlaps A[1]:": lambda run, t, w: run([w, t[7:8]], [w, w], out=[t[:8], t[15:]]),
}


@pytest.mark.parametrize("run", [covey.gemm, covey.plan])
@pytest.mark.parametrize("beginning", MISTAKES)
def test_tensors(device, run, beginning):
    t, w = integers(16, 8, device=device), integers(8, 8, device=device)
    assert_refused(beginning, lambda: MISTAKES[beginning](run, t, w), t)


@pytest.mark.parametrize("beginning", MISTAKES)
def test_numpy(beginning):
    t, w = integers(16, 8).numpy(), integers(8, 8).numpy()
    assert_refused(beginning, lambda: MISTAKES[beginning](covey.gemm, t, w), t)


def test_numpys_negative_strides():
    t, w = integers(16, 8).numpy(), integers(8, 8).numpy()
    assert_refused("out[0] overlaps A[0]:", lambda: covey.gemm([t[:8]], [w], out=[t[14:6:-1]]), t)
    expected = t[::2] @ w
    covey.gemm([t[::2]], [w], out=[t[::-2]])
    np.testing.assert_array_equal(t[::-2], expected)


def test_an_output_of_sliding_windows(device):
    line, w = integers(15, device=device), integers(8, 8, device=device)
    windows = line.unfold(0, 8, 1)
    assert_refused("out[0] overlaps itself:", lambda: covey.gemm([w], [w], out=[windows]), line)
    assert torch.equal(covey.gemm([windows], [w])[0], windows @ w)


def test_a_plans_new_binding(device):
    t, w = integers(16, 8, device=device), integers(8, 8, device=device)
    plan = covey.plan([t[:8]], [w])
    assert_refused("out[0] overlaps A[0]:", lambda: plan.run(out=[t[7:15]]), t)


def test_blocks_of_one_matrix_interleave(device):
    matrix, w = integers(6, 4 * 600, device=device), integers(4, 4, device=device)
    blocks = matrix.split(4, dim=1)
    order = torch.randperm(300).tolist()
    inputs, outputs = [blocks[2 * i] for i in order], [blocks[2 * i + 1] for i in order]
    expected = torch.stack(inputs) @ w + torch.stack(outputs)
    covey.gemm(inputs, [w] * 300, outputs, out=outputs)
    assert torch.equal(torch.stack(outputs), expected)

    inputs[17] = matrix[:, 8 * order[200] + 1 :][:, :4]
    assert_refused(
        "out[200] overlaps A[17]:", lambda: covey.gemm(inputs, [w] * 300, out=outputs), matrix
    )


def test_a_bias_that_is_exactly_its_output(device):
    a, b = integers(70, 3000, device=device), integers(3000, 90, device=device)
    out = integers(70, 90, device=device)
    expected = a @ b + out
    covey.gemm([a], [b], bias=[out], out=[out])
    assert torch.equal(out, expected)


def test_grouped_mm(device):
    t, w = integers(13, 16, device=device), integers(3, 8, 8, device=device)
    a, offs = t[:12, :8], torch.tensor([4, 8, 12], device=device, dtype=torch.int32)
    assert_refused("out overlaps a:", lambda: covey.grouped_mm(a, w, offs, out=t[1:, 7:15]), t)
    assert_refused("out overlaps b:", lambda: covey.grouped_mm(a[:8], w, offs - 4, out=w[2]), w)
    stack = w.as_strided((3, 8, 8), (63, 8, 1))
    assert_refused("out overlaps itself:", lambda: covey.grouped_mm(a.T, a, offs, out=stack), w)
    covey.grouped_mm(a, w, offs, out=t[1:, 8:])
    assert torch.equal(t[1:, 8:], (a.reshape(3, 4, 8) @ w).flatten(0, 1))


def test_attention(device):
    packed = torch.randn(9, 4, 2, 8, device=device)
    q, k, v, out = packed[:8].unbind(1)
    cu = torch.tensor([0, 3, 8], device=device)
    assert_refused(
        "out[0] overlaps V[0]:", lambda: covey.attention([q], [k], [v], out=[packed[1:, 2]]), packed
    )
    assert_refused(
        "out overlaps k:",
        lambda: covey.varlen_attention(q, k, v, cu, cu, out=packed[1:, 1]),
        packed,
    )
    covey.varlen_attention(q, k, v, cu, cu, out=out)
    torch.testing.assert_close(out, covey.varlen_attention(q, k, v, cu, cu))


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("tracer", ["compile", "dynamic", "mode"])
@pytest.mark.parametrize("operation", ["gemm", "attention"])
def test_traced_outputs_may_interleave_but_not_overlap(device, tracer, operation):
    def call(x, whole, second):
        out = [whole[..., :4], whole[..., second : second + 4]]
        if operation == "gemm":
            return covey.gemm([x, 2 * x], [x, x], out=out)
        return covey.attention([x, x], [x, x], [4 * x, 8 * x], out=out)

    def under_a_mode(*arguments):
        with FlopCounterMode(display=False):
            return call(*arguments)

    compiled = torch.compile(call, fullgraph=True, dynamic=tracer == "dynamic", backend="aot_eager")
    traced = under_a_mode if tracer == "mode" else compiled
    rows = (4,) if operation == "gemm" else (4, 2)
    x, whole = torch.ones(*rows, 4, device=device), torch.zeros(*rows, 8, device=device)
    with pytest.raises((ValueError, RuntimeError), match="of out, two overlap"):
        traced(x, whole, 3)
    assert not whole.any()
    traced(x, whole, 4)
    assert whole.flatten(0, -2).tolist() == [[4] * 4 + [8] * 4] * whole[..., 0].numel()
