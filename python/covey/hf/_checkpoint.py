"""Finds a checkpoint's quantised matrices, and puts packed modules in their places in a model.

The checkpoint's own tensors say which layers are quantised. Its config only says how they may be.
"""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from covey._quantized import WHOLE_SIDE, Element, block_length, elements_per_byte
from covey._torch import DTYPES
from covey.hf._packed import Layout, PackedLinear, PackedWeights, Pieces
from covey.hf._schemes import ACTIVATION_SCALES, Method, Scheme, refuse_checkpoint

CONTAINERS: dict[Element, torch.dtype] = {
    "e4m3": torch.float8_e4m3fn,
    "e2m1": torch.uint8,
    "int4": torch.int32,  # Its lowest nibble comes first, so its bytes are covey's.
}
STACKS = ("gate_up_proj", "up_proj", "down_proj")
MEANINGS = {"_zero_point": "zero points", "_g_idx": "an activation order"}


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Matrix(NamedTuple):
    """A matrix or a whole stack in the checkpoint."""

    name: str
    part: int
    names_by_role: dict[str, str]


def pack_model(
    model: PreTrainedModel,
    checkpoint: dict[str, Stored],
    conversions: list[Any],
    method: Method,
    schemes: list[Scheme],
) -> None:
    conversions = copy.deepcopy(conversions)  # They remember what they have matched.
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state = model.state_dict()

    # From here on, a tensor goes by the name under which converters see it.
    originals = {
        rename_source_key(name, renamings, [])[0]: name
        for name in sorted(checkpoint, key=dot_natural_key)
    }
    stored = {key: checkpoint[name] for key, name in originals.items()}

    def place_of(key: str, suffix: str = "") -> tuple[str, str | None]:
        """As the loader does, it drops a renaming that leads out of the model."""
        name, original = key.removesuffix(suffix), originals[key].removesuffix(suffix)
        place = rename_source_key(name, [], converters, model.base_model_prefix, state)
        return (original, None) if place[0] not in state and original in state else place

    siblings = defaultdict(list)
    for name in stored:
        siblings[name.rpartition(".")[0]].append(name)

    matrices: dict[str, dict[str, Matrix]] = defaultdict(dict)
    merged_by: dict[str, WeightConverter] = {}
    for key, (_, dtype) in stored.items():
        if place_of(key)[0] in state and dtype in DTYPES:
            continue
        for suffix in filter(key.endswith, {"", *method.roles}):
            name, (target, pattern) = key.removesuffix(suffix), place_of(key, suffix)
            if target not in state:
                _check_is_spare(model, target)
            elif state[target].is_floating_point() and name not in matrices[target]:
                part = 0
                if pattern is not None:
                    merged_by[target] = by_pattern[pattern]
                    part = by_pattern[pattern].source_patterns.index(pattern)
                roles = dict(_roles(name, siblings[name.rpartition(".")[0]], method))
                matrices[target][name] = Matrix(name, part, roles)

    for target, found in matrices.items():
        _pack(model, target, list(found.values()), merged_by.get(target), stored, method, schemes)


def _check_is_spare(model: PreTrainedModel, name: str) -> None:
    """A model may lack whole layers of a checkpoint, but its experts would be left random."""
    match = re.fullmatch(r"(.*\.experts)\.\d+\..*\.weight", name)
    if match and any(each == match[1] for each, _ in model.named_modules()):
        refuse_checkpoint(f"transformers gives {name} no place among this model's experts")


def _roles(matrix: str, siblings: list[str], method: Method) -> Iterator[tuple[str, str]]:
    is_whole_layer = matrix.endswith(".weight")
    for name in siblings:
        suffix, leaf = name.removeprefix(matrix), name.rpartition(".")[2]
        if suffix in method.roles:
            yield method.roles[suffix], name
        elif is_whole_layer and leaf in ACTIVATION_SCALES:
            yield leaf, name
        elif (is_whole_layer or suffix != name) and not leaf.endswith("bias"):
            meaning = MEANINGS.get(suffix, "a tensor that covey does not know")
            refuse_checkpoint(f"it has {meaning}, {name}")


def _pack(
    model: PreTrainedModel,
    target: str,
    matrices: list[Matrix],
    converter: WeightConverter | None,
    stored: dict[str, Stored],
    method: Method,
    schemes: list[Scheme],
) -> None:
    path, _, leaf = target.rpartition(".")
    module: Any = model.get_submodule(path)
    is_linear = type(module) is nn.Linear and leaf == "weight"
    if not (is_linear or (leaf in STACKS and _runs_covey(module))):
        refuse_checkpoint(
            f"{target} is quantised, and its {type(module).__name__} is neither a plain Linear "
            "nor experts that call covey"
        )
    if any(target in pair for pair in model.all_tied_weights_keys.items()):
        refuse_checkpoint(f"{target} is both quantised and tied")
    *stack, rows, columns = getattr(module, leaf).shape
    parts = _parts_of(target, matrices, converter, stack)
    ending, stems = _endings(leaf, matrices, converter)
    pieces = _pieces_of(matrices, stems, stored)
    if not is_linear and module.is_transposed:
        # Only gpt-oss's form, which splits K into a dimension of blocks, says which side is K.
        if len(pieces["codes"].shape) != 4:
            refuse_checkpoint(f"{target} is quantised and stored transposed")
        rows, columns = columns, rows

    each = (*(stack if converter is None else ()), rows // parts, columns)
    element, block, grid, fitting = _scheme_that_fits(matrices[0].name, each, pieces, schemes)
    in_fp8 = all(
        _takes_fp8_activations(scheme, rows // parts, columns, parts) for scheme in fitting
    )
    width = columns // elements_per_byte(element)
    scale_dtype = pieces["scales"].dtype
    forms = {role: ((len(x.names), *x.shape), x.dtype) for role, x in pieces.items()}
    forms["codes"] = (*stack, rows, width), CONTAINERS["e4m3" if element == "e4m3" else "e2m1"]
    forms["scales"] = (
        (*stack, parts * grid[0], grid[1]),
        torch.float8_e8m0fnu if scale_dtype == torch.uint8 else scale_dtype,
    )
    if "global_divisor" in pieces:
        forms["global_divisor"] = (*stack, parts), torch.float32
    packed = PackedWeights(
        Layout(element, block, parts, pieces, ending, (method, schemes), in_fp8),
        {role: _unallocated(*form) for role, form in forms.items()},
    )
    if is_linear:
        model.set_submodule(path, PackedLinear(module, packed))
    else:
        delattr(module, leaf)
        setattr(module, leaf, packed)


def _unallocated(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _runs_covey(module: Any) -> bool:
    return hasattr(module, "has_gate") and module.config._experts_implementation == "covey"


def _parts_of(
    target: str, matrices: list[Matrix], converter: WeightConverter | None, stack: list[int]
) -> int:
    """How many of the checkpoint's matrices make one of the model's."""
    if converter is None:
        return 1
    parts = len(converter.source_patterns)
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    if not stack or steps != [(MergeModulelist, 0), (Concatenate, 1)][: min(parts, 2)]:
        names = " and ".join(kind.__name__ for kind, _ in steps)
        refuse_checkpoint(f"{target} is quantised, and transformers rearranges it by {names}")
    matrices.sort(key=lambda matrix: (_expert_of(matrix), matrix.part))
    wanted = [(expert, part) for expert in range(stack[0]) for part in range(parts)]
    if [(_expert_of(matrix), matrix.part) for matrix in matrices] != wanted:
        refuse_checkpoint(
            f"{target} needs {len(wanted)} quantised matrices, numbered from 0, and it has "
            f"{len(matrices)}"
        )
    return parts


def _expert_of(matrix: Matrix) -> int:
    return [int(word) for word in matrix.name.split(".") if word.isdigit()][-1]


def _endings(
    leaf: str, matrices: list[Matrix], converter: WeightConverter | None
) -> tuple[str, list[str]]:
    """The weight's name and its matrices' names, less the modules that they start with alike."""
    if converter is None:
        return leaf, [leaf]
    names = [matrix.name for matrix in matrices]
    merged = rename_source_key(names[0], [], [converter])[0]
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", merged))]
    start = max(at for at in starts if all(name.startswith(merged[:at]) for name in names))
    return merged[start:], [name[start:] for name in names]


def _ending_of(role: str, matrix: Matrix, stem: str) -> str:
    """A tensor is named by a suffix on its matrix's name, or lies beside a layer's `weight`."""
    name = matrix.names_by_role[role]
    if name.startswith(matrix.name):
        return stem + name.removeprefix(matrix.name)
    return stem.removesuffix("weight") + role


def _pieces_of(
    matrices: list[Matrix], stems: list[str], stored: dict[str, Stored]
) -> dict[str, Pieces]:
    first = matrices[0]
    forms = {role: stored[name] for role, name in first.names_by_role.items()}
    for matrix in matrices:
        for role in ("codes", "scales"):
            if role not in matrix.names_by_role:
                refuse_checkpoint(f"it has no {role} for {matrix.name}")
        if {role: stored[name] for role, name in matrix.names_by_role.items()} != forms:
            refuse_checkpoint(f"{first.name} and {matrix.name} are not quantised alike")
    return {
        role: Pieces(
            tuple(matrix.names_by_role[role] for matrix in matrices),
            tuple(_ending_of(role, *pair) for pair in zip(matrices, stems, strict=True)),
            *form,
        )
        for role, form in forms.items()
    }


def _scheme_that_fits(
    name: str, shape: tuple[int, ...], pieces: dict[str, Pieces], schemes: list[Scheme]
) -> tuple[Element, tuple[int, int], tuple[int, int], list[Scheme]]:
    """The element, the block, the number of blocks down and across, and the schemes that agree."""
    *stack, rows, columns = shape
    codes, scales, divisor = pieces["codes"], pieces["scales"], pieces.get("global_divisor")
    row_bytes = math.prod(codes.shape[len(stack) + 1 :]) * codes.dtype.itemsize
    fits, fitting = set(), []
    for scheme in schemes:
        element, (height, width), has_global_scale, _ = scheme
        block = block_length(height, rows), block_length(width, columns)
        grid = math.ceil(rows / block[0]), math.ceil(columns / block[1])
        if (
            codes.dtype == CONTAINERS[element]
            and codes.shape[: len(stack) + 1] == (*stack, rows)
            and row_bytes * elements_per_byte(element) == columns
            and _squeezed(scales.shape) == _squeezed((*stack, *grid))
            and (divisor and (_squeezed(divisor.shape), divisor.dtype))
            == ((_squeezed(tuple(stack)), torch.float32) if has_global_scale else None)
        ):
            fits.add((element, block, grid))
            fitting.append(scheme)
    if len(fits) != 1:
        held = ", ".join(f"{role} {list(x.shape)} in {x.dtype}" for role, x in pieces.items())
        refuse_checkpoint(
            f"{name} stands for weights {list(shape)}, and {'more than one' if fits else 'no'} "
            f"scheme in the config fits its {held}"
        )
    return *fits.pop(), fitting


def _takes_fp8_activations(scheme: Scheme, rows: int, columns: int, parts: int) -> bool:
    """`rows` are one part's. A part that ends in a partial block would need smaller blocks."""
    is_by_block = scheme.block == (128, 128) and (parts == 1 or rows % 128 == 0)
    return (
        scheme.has_fp8_activations
        and (scheme.element, scheme.has_global_scale) == ("e4m3", False)
        and (is_by_block or scheme.block in ((1, WHOLE_SIDE), (WHOLE_SIDE, WHOLE_SIDE)))
        and rows % 16 == columns % 16 == 0
    )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]
