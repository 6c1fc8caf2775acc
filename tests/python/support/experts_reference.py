"""An expert layer in float64, with a bound on how far each element of covey's may be from it."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "identity": torch.clone,
}
STEEPEST = 1.13  # No activation, and no slope but ReLU's, changes faster.
EVALUATION = 16  # Units in the last place, of its argument or of 1, that an activation may be off.


@dataclass
class Bounded:
    """Values, each with a bound on the error that it has gathered."""

    value: torch.Tensor
    error: torch.Tensor
    dtype: torch.dtype

    @classmethod
    def exact(cls, x, dtype):
        value = x.detach().double()
        return cls(value, torch.zeros_like(value), dtype)

    @property
    def size(self):
        return self.value.abs() + self.error

    @property
    def unit(self):
        """Of the accumulator. Tensor cores truncate, and the reference itself is float64."""
        return torch.finfo(torch.promote_types(self.dtype, torch.float32)).eps

    def map(self, move):
        return Bounded(move(self.value), move(self.error), self.dtype)

    def __getitem__(self, where):
        return self.map(lambda x: x[where])

    def __setitem__(self, where, other):
        self.value[where], self.error[where] = other.value, other.error

    def __add__(self, other):
        error = self.error + other.error + self.unit * (self.size + other.size)
        return Bounded(self.value + other.value, error, self.dtype)

    def _product(self, other, times, steps):
        error = times(self.error + steps * self.unit * self.size, other.size)
        error += times(self.value.abs(), other.error)
        return Bounded(times(self.value, other.value), error, self.dtype)

    def __mul__(self, other):
        return self._product(other, torch.mul, 1)

    def __matmul__(self, other):
        return self._product(other, torch.matmul, self.value.shape[-1] + 4)

    def sum(self, dim):
        error = self.error + self.value.shape[dim] * self.unit * self.size
        return Bounded(self.value.sum(dim), error.sum(dim), self.dtype)

    def rounded(self, dtype=None):
        info = torch.finfo(dtype or self.dtype)
        error = self.error + info.eps * (self.size / 2 + info.smallest_normal)
        return Bounded(self.value, error, self.dtype)


def _function_and_slope(name, p):
    with torch.enable_grad():
        x = p.value.clone().requires_grad_()
        y = FUNCTIONS[name](x)
        (slope,) = torch.autograd.grad(y.sum(), x)
    error = STEEPEST * p.error + EVALUATION * p.unit * (p.size + 1)
    slope_error = (p.value.abs() <= p.error).double() if name == "relu" else error
    return Bounded(y.detach(), error, p.dtype), Bounded(slope, slope_error, p.dtype)


def gate_and_up(gating, width):
    """Where the two factors lie in a projection. Without gating there is no second."""
    return {
        "concatenated": (slice(width), slice(width, None)),
        "interleaved": (slice(0, None, 2), slice(1, None, 2)),
        "none": (slice(None), None),
    }[gating]


def bounded_layer(layer, d_out=None):
    """`out`, and with d_out the gradient of each floating-point tensor, by name."""
    dtype, (tokens, top_k) = layer.hidden.dtype, layer.top_k_index.shape
    given = {name: Bounded.exact(x, dtype) for name, x in layer.floats().items()}
    results = {name: x.map(torch.zeros_like) for name, x in given.items()}
    turn = (lambda x: x.mT) if layer.transposed else (lambda x: x)
    gate_up, down = given["gate_up"].map(turn), given["down"].map(turn)
    experts, hidden_size, width = down.value.shape
    gate_at, up_at = gate_and_up(layer.gating, width)
    terms, d_terms = (
        Bounded.exact(layer.hidden.new_zeros(tokens, top_k, hidden_size), dtype) for _ in range(2)
    )

    def biased(x, name, e):
        return (x + given[name][e] if name in given else x).rounded()

    for e in range(experts):
        choices = (layer.top_k_index == e).nonzero(as_tuple=True)
        if len(choices[0]) == 0:
            continue
        x, weight = given["hidden"][choices[0]], given["top_k_weights"][choices][:, None]
        p = biased(x @ gate_up[e].map(torch.t), "gate_up_bias", e)
        f, slope = _function_and_slope(layer.activation, p[:, gate_at])
        a = (f * p[:, up_at] if up_at else f).rounded()
        terms[choices] = weight * biased(a @ down[e].map(torch.t), "down_bias", e)
        if d_out is None:
            continue

        # The header leaves open on which side of a product the routing weight is applied, and
        # rounded. So both sides get one rounding more.
        incoming, a = Bounded.exact(d_out, dtype)[choices[0]], a.rounded()
        y = biased(a @ down[e].map(torch.t), "down_bias", e)
        d_y = (weight * incoming).rounded()
        d_a = (d_y @ down[e]).rounded()
        d_p = p.map(torch.zeros_like)
        d_p[:, gate_at] = d_a * slope * p[:, up_at] if up_at else d_a * slope
        if up_at:
            d_p[:, up_at] = d_a * f
        d_p = d_p.rounded()
        d_terms[choices] = (d_p @ gate_up[e]).rounded()
        results["top_k_weights"][choices] = (incoming * y).sum(1).rounded(layer.top_k_weights.dtype)
        results["down"][e] = (d_y.map(torch.t) @ a).rounded().map(turn)
        results["gate_up"][e] = (d_p.map(torch.t) @ x).rounded().map(turn)
        for name, rows in (("down_bias", d_y), ("gate_up_bias", d_p)):
            if name in results:
                results[name][e] = rows.sum(0).rounded()
    out = {"out": terms.sum(1).rounded()}
    return out if d_out is None else {**out, **results, "hidden": d_terms.sum(1).rounded()}


def torch_layer(layer):
    """A loop that torch can differentiate. It rounds as the header says, and takes a function."""
    hidden, index, dtype = layer.hidden, layer.top_k_index, layer.hidden.dtype
    gate_up, down = (x.mT if layer.transposed else x for x in (layer.gate_up, layer.down))
    gate_at, up_at = gate_and_up(layer.gating, down.shape[2])

    def linear(x, stack, bias, e):
        sums = x.double() @ stack[e].double().T
        return (sums if bias is None else sums + bias[e]).to(dtype)

    def activate(p):
        if callable(layer.activation):
            return layer.activation(p)
        f = FUNCTIONS[layer.activation](p[:, gate_at].double())
        return (f * p[:, up_at] if up_at else f).to(dtype)

    out = torch.zeros_like(hidden, dtype=torch.float64)
    for e in range(len(down)):
        tokens, places = (index == e).nonzero(as_tuple=True)
        a = activate(linear(hidden[tokens], gate_up, layer.gate_up_bias, e))
        y = linear(a, down, layer.down_bias, e).double()
        out = out.index_add(0, tokens, layer.top_k_weights[tokens, places, None] * y)
    return out.to(dtype)
