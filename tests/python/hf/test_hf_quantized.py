"""Quantised checkpoints under experts_implementation="covey", against their libraries' decoding."""

import copy
import functools
import shutil
import warnings
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import covey
from covey.hf._packed import PackedLinear, PackedWeights
from hf_checkpoints import compressed, config_in, fp8, gpt_oss, rewrite, tensors_in, write
from hf_checks import ENCODER, batch, refused

CASES = {
    "block FP8": ("Qwen3Moe", fp8((32, 16))),
    # Each of gate and up is a block and a half, which their sum would hide.
    "partial blocks": ("Qwen3Moe", fp8((64, 48), scale_fmt="ue8m0")),
    "FP8 in stacks": ("Qwen3Moe", fp8((64, 48)), "", False),
    "FP8 by tensor": ("Mixtral", fp8(None)),
    "FP8 with no gate": ("NemotronH", fp8((16, 16))),
    "FP8 with no experts": ("Llama", fp8((128, 128))),
    "gpt-oss": ("GptOss", gpt_oss, "experts"),
    "one plain stack": ("GptOss", gpt_oss, "down_proj"),
    "INT4": ("Mixtral", compressed("W4A16", group_size=32, actorder="weight")),
    "INT4 and FP8 by row": ("Qwen3Moe", compressed("W4A16", "FP8_DYNAMIC", group_size=32)),
    "static FP8": ("Qwen3Moe", compressed("FP8")),
    "compressed block FP8": ("Qwen3Moe", compressed("FP8_BLOCK", block_structure=[64, 32])),
    "MXFP8": ("Qwen3Moe", compressed("MXFP8A16")),
    "MXFP4": ("Qwen3Moe", compressed("MXFP4A16")),
    "NVFP4": ("Qwen3Moe", compressed("NVFP4")),
}
every_case = pytest.mark.parametrize("case", CASES)
EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"
LINEAR = "model.layers.0.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def make(family, writer, only="", by_expert=True):
        folder = tmp_path_factory.mktemp("checkpoint")
        return write(folder, family, writer, only, save_original_format=by_expert)

    return functools.cache(lambda case: make(*CASES[case]))


@pytest.fixture
def packed(folder_of):
    return lambda case, **options: load(folder_of(case) / "quantised", **options)


def load(folder, experts_implementation="covey", **options):
    covey.hf.register()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation=experts_implementation, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def weights_of(model):
    """Each packed matrix or stack, by the name that it has in a plain model."""
    return {
        name.replace(".packed", ".weight"): module()
        for name, module in model.named_modules()
        if isinstance(module, PackedWeights)
    }


def bytes_of(tensors):
    return {
        name: (x.dtype, x.shape, x.reshape(-1).view(torch.uint8).tolist())
        for name, x in tensors.items()
    }


def outcome(model, names, inputs):
    logits = model(**inputs).logits.float()
    parameters = [model.get_parameter(name) for name in names]
    gradients = torch.autograd.grad(logits.logsumexp(-1).sum(), parameters)
    return {"logits": logits} | dict(zip(names, gradients, strict=True))


def assert_as_close_as_bfloat16(model, folder, device="cpu"):
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    inputs, eager = batch(None, device), load(folder / "decoded", "eager").to(device)
    ours, theirs = outcome(model, names, inputs), outcome(eager, names, inputs)
    for name, exact in outcome(eager.float(), names, inputs).items():
        errors = [(result[name] - exact).norm() for result in (ours, theirs)]
        assert errors[0] <= 2 * errors[1] + torch.finfo(torch.bfloat16).eps * exact.norm(), name


@every_case
def test_weights_stay_packed_and_are_what_their_library_decodes(folder_of, packed, case):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*never call covey")
        model = packed(case)
    stored = tensors_in(folder_of(case) / "quantised")
    held = [*model.state_dict().values()]
    assert sum(x.nbytes for x in held) == sum(x.nbytes for x in stored.values())
    decoded = load(folder_of(case) / "decoded", "eager")
    assert weights_of(model)
    for name, weights in weights_of(model).items():
        values = (weights.mT if "GptOss" in CASES[case] else weights).dequantize(torch.bfloat16)
        # compressed-tensors divides by the global scale, and covey multiplies by its reciprocal.
        rtol = torch.finfo(torch.bfloat16).eps if case == "NVFP4" else 0
        torch.testing.assert_close(values, decoded.get_parameter(name).data, rtol=rtol, atol=0)


@every_case
def test_logits_and_gradients(folder_of, packed, device, case):
    model = packed(case, device_map=device)
    with (
        mock.patch.object(covey, "gemm", wraps=covey.gemm) as gemm,
        mock.patch.object(covey, "experts", wraps=covey.experts) as experts,
    ):
        assert_as_close_as_bfloat16(model, folder_of(case), device)
    assert gemm.call_count == sum(isinstance(x, PackedLinear) for x in model.modules())
    assert experts.call_count == ("Llama" not in CASES[case])
    assert all(isinstance(call.args[4], covey.Quantized) for call in experts.call_args_list)


@every_case
def test_saving_gives_the_checkpoint_back(folder_of, packed, case, tmp_path):
    model, source = packed(case), folder_of(case) / "quantised"
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert bytes_of(tensors_in(tmp_path)) == bytes_of(tensors_in(source))
    assert config_in(tmp_path)["quantization_config"] == config_in(source)["quantization_config"]
    assert bytes_of(load(tmp_path).state_dict()) == bytes_of(model.state_dict())


@pytest.mark.parametrize("case", ["block FP8", "gpt-oss", "INT4"])
def test_no_stack_is_expanded_while_it_loads_or_runs(packed, case, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            out = operator(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and not out.is_meta and out.dtype in wide:
                self.size = max(self.size, out.numel())
            return out

    wide = (torch.float32, torch.bfloat16, torch.float16)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees only its own thread.
    with Largest() as largest:
        model = packed(case)
        model(torch.tensor([[3]])).logits.sum().backward()
    assert largest.size == model.lm_head.weight.numel()
    assert all(x.shape.numel() > largest.size for x in weights_of(model).values() if x.ndim == 3)


@pytest.mark.parametrize("case", ["partial blocks", "gpt-oss", "NVFP4"])
def test_moves_casts_and_copies_keep_the_packed_bytes(folder_of, packed, device, case, tmp_path):
    def frozen(model):
        return bytes_of({name: x for name, x in model.named_parameters() if not x.requires_grad})

    model = packed(case)
    before = frozen(model)
    model.to(device, torch.float16).to(torch.float32)
    torch.save(model, tmp_path / "model")
    for copied in (model, copy.deepcopy(model), torch.load(tmp_path / "model", weights_only=False)):
        assert frozen(copied) == before
    assert model(**batch(None, device)).logits.dtype == torch.float32
    assert_as_close_as_bfloat16(model, folder_of(case), device)
    with pytest.raises(ValueError, match="not supported for quantized model"):
        model.half()
    with pytest.raises(TypeError, match=r"packed weights cannot be cast to torch\.float16"):
        model.type(torch.float16)
    assert frozen(model) == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("case", ["block FP8", "gpt-oss"])
def test_other_dtypes_and_autocast(folder_of, packed, device, case, dtype):
    model = packed(case, dtype=dtype, device_map=device)
    assert model.dtype == dtype
    assert bytes_of({name: x.scales for name, x in weights_of(model).items()}) == bytes_of(
        {name: x.scales for name, x in weights_of(packed(case)).items()}
    )
    if dtype == torch.float32:
        model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
    assert_as_close_as_bfloat16(model, folder_of(case), device)


def test_a_state_dict_loads_into_a_model_that_has_run(packed):
    model, other, inputs = packed("NVFP4"), packed("NVFP4"), batch(None)
    for name, parameter in other.named_parameters():
        if name.endswith("global_divisor"):
            parameter.mul_(2)
    logits = model(**inputs).logits
    assert not other(**inputs).logits.equal(logits)
    other.load_state_dict(model.state_dict())
    assert other(**inputs).logits.equal(logits)


def test_an_adapter_trains_below_the_frozen_layers(packed, device):
    model = packed("INT4", device_map=device).requires_grad_(False).train()
    model.gradient_checkpointing_enable()
    layer, inputs = model.model.layers[0].self_attn.v_proj, batch(None, device)
    adapter = torch.nn.Linear(layer.in_features, layer.out_features, device=device)
    layer.register_forward_hook(lambda _, x, y: y + adapter(x[0].float()).to(y.dtype))
    optimizer, losses = torch.optim.Adam(adapter.parameters(), lr=0.03), []
    for _ in range(5):
        losses.append(model(**inputs, labels=inputs["input_ids"]).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.2


@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("case", ["partial blocks", "NVFP4"])
def test_it_compiles_as_one_graph(packed, case):
    model, inputs = packed(case), batch(None) | {"use_cache": False}
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert compiled(**inputs).logits.equal(model(**inputs).logits)


def test_generation_and_offloading(packed, tmp_path):
    options = batch("left") | {"max_new_tokens": 2}
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    offloaded = packed(
        "NVFP4", device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path
    )
    assert offloaded.generate(**options).equal(packed("NVFP4").generate(**options))
    with refused("while it is offloaded"):
        offloaded.save_pretrained(tmp_path / "saved")


def test_a_base_model_loads_from_a_checkpoint_with_a_head(folder_of, packed):
    inputs, folder = batch(None), folder_of("INT4") / "quantised"
    whole = packed("INT4").model(**inputs).last_hidden_state
    base = transformers.AutoModel.from_pretrained(folder, experts_implementation="covey")
    assert base(**inputs).last_hidden_state.equal(whole)


def test_a_packed_layer_s_weight_has_a_shape_but_no_values(packed):
    weight = packed("block FP8").to(torch.float16).model.layers[0].self_attn.k_proj.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((32, 64), torch.float16, "cpu")
    with refused("weights are packed for covey"):
        weight.float()


def rearrange(model):
    """Moves every packed module, and leaves two layers that differ."""
    layers = model.model.layers
    layers.extend([copy.deepcopy(layers[0]), copy.deepcopy(layers[0])])
    del layers[0]
    for name, parameter in layers[0].named_parameters():
        if name.endswith("codes"):
            parameter.view(torch.uint8).bitwise_xor_(0x80)
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp
    attention = layers[1].self_attn
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj
    model.config.num_hidden_layers = 2
    if getattr(model.config, "layer_types", None):
        model.config.layer_types *= 2


@pytest.mark.parametrize("case", ["FP8 in stacks", "gpt-oss", "INT4", "NVFP4"])
def test_modules_are_saved_under_their_present_names(packed, case, tmp_path):
    model = packed(case)
    rearrange(model)
    model.save_pretrained(tmp_path / "whole")
    assert bytes_of(load(tmp_path / "whole").state_dict()) == bytes_of(model.state_dict())
    model.model.save_pretrained(tmp_path / "base")
    base = transformers.AutoModel.from_pretrained(tmp_path / "base", experts_implementation="covey")
    assert bytes_of(base.state_dict()) == bytes_of(model.model.state_dict())


def test_the_given_state_dict_is_the_one_saved(packed, tmp_path):
    model = packed("NVFP4")
    state = {
        name: 2 * x if name.endswith(("global_divisor", "norm.weight")) else x
        for name, x in model.state_dict().items()
    }
    before = bytes_of(state)
    model.save_pretrained(tmp_path, state_dict=state)
    assert bytes_of(load(tmp_path).state_dict()) == before != bytes_of(model.state_dict())
    assert model.hf_quantizer.is_trainable


def test_what_would_not_load_again_is_refused_before_any_file_is_written(
    folder_of, packed, tmp_path
):
    model, folder = packed("FP8 with no gate"), tmp_path / "saved"
    with refused(r"has cast their codes to torch\.float16"):
        model.save_pretrained(folder, True, {k: x.half() for k, x in model.state_dict().items()})
    with refused("distributed_checkpoint"):
        model.save_pretrained(folder, distributed_checkpoint=True)
    for other in (load(folder_of("block FP8") / "decoded"), packed("block FP8")):
        other.model.layers[0].self_attn.o_proj = model.model.layers[0].mixer.o_proj
        with refused("o_proj.*lacks the quantization_config"):
            other.save_pretrained(folder)
    experts = model.model.layers[1].mixer.experts
    experts.up_proj, experts.down_proj = experts.down_proj, experts.up_proj
    with refused("down_proj: .* only as up_proj"):
        model.save_pretrained(folder)
    assert not folder.exists()


def test_packed_weights_cannot_be_assigned_but_can_be_replaced(packed, tmp_path):
    model, inputs = packed("block FP8"), batch(None)
    attention, experts = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts
    layer, stack, logits = attention.o_proj, experts.down_proj, model(**inputs).logits
    matrix, matrices = (
        torch.nn.Parameter(-x().dequantize(torch.bfloat16)) for x in (layer.packed, stack)
    )
    for place in [
        (layer, "weight", matrix),
        (layer.weight, "data", matrix),
        (stack, "data", matrices),
    ]:
        with refused("cannot be assigned"):
            setattr(*place)
    with pytest.raises(AttributeError, match="data"):
        stack.data.copy_(matrices)
    assert model(**inputs).logits.equal(logits)

    plain = torch.nn.Linear(layer.in_features, layer.out_features, dtype=torch.bfloat16)
    for place in [(attention, "o_proj", plain), (experts, "down_proj", matrices)]:
        setattr(*place)
        before, logits = logits, model(**inputs).logits
        assert not logits.equal(before)
    model.save_pretrained(tmp_path)
    assert load(tmp_path)(**inputs).logits.equal(logits)


@pytest.mark.parametrize("case", ["block FP8", "NVFP4"])
def test_packed_weights_stay_frozen_with_a_warning(packed, case, tmp_path):
    def trained(model):
        return [name for name, x in model.named_parameters() if x.requires_grad]

    model = packed(case)
    names, layer = trained(model), model.model.layers[0]
    torch.save(model, tmp_path / "model")
    unpickled = torch.load(tmp_path / "model", weights_only=False)
    for each in (model, copy.deepcopy(model).to("meta"), unpickled):
        with pytest.warns(UserWarning, match="stay frozen"):
            each.requires_grad_(False).requires_grad_(True)
        assert trained(each) == names
    linear, stack = layer.self_attn.o_proj, layer.mlp.experts.down_proj
    for weights in (linear.weight, linear.packed.scales, stack):
        with pytest.warns(UserWarning, match="stay frozen"):
            weights.requires_grad_()
        with pytest.warns(UserWarning, match="stay frozen"):
            weights.requires_grad = True
    model(**batch(None)).logits.sum().backward()
    assert [name for name, x in model.named_parameters() if x.grad is not None] == names


def test_packed_experts_keep_covey(packed):
    model, inputs = packed("gpt-oss"), batch(None)
    logits = model(**inputs).logits
    with refused("only covey can run these packed experts"):
        model.set_experts_implementation("eager")
    assert model(**inputs).logits.equal(logits)


@pytest.mark.parametrize(
    ("case", "kind"),
    [("block FP8", transformers.FineGrainedFP8Config), ("gpt-oss", transformers.Mxfp4Config)],
)
def test_transformers_still_dequantises_on_request(folder_of, packed, case, kind):
    model = packed(case, quantization_config=kind(dequantize=True))
    decoded = load(folder_of(case) / "decoded")
    assert bytes_of(model.state_dict()) == bytes_of(decoded.state_dict())


def test_other_implementations_get_transformers_own_quantiser(packed):
    model = packed("INT4", experts_implementation="eager", attn_implementation="covey")
    assert type(model.hf_quantizer).__name__ == "CompressedTensorsHfQuantizer"
    assert not weights_of(model)


@pytest.mark.parametrize("preset", ["W8A16", "W3A16"])
def test_covey_runs_the_experts_that_transformers_decodes_from_other_widths(preset, tmp_path):
    write(tmp_path, "Qwen3Moe", compressed(preset, group_size=32))
    model, decoded, inputs = load(tmp_path / "quantised"), load(tmp_path / "decoded"), batch(None)
    with mock.patch.object(covey, "experts", wraps=covey.experts) as experts:
        assert model(**inputs).logits.equal(decoded(**inputs).logits)
    assert experts.call_count == 2


def test_a_config_whose_decoder_is_no_config_loads_without_covey(tmp_path):
    covey.hf.register()
    config = transformers.BertConfig(**ENCODER, decoder="linear")
    transformers.BertModel(config).save_pretrained(tmp_path)
    assert transformers.BertModel.from_pretrained(tmp_path).config.decoder == "linear"


@pytest.mark.parametrize("case", ["block FP8", "gpt-oss", "INT4"])
def test_a_renaming_that_leads_out_of_the_model_is_dropped(packed, case):
    renamed = packed(case, key_mapping={"o_proj": "out_proj", r"experts\.down": "last"})
    assert bytes_of(renamed.state_dict()) == bytes_of(packed(case).state_dict())


def test_a_float32_layer_keeps_all_of_its_bias(packed, device):
    model = packed("block FP8", dtype=torch.float32, device_map=device)
    layer = model.model.layers[0].self_attn.k_proj
    torch.nn.init.normal_(layer.bias)
    assert layer(torch.zeros(layer.in_features, device=device)).equal(layer.bias)


@pytest.fixture
def altered(folder_of, tmp_path):
    """Loads a copy, after a function has changed its tensors or its quantization_config."""

    def alter_and_load(case, alter):
        shutil.copytree(folder_of(case) / "quantised", tmp_path, dirs_exist_ok=True)
        tensors, config = tensors_in(tmp_path), config_in(tmp_path)["quantization_config"]
        alter(tensors, config)
        rewrite(tmp_path, tensors, config)
        return load(tmp_path)

    return alter_and_load


@pytest.mark.parametrize(
    ("presets", "cause"),
    [(["W4A16_ASYM"], "zero points"), (["W8A16", "FP8"], "some of its layers have 8-bit int")],
)
def test_a_scheme_that_covey_lacks_is_refused(presets, cause, tmp_path):
    write(tmp_path, "Qwen3Moe", compressed(*presets, group_size=32))
    with refused(cause):
        load(tmp_path / "quantised")


ROTATION = {"config_groups": {"u": {"apply": [{"location": "input", "targets": ["Linear"]}]}}}


@pytest.mark.parametrize(
    ("of_config", "of_weights", "cause"),
    [
        ({}, {"actorder": "group"}, r"an activation order \(actorder=group\)"),
        ({}, {"actorder": True}, "an activation order"),
        ({}, {"actorder": "group", "num_bits": 8}, "an activation order"),
        ({}, {"dynamic": True}, "dynamic=True"),
        ({}, {"novelty": 3}, "novelty=3"),
        ({}, {"strategy": "attn_head"}, "the strategy attn_head"),
        ({}, {"group_size": 16}, r"no scheme in the config fits its .*scales \[\d+, 2\]"),
        ({}, {"strategy": "tensor_group"}, "no scheme in the config fits"),
        ({}, {"type": "float"}, "no scheme in the config fits"),
        ({"format": "marlin-24"}, {}, "the format marlin-24"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        ({"moe_sparsity_config": {"method": "prune"}}, {}, "moe_sparsity_config"),
        ({"transform_config": ROTATION}, {}, "transforms activations"),
    ],
)
def test_a_config_that_covey_cannot_honour_is_refused(altered, of_config, of_weights, cause):
    def alter(_, config):
        config |= of_config
        config["config_groups"]["group_0"]["weights"] |= of_weights

    with refused(cause):
        altered("INT4", alter)


def without(*names):
    return lambda tensors, _: [tensors.pop(name) for name in names]


def changed(name, change):
    return lambda tensors, _: tensors.update({name: change(tensors)})


FAULTS = {
    "zero points, .*weight_zero_point": changed(f"{EXPERT}_zero_point", lambda _: torch.ones(1)),
    "an activation order, .*weight_g_idx": changed(f"{LINEAR}_g_idx", lambda _: torch.arange(64)),
    "does not know, .*weight_offset": changed(f"{LINEAR}_offset", lambda _: torch.ones(1)),
    "no scales for .*o_proj": without(f"{LINEAR}_scale_inv"),
    "no scales for .*1.up_proj": without(f"{EXPERT}_scale_inv"),
    "no codes for .*o_proj": without(LINEAR),
    "needs 6 quantised matrices.* has 5": without(EXPERT, f"{EXPERT}_scale_inv"),
    "not quantised alike": changed(EXPERT, lambda tensors: tensors[EXPERT].bfloat16()),
    "fits its codes .*float8_e5m2": changed(LINEAR, lambda x: x[LINEAR].to(torch.float8_e5m2)),
    r"fits its .*scales \[4, 2\]": changed(f"{LINEAR}_scale_inv", lambda _: torch.ones(4, 2)),
    "its Embedding is neither": changed(
        "model.embed_tokens.weight_scale_inv", lambda _: torch.ones(4, 4)
    ),
    "no place among this model's experts": changed(
        EXPERT.replace("up_proj", "w3"), lambda tensors: tensors[EXPERT].clone()
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_tensors_that_covey_cannot_honour_are_refused(altered, cause):
    with refused(cause):
        altered("block FP8", FAULTS[cause])


def test_a_quantised_cache_is_ignored_but_cannot_be_saved(altered, tmp_path):
    scheme = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    model = altered("INT4", lambda _, config: config.update(kv_cache_scheme=scheme))
    with refused("kv_cache_scheme"):
        model.save_pretrained(tmp_path / "saved")
