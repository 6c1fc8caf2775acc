"""covey.lora under torch.compile and export. Compiling is slow, so these run on the CPU."""

import io
from functools import partial

import pytest
import torch

import covey
import covey.ops
from lora_checks import assert_same, assert_trains_like_a_loop, by_loop, new_batch

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.usefixtures("_compile_afresh"),
]
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")


class Layer(torch.nn.Module):
    def forward(self, x, index, a, b, weight):
        return covey.lora(x, index, a, b, scale=0.5, out=x @ weight)


def test_new_numbers_of_tokens_need_no_new_graph():
    compiled = whole(covey.lora, dynamic=True)
    assert_trains_like_a_loop(new_batch(9), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_like_a_loop(new_batch(31), compiled)


def test_inductor_adds_into_the_callers_slice():
    batch, both = new_batch(), torch.ones(9, 48)
    whole(covey.lora, backend="inductor")(*batch, out=both[:, 24:])
    assert_same(both, torch.cat([torch.ones(9, 24), 1 + by_loop(*batch)], 1))


@pytest.mark.parametrize("trains", [False, True])
def test_autocast(trains):
    batch, weight = new_batch().trainable() if trains else new_batch(), torch.eye(16, 24)
    with torch.autocast("cpu", torch.bfloat16):
        found = whole(Layer())(*batch, weight)
    assert_same(found, by_loop(*batch, scale=0.5, out=batch.x @ weight).bfloat16())


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_takes_any_number_of_tokens(strict):
    weight, tokens, file = torch.eye(16, 24), {0: torch.export.Dim("tokens")}, io.BytesIO()
    shapes = tokens, tokens, None, None, None
    torch.export.save(
        torch.export.export(Layer(), (*new_batch(), weight), dynamic_shapes=shapes, strict=strict),
        file,
    )
    file.seek(0)
    batch = new_batch(31)
    found = torch.export.load(file).module()(*batch, weight)
    assert_same(found, by_loop(*batch, scale=0.5, out=batch.x @ weight))


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [({"scale": "2"}, TypeError, "scale must be"), ({"out": [1]}, TypeError, "out must be")],
)
def test_a_compiled_call_names_a_mistake(change, kind, words):
    with pytest.raises(kind, match=words):
        torch.compile(covey.lora, backend="aot_eager")(*new_batch(), **change)


def test_torch_accepts_the_operators():
    batch, rows = new_batch(), torch.ones(9, 24)
    torch.library.opcheck(torch.ops.covey.lora, (*batch.trainable(), rows, 0.5))
    torch.library.opcheck(torch.ops.covey.lora_backward, (*batch, rows, 0.5, [True, False, True]))
