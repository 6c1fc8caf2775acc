"""Bad arguments are refused in a message that names them, and change nothing."""

import re

import pytest
import torch

import covey
from gemm_checks import assert_full


class Call:
    """Three good problems, for a test to spoil."""

    def __init__(self, device):
        self.device = device
        shapes = {"A": (8, 16), "B": (16, 8), "C": (8, 8), "bias": (8,), "out": (8, 8)}
        self.arguments = {name: [self.ones(*shapes[name]) for _ in range(3)] for name in shapes}
        self.outputs = list(self.arguments["out"])

    def ones(self, *shape, dtype=torch.float16):
        return torch.ones(shape, dtype=dtype, device=self.device)

    def assert_refused(self, kind, message, functions=(covey.gemm, covey.explain)):
        versions = [d._version for d in self.outputs]
        for function in functions:
            with pytest.raises(kind, match=".*".join(map(re.escape, message.split("...")))):
                function(**self.arguments)
        assert [d._version for d in self.outputs] == versions
        assert_full(torch.stack(self.outputs), 1)


@pytest.fixture
def call(device):
    return Call(device)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("B", (32, 8), "A[2] has shape [8, 16] and B[2] has [32, 8]"),
        ("A", (16,), "A[2] must be 2-D, not 1-D"),
        ("B", (1, 16, 8), "B[2] must be 2-D, not 3-D"),
        ("C", (8, 4), "C[2] has shape [8, 4], which does not broadcast to [8, 8]"),
        ("C", (1, 8, 8), "C[2] has shape [1, 8, 8]"),
        ("bias", (0,), "bias[2] has shape [0]"),
        ("out", (8, 1), "out[2] has shape [8, 1], but the product has [8, 8]"),
        ("out", (), "out[2] must be 2-D, not 0-D"),
    ],
)
def test_wrong_shape(call, name, shape, message):
    call.arguments[name][2] = call.ones(*shape)
    call.assert_refused(ValueError, message)


@pytest.mark.parametrize("name", ["A", "B", "C", "bias", "out"])
class TestEachList:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16, torch.complex64], ids=str)
    def test_wrong_dtype(self, call, name, dtype):
        call.arguments[name][1] = call.arguments[name][1].to(dtype)
        call.assert_refused(TypeError, f"{name}[1] has dtype {dtype}")

    def test_member_is_no_tensor(self, call, name):
        call.arguments[name][1] = 2.0
        call.assert_refused(TypeError, f"{name}[1] must be a torch.Tensor, not float")

    def test_stacked_tensor_is_no_list(self, call, name):
        call.arguments[name] = torch.stack(call.arguments[name])
        call.assert_refused(TypeError, f"{name} must be a list or tuple of tensors, not Tensor")

    def test_wrong_length(self, call, name):
        call.arguments[name].pop()
        call.assert_refused(ValueError, f"{name} has length 2")

    def test_needs_gradient_with_out(self, call, name, route):
        call.arguments[name][1] = call.arguments[name][1].clone().requires_grad_()
        call.assert_refused(RuntimeError, f"{name}[1] requires a gradient", [covey.gemm])

    @pytest.mark.gpu
    def test_mixed_devices(self, name):
        call = Call("cuda")
        call.arguments[name][1] = call.arguments[name][1].cpu()
        call.assert_refused(ValueError, f"{name}[1] is on cpu, but A[0] is on cuda:0")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"alpha": [1, 2]}, ValueError, "alpha has length 2, but A has length 3"),
        ({"alpha": 1j}, TypeError, "alpha must be a real number...not complex"),
        ({"alpha": torch.tensor(2.0)}, TypeError, "alpha must be a real number...not Tensor"),
        ({"alpha": 10**400}, ValueError, "alpha is too large"),
        ({"beta": [1, None, 1]}, TypeError, "beta[1] must be a real number, not NoneType"),
        ({"beta": 0.5, "C": None}, ValueError, "beta is 0.5, but there is no C"),
        ({"out": [None] * 3}, TypeError, "out[0] must be a torch.Tensor, not NoneType"),
        ({"out_dtype": "float32"}, TypeError, "out_dtype must be...not 'float32'"),
        ({"out_dtype": torch.float64}, TypeError, "out_dtype is torch.float64...torch.float16"),
        ({"out_dtype": torch.float32}, TypeError, "out[0] has dtype torch.float16, but out_dtype"),
        ({"kernel": 3}, TypeError, "kernel must be a str or None, not int"),
        ({"kernel": "fastest"}, ValueError, 'no kernel "fastest"'),
        ({"kernel": "a\0b"}, ValueError, "null character"),
    ],
)
def test_wrong_option(call, change, kind, message):
    call.arguments.update(change)
    call.assert_refused(kind, message)


def test_first_bias_of_a_third_dtype(call):
    call.arguments["bias"] = [None, call.ones(8, dtype=torch.float32), None]
    call.assert_refused(TypeError, "bias[1] has dtype torch.float32...torch.float16")


@pytest.mark.parametrize("name", ["out", "A", "B", "C"])
def test_output_starts_where_another_matrix_does(call, name):
    call.arguments["out"][2] = call.arguments[name][0][:8, :8]
    call.assert_refused(ValueError, f"out[2] overlaps {name}[0]")


def test_output_is_c_transposed(call):
    call.arguments["out"][2] = call.arguments["C"][2].T
    call.assert_refused(ValueError, "out[2] overlaps C[2]...strides (1, 8)...strides (8, 1)")


def test_output_with_zero_stride(call):
    call.arguments["out"][2] = call.ones(1, 8).expand(8, 8)
    call.assert_refused(ValueError, "out[2] is 8 by 8...zero stride")


@pytest.mark.parametrize("side", [2**20, 2**40])
def test_output_past_the_limit(device, side):
    column = torch.ones(1, 1, device=device).expand(side, 1)
    with pytest.raises(ValueError, match=rf"A\[0\] @ B\[0\] has shape \[{side}, {side}\].*limit"):
        covey.gemm([column], [column.T])


def test_mixed_dtypes_without_autocast(device):
    a = torch.ones(8, 8, device=device)
    with pytest.raises(TypeError, match=r"B\[0\] has dtype torch.bfloat16.* torch.float32"):
        covey.gemm([a], [a.bfloat16()])
