"""An expert layer of Humming's kernels (humming-kernels on PyPI), driven as vLLM drives them."""

import json
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import covey
from bench.harness.results import MissingPeerError

# It takes the hidden states, the chosen experts and their weights.
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]

ELEMENTS = {"e2m1": "float4e2m1", "int4": "uint4"}
SCALES = {
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "float8e4m3",
    torch.float8_e8m0fnu: "float8e8m0",
}
# Of the gate a and the up value b. Humming compiles this without fast math, hence the intrinsics.
SWIGLU = "__fdividef(a * b, 1.0f + __expf(-a))"


def _as_checkpoint(stack: covey.Quantized) -> tuple[dict[str, object], dict[str, Tensor]]:
    """Humming's description of the weights, and its names for their tensors."""
    if stack.element == "e4m3":
        tensors = {"weight": stack.data, "weight_scale_inv": stack.scales}
        return {"quant_method": "fp8", "weight_block_size": stack.block}, tensors
    description: dict[str, object] = {
        "dtype": ELEMENTS[stack.element],
        "scale_dtype": SCALES[stack.scales.dtype],
        "group_size": stack.block[1],
    }
    # Both libraries fill a word from its lowest bits, and store an integer plus 8.
    tensors = {"weight": stack.data.view(torch.int32), "weight_scale": stack.scales}
    if stack.global_scale is not None:
        description["scale_2_type"] = "tensor"
        tensors["weight_scale_2"] = stack.global_scale
    return description, tensors


def _repacked(stack: covey.Quantized, dtype: torch.dtype) -> Any:
    from humming.layer import HummingLayer

    description, tensors = _as_checkpoint(stack)
    experts, outputs, inputs = stack.shape
    with torch.device(stack.device):
        module = HummingLayer(outputs, inputs, description, num_experts=experts, torch_dtype=dtype)
    module.load_from_tensors(tensors)
    module.transform()
    return module


class _Product:
    """A stack's product, with the kernel that Humming's heuristics choose for so many choices."""

    def __init__(self, module: Any, gemm_type: str, choices: int) -> None:
        from humming.tune import get_heuristics_config

        self.config = module.humming_config
        # vLLM passes the table for all sizes. This is its entry, and only one kernel is compiled.
        tuning = get_heuristics_config(self.config, shape_m=choices, gemm_type=gemm_type)
        self.tile_height: int = tuning["block_shape"][0]
        self.run: Callable[..., Tensor] = partial(
            module,
            valid_shape_m=choices,
            compute_config=json.dumps({"gemm_type": gemm_type}),
            tuning_config=json.dumps(tuning),
        )

    def prepared(self, inputs: Tensor, **options: object) -> Tensor:
        from humming.forward import may_process_input

        outputs: Tensor = may_process_input(self.config, inputs, **options)[0]
        return outputs

    def run_on_swiglu(self, gate_up: Tensor, **routing: Tensor) -> Tensor:
        gated = self.prepared(gate_up, activation_type="binary_split", activation_impl=SWIGLU)
        return self.run(gated, **routing)


def _indexed(
    gate_up: _Product, down: _Product, hidden: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    """The products gather their rows. This is vLLM's default."""
    from bench.peers import routing

    heights = gate_up.tile_height, down.tile_height
    first, second = (
        {"sorted_ids": choices, "expert_ids": experts, "num_tokens_padded": length}
        for choices, experts, length in routing.sort_into_tiles(
            index, gate_up.config.num_experts, heights
        )
    )
    inner = gate_up.run(hidden, top_k=index.shape[1], **first)
    return routing.weighted_sum(down.run_on_swiglu(inner, **second), weights)


def _grouped(
    gate_up: _Product, down: _Product, hidden: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    """The tokens are first copied into their experts' order."""
    from bench.peers import routing

    rows, offsets = routing.sort_into_rows(index, gate_up.config.num_experts)
    copies = gate_up.prepared(hidden, layout="scatter", scatter_idx=rows)
    inner = gate_up.run(copies, expert_layout=offsets)
    return routing.weighted_sum(down.run_on_swiglu(inner, expert_layout=offsets), weights, rows)


def layers(
    gate_up: covey.Quantized, down: covey.Quantized, dtype: torch.dtype, choices: int
) -> dict[str, Layer]:
    """Both of Humming's ways, on one repacked copy of the weights. A first call compiles."""
    if not find_spec("humming"):
        raise MissingPeerError("the package humming-kernels is not installed")
    if gate_up.device.type != "cuda":
        raise MissingPeerError("it needs a CUDA GPU")
    first, second = _repacked(gate_up, dtype), _repacked(down, dtype)

    def products(gemm_type: str) -> tuple[_Product, _Product]:
        return _Product(first, gemm_type, choices), _Product(second, gemm_type, choices)

    return {
        "indexed": partial(_indexed, *products("indexed")),
        "grouped": partial(_grouped, *products("grouped_contiguous")),
    }
