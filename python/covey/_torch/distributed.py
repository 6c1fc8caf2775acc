"""grouped_mm and experts on DTensors: each process computes on its own shards.

Each side of each operand has a letter, as in einsum, and each dimension of the mesh splits one
letter or none. An operand with that letter is sharded there. One without it is replicated, and its
gradient is a partial sum; so is a result without it. torch.compile traces these functions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from covey._torch.offsets import checked

_UNSPLIT = (
    "_"  # The letter of a side that is never split, and of a mesh's dimension that splits none.
)


class _Split:
    """How one call is shared out."""

    def __init__(self, operands: dict[str, Any], sides: dict[str, str], choices: str) -> None:
        """The first operand in `sides` that is sharded along a letter in `choices` decides."""
        self.operands, self.sides = operands, sides
        self.mesh = _mesh_of(operands)
        self.letters = [self._letter(at, choices) for at in range(self.mesh.ndim)]

    def _letter(self, mesh_dim: int, choices: str) -> str:
        for name, sides in self.sides.items():
            x = self.operands.get(name)
            placement = x.placements[mesh_dim] if isinstance(x, DTensor) else None
            if type(placement) is Shard and sides[placement.dim] in choices:
                return sides[placement.dim]
        return _UNSPLIT

    def _placements(self, sides: str, without: Placement) -> list[Placement]:
        return [
            Replicate() if x == _UNSPLIT else Shard(sides.index(x)) if x in sides else without
            for x in self.letters
        ]

    def local(self, name: str) -> Any:
        x, sides = self.operands[name], self.sides[name]
        if x is None:
            return None
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh)
        x = x.redistribute(self.mesh, self._placements(sides, Replicate()))
        return x.to_local(grad_placements=self._placements(sides, Partial()))

    def whole(self, local: Tensor, sides: str, shape: Sequence[int]) -> DTensor:
        strides = torch.empty(shape, device="meta").stride()
        placements = self._placements(sides, Partial())
        return DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=torch.Size(shape), stride=strides
        )

    def range_of(self, letter: str, length: int) -> tuple[int, int]:
        """This process's first place along a side and their count, as torch.chunk cuts them."""
        first = 0
        for at, each in enumerate(self.letters):
            if each == letter:
                step = -(-length // self.mesh.size(at))
                skipped = min(step * self.mesh.get_local_rank(at), length)
                first, length = first + skipped, min(step, length - skipped)
        return first, length

    def once(self, addend: Tensor | None, letter: str) -> Tensor | None:
        """For what is added to a sum along `letter`. Every process keeps it in its graph."""
        ranks = [self.mesh.get_local_rank(at) for at, x in enumerate(self.letters) if x == letter]
        if addend is None or not any(ranks):
            return addend
        return addend.masked_fill(addend.new_ones((), dtype=torch.bool), 0)

    def all_columns(self, local: Tensor, letter: str, columns: int) -> Tensor:
        """Gathers a matrix whose columns have that letter. Its rows are this process's own."""
        cut, partial = (
            [y if x == letter else Replicate() for x in self.letters] for y in (Shard(1), Partial())
        )
        shape = torch.Size((local.shape[0], columns))
        parts = DTensor.from_local(local, self.mesh, cut, shape=shape, stride=(columns, 1))
        whole = parts.redistribute(self.mesh, [Replicate()] * self.mesh.ndim)
        return whole.to_local(grad_placements=partial)


def _mesh_of(operands: dict[str, Any]) -> Any:
    first_name, first = next(pair for pair in operands.items() if isinstance(pair[1], DTensor))
    for name, x in operands.items():
        if isinstance(x, DTensor):
            if x.device_mesh != first.device_mesh:
                raise ValueError(
                    f"{name} is on {x.device_mesh}, but {first_name} is on {first.device_mesh}"
                )
        elif x is not None and (not isinstance(x, Tensor) or x.is_floating_point()):
            raise TypeError(
                f"{name} is a {type(x).__name__}, but {first_name} is a DTensor; beside it, only "
                "offsets and indices may be plain tensors"
            )
    return first.device_mesh


def run(operator: Any, operands: Sequence[Any], options: tuple[Any, ...], out: Any) -> DTensor:
    if out is not None:
        raise TypeError("out is given, but a call on DTensors makes its own result")
    rule = _grouped_mm if operator.name == "grouped_mm" else _experts
    return rule(operator, dict(zip(operator.operand_names, operands, strict=True)), options)


# Ragged products. The letters are g for the groups, and m, n and k.


def _grouped_mm(operator: Any, operands: dict[str, Any], options: tuple[Any, ...]) -> DTensor:
    a, b, offs, bias = (operands[name] for name in ("a", "b", "offs", "bias"))
    cut = {(2, 3): "m", (3, 2): "n", (2, 2): "k", (3, 3): _UNSPLIT}[a.ndim, b.ndim]
    lengths = {"g": (a if offs is None else offs).shape[0], "m": a.shape[-2], "n": b.shape[-1]}
    factors = {"b": "gkn"[-b.ndim :], "a": "gmk"[-a.ndim :]}
    sides = {name: factors[name] for name in ("ab" if cut == "n" else "ba")}  # The stack decides.
    split = _Split(operands, sides, "gmnk".replace(cut, ""))
    split.sides = sides | {"offs": _UNSPLIT, "bias": _sides_of_bias(bias, lengths)}
    a, b, offs, bias = (split.local(name) for name in ("a", "b", "offs", "bias"))
    bias = split.once(bias, "k")

    if offs is None or "g" not in split.letters:
        local = operator.run((a, b, offs, bias, None), options)
    else:
        own = split.range_of("g", lengths["g"])
        local = _own_groups(operator, (a, b, offs, bias), options, own)
    result = "gmn" if a.ndim == b.ndim else "mn"
    return split.whole(local, result, [lengths[x] for x in result])


def _sides_of_bias(bias: Any, lengths: dict[str, int]) -> str:
    if bias is None:
        return ""
    letters = ("n", "gn", "gmn")[bias.ndim - 1]
    return "".join(
        [x if bias.shape[at] == lengths[x] else _UNSPLIT for at, x in enumerate(letters)]
    )


def _own_groups(
    operator: Any, operands: Sequence[Any], options: tuple[Any, ...], own: tuple[int, int]
) -> Any:
    """Only the device knows where these groups start, so the cut side is rotated to start there.

    What then follows them is past the last offset, and gives zeros.
    """
    (a, b, offs, bias), (first, count) = operands, own
    side, length = (-2, a.shape[0]) if a.ndim == 2 else (-1, b.shape[1])
    bounds = torch.nn.functional.pad(offs.long(), (1, 0))
    faults = {f"offs falls, or passes {length}": (bounds[1:] < bounds[:-1]) | (bounds[1:] > length)}
    start = bounds[first : first + 1]
    offs = checked(bounds[first + 1 : first + 1 + count] - start, faults)
    places = torch.arange(length, device=offs.device)
    there, back = (places + start) % max(length, 1), (places - start) % max(length, 1)
    a, b = (a.index_select(0, there), b) if a.ndim == 2 else (a, b.index_select(1, there))
    if bias is not None and (side == -1 or bias.ndim == 3) and bias.shape[side] != 1:
        bias = bias.index_select(side, there)
    return operator.run((a, b, offs, bias, None), options).index_select(side, back)


# Expert layers. The letters are e for the experts, t for the tokens, and i for the width.

_OF_LAYER = {
    "hidden": "t_",
    "top_k_index": "t_",
    "top_k_weights": "t_",
    "gate_up_bias": "ei",
    "down_bias": "e_",
    "gate_up_a": "e__",
    "gate_up_b": "ei_",
    "down_a": "e_i",
    "down_b": "e__",
}


def _experts(layer: Any, operands: dict[str, Any], options: tuple[Any, ...]) -> DTensor:
    activation, _, transposed = options[:3]
    stacks = {"gate_up": "e_i", "down": "ei_"} if transposed else {"gate_up": "ei_", "down": "e_i"}
    split = _Split(operands, stacks | _OF_LAYER, "eit")
    if not isinstance(activation, str) and set(split.letters) != {_UNSPLIT}:
        raise NotImplementedError(
            "activation is a function, whose own parameters would get only one process's share of "
            "their gradients; name the activation, or replicate the operands"
        )
    local = {name: split.local(name) for name in operands}
    local["down_bias"] = split.once(local["down_bias"], "i")
    if "e" in split.letters:
        experts = operands["gate_up"].shape[0]
        local["top_k_index"] = _own_index(
            local["top_k_index"], split.range_of("e", experts), experts
        )
    if "i" in split.letters:
        out = _by_columns(layer, split, local, options)
    else:
        out = layer.run(tuple(local.values()), options)
    return split.whole(out, "t_", operands["hidden"].shape)


def _own_index(index: Tensor, own: tuple[int, int], experts: int) -> Tensor:
    """Another process's expert becomes no expert. A bad index stays as it is, to be reported."""
    first, count = own
    others = index.masked_fill((index >= 0) & (index <= experts), -1)
    return torch.where((index >= first) & (index < first + count), index - first, others)


def _by_columns(layer: Any, split: _Split, local: dict[str, Any], options: tuple[Any, ...]) -> Any:
    """Where a gate and its partner lie in different processes, the projection is exchanged."""
    gating, transposed = options[1:3]
    columns = split.operands["gate_up"].shape[2 if transposed else 1]
    width = columns if gating == "none" else columns // 2
    processes = 1
    for at, letter in enumerate(split.letters):
        processes *= split.mesh.size(at) if letter == "i" else 1
    if gating == "none" or processes == 1 or (gating == "interleaved" and width % processes == 0):
        return layer.run(tuple(local.values()), options)

    def operands_of(half: Any) -> tuple[Any, ...]:
        return tuple([local[name] for name in half.operand_names])

    own = layer.up.run(operands_of(layer.up), (transposed, options[-1]))
    first, count = split.range_of("i", width)
    pairs, side = ((2, width), 2) if gating == "concatenated" else ((width, 2), 1)
    projected = split.all_columns(own, "i", columns).reshape(own.shape[0], *pairs)
    local["projected"] = projected.narrow(side, first, count).flatten(1)
    return layer.down.run(operands_of(layer.down), options)
