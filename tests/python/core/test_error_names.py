"""What the C library refuses is told in the names that the Python caller used."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import covey
from covey import _native, attention, gemm, grouped_mm, varlen_attention
from table_checks import table_of


def misaligned():
    return torch.frombuffer(bytearray(65), dtype=torch.float32, offset=1, count=16).view(4, 4)


def packed(t, **changes):
    return varlen_attention(**{"q": t.q, "k": t.k, "v": t.k, "cu_q": t.cu, "cu_k": t.cu} | changes)


MISTAKES = {
    "out[0] overlaps B[0]:": lambda t: gemm([t.x], [t.y], out=[t.y]),
    "out[1] overlaps out[0]:": lambda t: covey.explain([t.x] * 2, [t.x] * 2, out=[t.y] * 2),
    "out[0] overlaps A[0]:": lambda t: covey.plan([t.x], [t.y], out=[t.x]),
    "out[0] overlaps bias[0]:": lambda t: covey.plan([t.x], [t.x], bias=[t.y[0]]).run(out=[t.y]),
    "B[1]'s address": lambda t: gemm([t.x, t.x], [t.x, misaligned()]),
    'there is no kernel "offsets"': lambda t: gemm([t.x], [t.x], kernel="offsets"),
    "out overlaps b:": lambda t: grouped_mm(t.x, t.w, t.offs, out=t.w[0]),
    "out overlaps offs:": lambda t: grouped_mm(t.x, t.w, t.y.view(torch.int32)[0, :2], out=t.y),
    "out is 4 by 4 with": lambda t: grouped_mm(t.x, t.w, t.offs, out=t.y[0].expand(4, 4)),
    "out's stride between": lambda t: grouped_mm(t.x, t.x, t.offs, out=t.y.expand(2, 4, 4)),
    "A[0] is 1 by 4 with": lambda t: gemm([t.x.as_strided((1, 4), (2**60, 1))], [t.x]),
    "a is 1 by 4 with": lambda t: grouped_mm(t.x.as_strided((1, 4), (2**60, 1)), t.w, t.offs // 4),
    "a's address": lambda t: grouped_mm(misaligned(), t.w, t.offs),
    "offs[1] is 2, which falls": lambda t: grouped_mm(t.x, t.w, t.offs.flip(0)),
    "out[0] overlaps K[0]:": lambda t: attention([t.q], [t.k], [t.q + 1], out=[t.k]),
    "scale is nan": lambda t: attention([t.q], [t.k], [t.k], scale=float("nan")),
    "softcap is -1": lambda t: packed(t, softcap=-1),
    "out overlaps q:": lambda t: packed(t, out=t.q),
    "cu_q[1] is 6": lambda t: packed(t, cu_q=3 * t.cu),
    "cu_k[1] is 6": lambda t: packed(t, cu_k=3 * t.cu),
    "seqused_k[1] is 4": lambda t: packed(t, seqused_k=t.offs),
    "top_k_weights's address": lambda t: covey.experts(
        t.x, t.x.long(), misaligned(), t.w, t.w, gating="none"
    ),
    "hidden's address": lambda t: covey.experts(
        misaligned(), t.x.long(), t.x, t.w, t.w, gating="none"
    ),
}


@pytest.mark.parametrize("beginning", MISTAKES)
def test_refusals(beginning):
    shapes = {"x": (4, 4), "y": (4, 4), "w": (2, 4, 4), "q": (4, 2, 8), "k": (4, 2, 8)}
    cu = torch.tensor([0, 2, 4])
    tensors = SimpleNamespace(**{name: torch.ones(shapes[name]) for name in shapes})
    tensors.cu, tensors.offs = cu, cu[1:]
    with pytest.raises(ValueError, match=r"^(?!problem)") as caught:
        MISTAKES[beginning](tensors)
    assert str(caught.value).startswith(beginning)


def test_a_tables_records_keep_their_names():
    x = torch.ones(4, 4)
    table = table_of([x], [x], [misaligned()])
    covey.gemm_table(table, dtype=torch.float32)
    with pytest.raises(ValueError, match="earlier table") as caught:
        covey.check_errors()
    assert str(caught.value) == (
        "problem 0 of an earlier table was not computed: D's address is not aligned to its elements"
    )


def test_the_extensions_dtypes_are_torchs_and_numpys():
    for name, numpy_name in zip(_native.TORCH_DTYPE_NAMES, _native.NUMPY_DTYPE_NAMES, strict=True):
        if name is None:
            continue
        x = torch.ones(2, 2, dtype=getattr(torch, name))
        assert gemm([x], [x])[0].dtype == x.dtype
        assert numpy_name == (name if hasattr(np, name) else None)
        if numpy_name:
            assert gemm([x.numpy()], [x.numpy()])[0].dtype == np.dtype(numpy_name)


def test_numpys_bool_is_told_from_pythons():
    x = torch.ones(1, 4, 4)
    with pytest.raises(TypeError, match=r"accumulate must be a bool, not numpy\.bool"):
        grouped_mm(x, x, out=x.clone(), accumulate=np.True_)
