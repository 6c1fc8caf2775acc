"""NumPy arrays in and out."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import covey

DTYPES = [np.float16, np.float32, np.float64]


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def misaligned(x):
    copy = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    copy[...] = x
    return copy


def record_field(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("tag", np.uint8)])
    records["value"] = x
    return records["value"]


def byte_swapped(x):
    return x.astype(x.dtype.newbyteorder())


def read_only(x):
    return np.broadcast_to(x, x.shape)


LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda x: x[::-1, ::-1],
    lambda x: x.repeat(2, 1)[:, ::2],
    lambda x: np.broadcast_to(x[:1], x.shape),
    lambda x: x.view(x.dtype.newbyteorder().newbyteorder()),
    lambda x: x.view(np.recarray),
    misaligned,
    record_field,
    byte_swapped,
    read_only,
]


def test_torch_need_not_be_installed():
    script = (
        "import sys\n"
        "sys.modules['torch'] = None\n"
        "import covey, numpy, pytest\n"
        "x = numpy.ones((2, 2), 'float16')\n"
        "(d,) = covey.gemm([x], [x], bias=[x[0]], out_dtype='float32')\n"
        "assert d.dtype == 'float32' and (d == 3).all()\n"
        "assert covey.gemm([], []) == [] and len(covey.explain([x], [x])) == 1\n"
        "covey.check_errors()\n"
        "with pytest.raises(TypeError, match='or a numpy.ndarray, not list'):\n"
        "    covey.gemm([[[1.0]]], [x])\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(dtype, layout):
    sizes = [(3, 5, 7), (1, 1, 1), (0, 2, 3), (4, 2, 0), (20, 33, 9)]
    A = [layout(integers(m, k, dtype=dtype)) for m, _, k in sizes]
    B = [layout(integers(k, n, dtype=dtype)) for _, n, k in sizes]
    C = [layout(integers(m, n, dtype=dtype)) for m, n, _ in sizes]
    bias = [integers(n, dtype=dtype) for _, n, _ in sizes]
    for d, a, b, c, row in zip(covey.gemm(A, B, C, 2, -1, bias=bias), A, B, C, bias, strict=True):
        assert type(d) is np.ndarray
        np.testing.assert_array_equal(d, (2 * a @ b - c + row).astype(dtype), strict=True)


def test_out_is_written_in_place_and_nothing_else():
    a, b, whole = integers(3, 4), integers(4, 2), np.ones((3, 4), np.float32)
    out = whole[::-1, ::2].view(np.recarray)
    assert covey.gemm([a], [b], [out], out=[out])[0] is out
    np.testing.assert_array_equal(out, a @ b + 1)
    assert (whole[:, 1::2] == 1).all()


@pytest.mark.parametrize(
    ("name", "convert", "kind", "message"),
    [
        ("B", lambda x: x.astype(int), TypeError, "has dtype int64"),
        ("B", lambda x: x.astype(np.complex64), TypeError, "has dtype complex64"),
        ("B", lambda x: x.astype("datetime64[s]"), TypeError, "has dtype datetime64"),
        ("B", lambda x: x.astype(float), TypeError, r"has dtype float64, but A\[0\] has float32"),
        ("B", np.ma.masked_array, TypeError, "is a masked array"),
        ("B", torch.from_numpy, TypeError, r"must be a numpy.ndarray like A\[0\], not Tensor"),
        ("A", lambda x: x[0], ValueError, "must be 2-D, not 1-D"),
        ("C", lambda x: x[:3], ValueError, r"has shape \[3, 4\]"),
        ("out", read_only, ValueError, "is read-only"),
        ("out", misaligned, ValueError, "is misaligned"),
        ("out", byte_swapped, ValueError, "is misaligned or byte-swapped"),
    ],
)
def test_refusals_name_the_member(name, convert, kind, message):
    lists = {key: [integers(4, 4), integers(4, 4)] for key in ("A", "B", "C", "out")}
    lists[name][1] = convert(lists[name][1])
    with pytest.raises(kind, match=rf"{name}\[1\] {message}"):
        covey.gemm(**lists)


@pytest.mark.parametrize("out_dtype", [torch.float32, int, "nothing"])
def test_out_dtype_must_be_one_of_numpys_floats(out_dtype):
    with pytest.raises(TypeError, match="out_dtype must be NumPy's"):
        covey.gemm([integers(2, 2)], [integers(2, 2)], out_dtype=out_dtype)


def test_plans_take_tensors_only():
    with pytest.raises(TypeError, match=r"A\[0\] must be a torch.Tensor, not ndarray"):
        covey.plan([integers(2, 2)], [integers(2, 2)])
