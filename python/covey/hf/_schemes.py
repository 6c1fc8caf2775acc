"""Reads a checkpoint's `quantization_config`: what its weights may be, or why covey refuses it."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from covey._quantized import WHOLE_SIDE, Element


class Scheme(NamedTuple):
    element: Element
    block: tuple[int, int]
    has_global_scale: bool = False
    has_fp8_activations: bool = False  # Dynamic ones, whose scales come from each call's values.


class Method(NamedTuple):
    """A `quant_method`. It names each of a matrix's tensors by a suffix on the matrix's name.

    `schemes_of` gives None where the weights are for transformers to decode.
    """

    schemes_of: Callable[[dict[str, Any]], list[Scheme] | None]
    roles: dict[str, str]


def refuse_checkpoint(cause: str) -> NoReturn:
    raise NotImplementedError(
        f"covey cannot keep this checkpoint's weights packed: {cause}. Load it with another "
        "experts_implementation, or with a quantization_config that has dequantize=True"
    )


def _fp8_schemes(config: dict[str, Any]) -> list[Scheme]:
    rows, columns = config.get("weight_block_size", (128, 128)) or (WHOLE_SIDE, WHOLE_SIDE)
    is_dynamic = config.get("activation_scheme", "dynamic") == "dynamic"
    return [Scheme("e4m3", (rows, columns), has_fp8_activations=is_dynamic)]


def _mxfp4_schemes(_: dict[str, Any]) -> list[Scheme]:
    return [Scheme("e2m1", (1, 32))]


ELEMENTS: dict[tuple[str, int], Element] = {
    ("float", 8): "e4m3",
    ("float", 4): "e2m1",
    ("int", 4): "int4",
}
FORMATS = """
    float-quantized int-quantized mixed-precision mxfp4-pack-quantized mxfp8-quantized
    naive-quantized nvfp4-pack-quantized pack-quantized
""".split()  # noqa: SIM905
WEIGHT_FIELDS = """
    actorder block_structure group_size num_bits observer observer_kwargs scale_dtype strategy
    symmetric type zp_dtype
""".split()  # noqa: SIM905


def _compressed_tensors_schemes(config: dict[str, Any]) -> list[Scheme] | None:
    groups = (config.get("config_groups") or {}).values()
    for name in [config.get("format"), *(group.get("format") for group in groups)]:
        if name is not None and name not in FORMATS:
            refuse_checkpoint(f"it has the format {name}")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        refuse_checkpoint(f"its sparsity_config has the format {sparsity}")
    if config.get("moe_sparsity_config"):
        refuse_checkpoint("it has a moe_sparsity_config")
    for transform in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        # One on the weights has been applied already.
        if not all(use["location"].startswith("weight_") for use in transform["apply"]):
            refuse_checkpoint("its transform_config transforms activations")
    all_weights = [group["weights"] for group in groups if group.get("weights")]
    for weights in all_weights:
        _check_weights(weights)
    if all_weights and not any(_kind_of(weights) in ELEMENTS for weights in all_weights):
        return None
    return [_scheme_of(group) for group in groups if group.get("weights")]


def _kind_of(weights: dict[str, Any]) -> tuple[str, int]:
    return weights.get("type", "int"), weights.get("num_bits", 8)


def _check_weights(weights: dict[str, Any]) -> None:
    """transformers' decoding of experts leaves these out too, so it cannot take over."""
    if not weights.get("symmetric", True):
        refuse_checkpoint("it is asymmetric, with zero points")
    # These two orders leave the columns, and so the groups, where they were.
    if (order := weights.get("actorder")) and order not in ("weight", "static"):
        refuse_checkpoint(f"it has an activation order (actorder={order})")
    for name, value in weights.items():
        if value and name not in WEIGHT_FIELDS:
            refuse_checkpoint(f"its weights have {name}={value}")


def _scheme_of(group: dict[str, Any]) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    kind = _kind_of(weights)
    if kind not in ELEMENTS:
        refuse_checkpoint(f"some of its layers have {kind[1]}-bit {kind[0]} weights")
    strategy: Any = weights.get("strategy")
    blocks: dict[str, Any] = {
        "tensor": (WHOLE_SIDE, WHOLE_SIDE),
        "channel": (1, WHOLE_SIDE),
        "group": (1, weights.get("group_size")),
        "tensor_group": (1, weights.get("group_size")),
        "block": weights.get("block_structure"),
    }
    if strategy not in blocks:
        refuse_checkpoint(f"its weights have the strategy {strategy}")
    rows, columns = blocks[strategy]
    is_dynamic = _kind_of(inputs) == ("float", 8) and inputs.get("dynamic") is True
    return Scheme(ELEMENTS[kind], (rows, columns), strategy == "tensor_group", is_dynamic)


def quantization_fields(config: Any) -> dict[str, Any]:
    """Those of a model's config or of its text config. There are none if it is not quantised."""
    text = config.get_text_config(decoder=True)
    own = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", {})
    return dict(own.to_dict() if hasattr(own, "to_dict") else own or {})


def has_scales_in_attention(config: dict[str, Any]) -> bool:
    """They belong to no matrix, so they are not loaded."""
    groups = (config.get("config_groups") or {}).values()
    return bool(config.get("kv_cache_scheme")) or not all(group.get("weights") for group in groups)


# Roles other than codes, scales and global_divisor are kept only to be saved again.
FP8 = Method(
    _fp8_schemes,
    {"": "codes", "_scale_inv": "scales", "_activation_scale": "input_scale"},
)
METHODS = {
    "fp8": FP8,
    "mxfp8": FP8,
    "mxfp4": Method(_mxfp4_schemes, {"_blocks": "codes", "_scales": "scales"}),
    "compressed-tensors": Method(
        _compressed_tensors_schemes,
        {
            "": "codes",
            "_packed": "codes",
            "_scale": "scales",
            "_global_scale": "global_divisor",
            "_shape": "stored_shape",
        },
    ),
}
# Beside a layer's `weight`, under any method.
ACTIVATION_SCALES = (
    "activation_scale",
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "output_scale",
)
