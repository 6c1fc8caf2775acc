"""Tables that describe lists of tensors."""

import math

import torch

import covey


def table_of(A, B, D, C=None, bias=None, alpha=1.0, beta=0.0):
    table = covey.new_table(len(A), device="cpu")
    fields = covey.table_fields(table)

    def put(name, values):
        field = getattr(fields, name)
        field.copy_(torch.tensor(values, dtype=field.dtype))

    put("m", [a.shape[0] for a in A])
    put("n", [b.shape[1] for b in B])
    put("k", [a.shape[1] for a in A])
    put("alpha", alpha)
    put("beta", beta)
    for name, matrices in {"a": A, "b": B, "c": C, "bias": bias, "d": D}.items():
        if matrices:
            put(name, [x.data_ptr() for x in matrices])
            put(f"{name}_row_stride", [x.stride(0) for x in matrices])
            put(f"{name}_col_stride", [x.stride(1) for x in matrices])
    return table.to(A[0].device)


def blank_outputs(A, B, dtype=None):
    return [
        a.new_full((len(a), b.shape[1]), math.nan, dtype=dtype) for a, b in zip(A, B, strict=True)
    ]


def is_blank(tensor):
    return bool(tensor.isnan().all())
