"""Each way of the decoding benchmark gives the reference's result, and a wrong one shows."""

from dataclasses import replace

import pytest
import torch

from bench import decoding
from bench.suites.attention import AttentionCase

CPU = torch.device("cpu")
MIXED = AttentionCase("mixed", "bf16", 4, 2, 16, [9, 1, 3], [20, 33, 16], causal=True)


@pytest.mark.parametrize(
    "case",
    [decoding.decoding(2, 40, 4, 2, 16, queries=2), decoding.paged("page", MIXED, 16)],
    ids=["decoding", "paged"],
)
def test_every_way_is_right_and_timed(case):
    assert decoding.measure(case, CPU, 1).keys() == case.ways.keys()


def test_a_wrong_result_is_not_timed():
    ways = {"negated": lambda operands: replace(decoding.PACKED(operands), pack=torch.neg)}
    with pytest.raises(ArithmeticError, match="mixed, negated: out of sequence"):
        decoding.measure(decoding.Case(MIXED, ways), CPU, 1)
