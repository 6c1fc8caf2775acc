"""The benchmark of FP8 products times no wrong result, and goes on without its peer."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import covey
from bench import fp8_products
from bench.suites.ragged import RaggedCase, load_cases

CASE = RaggedCase("small", "bf16", k=256, n=128, rows=[3, 0, 130])
CPU = torch.device("cpu")


def stand_in(factor=1):
    """It follows DeepGEMM's two layouts."""

    def decoded(left, right):
        a, b = covey.Quantized(*left, "e4m3", (1, 128)), covey.Quantized(*right, "e4m3", (128, 128))
        return factor * a.dequantize(torch.float32), b.dequantize(torch.float32)

    def contiguous(left, right, out, layout):
        a, b = decoded(left, right)
        for group, weights in enumerate(b):
            out[layout == group] = (a[layout == group] @ weights.T).bfloat16()

    def masked(left, right, out, counts, _usual_rows):
        a, b = decoded(left, right)
        for group, rows in enumerate(counts):
            out[group, :rows] = a[group, :rows] @ b[group].T

    return SimpleNamespace(
        m_grouped_fp8_fp4_gemm_nt_contiguous=contiguous,
        m_grouped_fp8_fp4_gemm_nt_masked=masked,
    )


def test_each_case_is_a_ragged_one():
    assert {name.removeprefix("a8-") for name in fp8_products.BARS} <= set(load_cases())


@pytest.mark.parametrize("decodes", [False, True])
def test_all_three_are_checked_and_timed(monkeypatch, decodes):
    monkeypatch.setitem(sys.modules, "deep_gemm", stand_in())
    *times, why_no_peer = fp8_products.measure(replace(CASE, in_graph=decodes), CPU, 1)
    assert why_no_peer is None
    assert min(times) > 0


@pytest.mark.parametrize(("peer", "reason"), [(None, "deep_gemm"), (stand_in(2), "is wrong")])
def test_a_peer_that_is_missing_or_wrong_is_left_out(monkeypatch, peer, reason):
    monkeypatch.setitem(sys.modules, "deep_gemm", peer)
    outcome = fp8_products.measure(CASE, CPU, 1)
    assert outcome.peer_us is None
    assert reason in outcome.why_no_peer


def test_a_wrong_product_is_not_timed(monkeypatch):
    dequantize = covey.Quantized.dequantize
    monkeypatch.setattr(covey.Quantized, "dequantize", lambda w, dtype: 1.1 * dequantize(w, dtype))
    with pytest.raises(ArithmeticError, match="the FP8 product is wrong"):
        fp8_products.measure(CASE, CPU, 1)
