"""Bad arguments of covey.experts get the same error in plain, trained and traced calls."""

import re

import pytest
import torch

import covey
from experts_checks import new_layer

MODES = {
    "plain": lambda x: x,
    "trained": lambda x: x.requires_grad_(x.is_floating_point()),
    "meta": lambda x: x.to("meta"),
}
zeros = torch.zeros


def indices(*shape):
    return zeros((), dtype=torch.int64).expand(shape)


def huge(*shape):
    return zeros(()).expand(shape)


# The layer has 9 tokens, top 2, 4 experts, a hidden size of 24 and a width of 16.
WRONG_VALUES = [
    ({"hidden": zeros(1, 9, 24)}, "hidden must be 2-D, [tokens, hidden_size], not 3-D"),
    ({"top_k_index": indices(9)}, "top_k_index must be 2-D, [tokens, top_k], not 1-D"),
    ({"down": zeros(24, 16)}, "down must be 3-D, [experts, hidden_size, width], not 2-D"),
    ({"top_k_index": indices(8, 2)}, "tokens differ: hidden has shape [9, 24] and top_k_index"),
    ({"top_k_weights": zeros(9, 3)}, "top_k_index has shape [9, 2] and top_k_weights has [9, 3]"),
    ({"gate_up": zeros(4, 32, 25)}, "hidden sizes differ: hidden has shape [9, 24] and gate_up"),
    ({"down": zeros(4, 25, 16)}, "hidden sizes differ: hidden has shape [9, 24] and down"),
    ({"down": zeros(5, 24, 16), "down_bias": None}, "experts differ: gate_up has shape [4, 32"),
    ({"down": zeros(4, 24, 32)}, "must be twice down's width: gate_up has shape [4, 32, 24]"),
    ({"gating": "none"}, "gate_up has shape [4, 32, 24] and down has [4, 24, 16]"),
    ({"transposed": True}, "gate_up has [4, 32, 24], with transposed=True"),
    ({"gate_up_bias": zeros(4, 16)}, "gate_up has shape [4, 32, 24] and gate_up_bias has [4, 16]"),
    ({"down_bias": zeros(24)}, "down_bias must be 2-D, [experts, hidden_size], not 1-D"),
    ({"activation": "swish"}, "'identity' or a function, not 'swish'"),
    ({"gating": "split"}, "gating must be 'concatenated', 'interleaved' or 'none', not 'split'"),
    ({"gate_up": huge(2**16 + 1, 32, 24)}, "over the limit of 65536 for experts"),
    ({"hidden": huge(9, 2**24 + 1)}, "over the limit of 16777216 for hidden_size"),
    ({"top_k_index": indices(9, 2**27)}, "over the limit of 536870912 for tokens * top_k"),
    ({"activation": torch.relu}, "must do the gating too: activation's result has shape [18, 32]"),
    ({"activation": lambda p: p[:, 1:]}, "widths differ: activation's result has shape [18, 31]"),
    ({"activation": lambda p: p[1:, :16]}, "a row for each choice: activation's result has shape"),
]
WRONG_KINDS = [
    ({"hidden": None}, "hidden must be a torch.Tensor, not NoneType"),
    ({"top_k_index": [[0, 1]] * 9}, "top_k_index must be a torch.Tensor, not list"),
    ({"top_k_weights": None}, "top_k_weights must be a torch.Tensor, not NoneType"),
    ({"down_bias": 0.0}, "down_bias must be a torch.Tensor, not float"),
    ({"top_k_index": zeros(9, 2)}, "top_k_index has dtype torch.float32; it must be torch.int32"),
    ({"top_k_index": indices(9, 2).short()}, "top_k_index has dtype torch.int16"),
    ({"top_k_weights": indices(9, 2)}, "top_k_weights has dtype torch.int64"),
    ({"down": zeros(4, 24, 16).half()}, "down has dtype torch.float16, but hidden has"),
    ({"gate_up_bias": zeros(4, 32).double()}, "gate_up_bias has dtype torch.float64, but hidden"),
    ({"activation": None}, "or a function, not NoneType"),
    ({"gating": False}, "or 'none', not bool"),
    ({"transposed": 1}, "transposed must be a bool, not int"),
    ({"activation": lambda p: p.chunk(2, 1)}, "activation must return a torch.Tensor, not tuple"),
    ({"activation": lambda p: p[:, :16].double()}, "activation's result has dtype torch.float64"),
]
CASES = [(ValueError, *case) for case in WRONG_VALUES] + [(TypeError, *c) for c in WRONG_KINDS]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kind", "changes", "message"), CASES, ids=[case[2] for case in CASES])
def test_refusals(mode, kind, changes, message):
    layer = new_layer()._replace(**changes)
    layer = layer._make(MODES[mode](x.detach()) if torch.is_tensor(x) else x for x in layer)
    with pytest.raises(kind, match=re.escape(message)):
        layer.run()


def test_a_projection_over_the_limit_is_refused_before_it_is_allocated():
    tokens, width = 2**20, 2**20
    stacks = huge(1, 2 * width, 1).requires_grad_(), huge(1, 1, width)
    with pytest.raises(ValueError, match=f"{tokens} rows of {2 * width} are over the limit"):
        covey.experts(huge(tokens, 1), indices(tokens, 1), huge(tokens, 1), *stacks)


@pytest.mark.parametrize("name", ["top_k_index", "down_bias"])
def test_a_tensor_on_another_device(device, name):
    layer = new_layer(device=device)
    other = "meta" if device == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"{name} is on {other}"):
        layer._replace(**{name: getattr(layer, name).to(other)}).run()


def test_arrays_mix_with_neither_tensors_nor_functions():
    layer = new_layer().map(torch.Tensor.numpy)
    with pytest.raises(TypeError, match=r"top_k_index must be a numpy\.ndarray like hidden"):
        layer.run()
    with pytest.raises(TypeError, match="with NumPy arrays, activation must be a name"):
        layer._replace(top_k_index=layer.top_k_index.numpy(), activation=abs).run()
