"""The benchmark of attention's shapes runs, and every variant computes its reference."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from bench import attention_shapes


def measured(name):
    case = attention_shapes.CASES[name]._replace(batch=2, queries=20, keys=20, heads=2)
    return attention_shapes.measure(case, torch.device("cpu"), 1)


@pytest.mark.parametrize("name", ["d192-v128", "d36:bwd"])
def test_every_variant_computes_the_reference(name):
    outcomes = measured(name)
    assert outcomes.keys() >= {"covey", "torch"}
    assert all(0 < outcome.error < 0.01 for outcome in outcomes.values())


def test_flash4_gets_tokens_first_and_gives_an_lse_too(monkeypatch):
    def stand_in(q, k, v, *, causal):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2), None

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: name.startswith("flash_attn") or find_spec(name)
    )
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_func=stand_in))
    assert 0 < measured("long-d64:bwd")[attention_shapes.FLASH4].error < 0.01
    assert attention_shapes.FLASH4 not in measured("f32")
