"""Each mistake in a call of covey.lora is named, however torch is watching."""

import pytest
import torch

import covey
from lora_checks import new_batch

MISTAKES = [
    ({"x": torch.ones(2, 9, 16)}, ValueError, r"x must be 2-D, \[tokens, in_features\]"),
    ({"x": torch.ones(9, 17)}, ValueError, "input sizes differ"),
    ({"index": torch.zeros(8).long()}, ValueError, "numbers of tokens differ"),
    ({"index": torch.zeros(9, 1).long()}, ValueError, r"index must be 1-D, \[tokens\]"),
    ({"index": torch.zeros(9)}, TypeError, "index has dtype torch.float32; it must be torch.int32"),
    ({"index": [0] * 9}, TypeError, "index must be a torch.Tensor, not list"),
    ({"a": None}, TypeError, "a must be a torch.Tensor, not NoneType"),
    ({"a": torch.ones(3, 4, 16).double()}, TypeError, "a has dtype torch.float64, but x"),
    ({"b": torch.ones(2, 24, 4)}, ValueError, "numbers of adapters differ"),
    ({"b": torch.ones(3, 4, 24)}, ValueError, "ranks differ"),
    ({"out": torch.ones(9, 25)}, ValueError, "output sizes differ"),
    ({"out": torch.ones(9, 24).half()}, TypeError, "out has dtype torch.float16, but x"),
    ({"out": torch.ones(9, 24, device="meta")}, ValueError, "out is on meta"),
    ({"scale": "2"}, TypeError, "scale must be a real number, not str"),
    ({"scale": torch.ones(3)}, TypeError, "scale must be a real number, not Tensor"),
]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("change", "kind", "words"), MISTAKES)
def test_mistakes(change, kind, words, trains):
    batch = new_batch().trainable() if trains else new_batch()
    with pytest.raises(kind, match=words):
        covey.lora(**batch._asdict() | change)


def test_out_must_not_overlap_x():
    batch = new_batch(n=16)
    with pytest.raises(ValueError, match="out overlaps x"):
        covey.lora(*batch, out=batch.x)


@pytest.mark.parametrize("bad", [-2, 3, 2**32])
def test_the_cpu_refuses_a_bad_index_and_writes_nothing(bad):
    batch, out = new_batch(), torch.zeros(9, 24)
    batch.index[7] = bad
    with pytest.raises(ValueError, match=rf"index\[7\] is {bad}; with 3 adapters .* to 2"):
        covey.lora(*batch, out=out)
    assert not out.any()
