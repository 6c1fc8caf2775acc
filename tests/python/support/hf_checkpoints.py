"""Small quantised checkpoints, each beside a plain one of what its own library decodes it to.

A writer takes matrices by name. It gives the tensors that replace them, their decoded values and
the quantization_config.
"""

import json
import shutil
from types import SimpleNamespace

import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.integrations import finegrained_fp8, mxfp4

from hf_checks import build

# Every expert is chosen, so that no rounding can change the routing.
FAMILIES = {
    "Qwen3Moe": {
        "num_experts": 3,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 96,
        "attention_bias": True,
    },
    # Its checkpoint has other names, and more than ten experts to keep in order.
    "Mixtral": {"num_local_experts": 11, "num_experts_per_tok": 11, "intermediate_size": 32},
    "GptOss": {"num_local_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 96},
    "NemotronH": {
        "layers_block_type": ["full_attention", "moe"],
        "num_hidden_layers": 2,
        "n_routed_experts": 3,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "Llama": {},
}
MATRICES = ("_proj.weight", "w1.weight", "w2.weight", "w3.weight", "up_proj", "down_proj")


def write(folder, family, writer, only="", **saving):
    """Makes `quantised` and `decoded` in the folder. `only` is in the quantised matrices' names."""
    torch.manual_seed(0)
    model = build(family, attention="eager", **{"num_hidden_layers": 1} | FAMILIES[family])
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)  # They start as zeros.
    model.bfloat16()
    if family == "NemotronH":
        model.model.layers[1].mixer.gate.float()  # As transformers loads it.
    model.save_pretrained(folder / "decoded", **saving)
    shutil.copytree(folder / "decoded", folder / "quantised")
    plain = tensors_in(folder / "quantised")
    names = [name for name in plain if name.endswith(MATRICES) and only in name]
    # Sizes differ from row to row and column to column, so that a scale out of place shows.
    matrices = {name: plain[name] * _uneven(plain[name]) for name in names}
    stored, decoded, config = writer(matrices)
    others = {name: tensor for name, tensor in plain.items() if name not in names}
    rewrite(folder / "decoded", others | decoded)
    rewrite(folder / "quantised", others | stored, config)
    return folder


def _uneven(matrix):
    rows, columns = (torch.rand(side).add(0.1).bfloat16() for side in matrix.shape[-2:])
    return rows.sort().values[:, None] * columns.sort().values * (0.5 + torch.rand(()).item())


def tensors_in(folder):
    files = folder.glob("*.safetensors")
    return {name: x.clone() for file in files for name, x in load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, tensors, quantization_config=None):
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization_config is not None:
        config = config_in(folder) | {"quantization_config": quantization_config}
        (folder / "config.json").write_text(json.dumps(config))


def _padded(matrix, block):
    rows, columns = (-side % size for side, size in zip(matrix.shape[-2:], block, strict=True))
    return nn.functional.pad(matrix, (0, columns, 0, rows))


def fp8(block, **options):
    """transformers' own conversions. They take whole blocks, so the edges are padded and cut."""
    config = transformers.FineGrainedFP8Config(weight_block_size=block, **options)
    quantizer = SimpleNamespace(quantization_config=config)

    def writer(matrices):
        stored, decoded = {}, {}
        for name, matrix in matrices.items():
            whole = _padded(matrix, block or (1, 1))
            data, scales = finegrained_fp8.Fp8Quantize(quantizer).convert({name: whole}).values()
            decoder = finegrained_fp8.Fp8Dequantize(quantizer)
            inside = tuple(map(slice, matrix.shape))
            decoded[name] = decoder._dequantize_one(data, scales, torch.bfloat16)[inside]
            stored |= {name: data[inside], f"{name}_scale_inv": scales if block else scales[0, 0]}
        return stored, decoded, json.loads(config.to_json_string())

    return writer


def compressed(preset, for_attention=None, **changes):
    """compressed-tensors' own compressor, on a Linear for each matrix, calibrated by extremes."""
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    groups = {"group_0": scheme}
    if for_attention:
        groups["group_1"] = quantization.preset_name_to_scheme(for_attention, ["re:.*self_attn"])

    def writer(matrices):
        model, layers = nn.Module(), {}
        for name, matrix in matrices.items():
            layers[name] = nn.Linear(*matrix.shape[::-1], bias=False, device="meta")
            layers[name].weight = nn.Parameter(matrix)
            model.add_module(name.replace(".", "/"), layers[name])
        config = quantization.QuantizationConfig(config_groups=groups)
        quantization.apply_quantization_config(model, config)
        for layer in layers.values():
            _calibrate(layer)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        stored = {
            name.removesuffix("weight") + leaf: tensor.clone()
            for name, layer in layers.items()
            for leaf, tensor in layer.state_dict().items()
        }
        config = json.loads(json.dumps(compressor.quantization_config.model_dump()))
        config["ignore"] = ["lm_head"]
        compressor.decompress_model(model)
        return stored, {name: layer.weight.data for name, layer in layers.items()}, config

    return writer


@torch.no_grad()
def _calibrate(layer):
    arguments, weight = layer.quantization_scheme.weights, layer.weight
    whole = arguments.strategy == "tensor"
    rows, columns = arguments.block_structure or (
        layer.out_features if whole else 1,
        arguments.group_size or layer.in_features,
    )
    blocks = _padded(weight, (rows, columns)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    for name, parameter in layer.named_parameters():
        if name.startswith("input_") and name.endswith("scale"):
            parameter.uniform_(1, 2)
    divisor = getattr(layer, "weight_global_scale", None)
    if divisor is not None:
        divisor.copy_(generate_gparam(weight.min(), weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, divisor)
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))


def gpt_oss(stacks):
    """transformers encodes MXFP4 only with a kernel from the hub, so compressed-tensors does."""
    stored, decoded = {}, {}
    for name, stack in stacks.items():
        tensors = compressed("MXFP4A16")({"all.weight": stack.mT.flatten(0, 1)})[0]
        experts, _, rows = stack.shape
        blocks = tensors["all.weight_packed"].view(experts, rows, -1, 16)
        scales = tensors["all.weight_scale"].view(experts, rows, -1)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = mxfp4.convert_moe_packed_tensors(blocks, scales)
    return stored, decoded, json.loads(transformers.Mxfp4Config().to_json_string())
