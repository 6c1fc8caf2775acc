"""Builds an architecture small, from its default config, with weights that make attention count."""

import copy
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from .settings import AFTERWARDS, SETTINGS

MOST_PARAMETERS = 50_000_000
VOCABULARY = 320
MOST_LAYERS = 4
# The heads to try, best first. A model that generates is compared in generation too.
HEADS = (
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "TEXT_TO_WAVEFORM",
    "CAUSAL_LM",
)

WIDTH = re.compile(r"(hidden_size|d_model|n_embd|embed_dim|hidden_dim|dim)")
HEAD_COUNT = re.compile(r"(\w+_)?(attention_heads|num_heads|n_heads?)")
KV_HEAD_COUNT = re.compile(r"\w*(key_value_heads|kv_heads|kv_n_heads)")
LAYER_COUNT = re.compile(r"(\w+_)?(layers|n_layer|depth|num_blocks)(_\w+coder)?")
ANY_WIDTH = re.compile(r"\w*(hidden|d_model|embd|embed|dim|channels|width|features|lora_rank)\w*")
INNER_WIDTH = re.compile(r"\w*(intermediate|ffn|d_ff|mlp_dim|feed_?forward|n_inner|dff)\w*")
NO_WIDTH = re.compile(r"\w*(head_dim|mel_|position|layers|vocab|_id$|num_)\w*")
EXPERT_COUNT = re.compile(r"(\w*num_(local_)?experts|n_routed_experts)")
TOKEN = re.compile(r"\w*(token_ids?|token_index|token_indices|_idx|_index)")
CAPS = {
    r"num_experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|top_k_experts|num_selected_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window(_size)?|attention_chunk_size": 7,
    r"local_attention": 6,
    r"(mamba_)?chunk_size|num_queries|index_topk": 8,
    r"mamba_d_state|(ssm_)?state_size|linear_\w*head_dim": 16,
    r"linear_num_\w*heads|index_n_heads": 2,
    r"mm_tokens_per_image": 4,
    r"num_query_tokens|resampler_n_latents": 4,
    r"max_source_positions": 32,
    r"max_position_embeddings": 2048,
}
# For defaults that are None.
MISSING = {
    "vocab_size": VOCABULARY,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "pad_token_id": 0,
}


def names() -> list[str]:
    return sorted({name for mapping in _mappings().values() for name in mapping})


def _mappings() -> dict[str, Any]:
    found = vars(modeling_auto).items()
    return {name: x for name, x in found if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)}


def classes_of(name: str) -> list[type[PreTrainedModel]]:
    """The first that generates, and then the base model, or else any."""
    mappings = _mappings()
    is_encoder = name in mappings["MODEL_FOR_MASKED_LM_MAPPING_NAMES"]
    heads = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in (HEADS[:-1] if is_encoder else HEADS)]
    found = []
    for keys in (heads, ["MODEL_MAPPING_NAMES", *mappings]):
        found += [mappings[key][name] for key in keys if name in mappings[key]][:1]
    unique = dict.fromkeys(each if isinstance(each, str) else each[0] for each in found)
    return [getattr(transformers, each) for each in unique]


def configs_of(name: str) -> Iterator[PreTrainedConfig]:
    """One that is narrow, and then one that keeps the widths, for models that tie them together."""
    for narrow in (True, False):
        config = AutoConfig.for_model(name, **copy.deepcopy(SETTINGS.get(name, {})))
        parts = list(parts_of(config))
        widths: dict[int, int] = {}
        tokens: dict[int, int] = {}
        for part in parts if narrow else ():
            _narrow_heads(part, widths)
        for part in parts:
            _drop_layers(part)
            for key, value in list(vars(part).items()):
                vars(part)[key] = _smaller(key, value, widths if narrow else None, tokens)
            _shrink_images(part)
        _complete(config)
        for path, value in AFTERWARDS.get(name, {}).items():
            *owners, key = path.split(".")
            setattr(functools.reduce(getattr, owners, config), key, copy.deepcopy(value))
        yield config


def _complete(config: PreTrainedConfig) -> None:
    """Many defaults lack a value, or join a tower to a text model of another width."""
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    for fields in map(vars, parts_of(config)):
        heads = fields.get("num_attention_heads")
        if fields.get("num_key_value_heads", 0) is None:
            fields["num_key_value_heads"] = heads
        if fields.get("head_dim", 0) is None and heads:
            fields["head_dim"] = fields["hidden_size"] // heads
    vision, text = (getattr(config, f"{part}_config", None) for part in ("vision", "text"))
    if vision is not None and text is not None and hasattr(text, "hidden_size"):
        if hasattr(vision, "out_hidden_size"):
            vision.out_hidden_size = text.hidden_size
        elif {"embed_dim", "hidden_size"} <= vars(vision).keys():
            vision.hidden_size = text.hidden_size


def parts_of(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from parts_of(value)


def _counts(config: PreTrainedConfig, pattern: re.Pattern[str]) -> dict[str, int]:
    return {k: x for k, x in vars(config).items() if type(x) is int and pattern.fullmatch(k)}


def _narrow_heads(config: PreTrainedConfig, widths: dict[int, int]) -> None:
    """Heads keep their width, on which rotary embeddings and much else depend."""
    heads, kv_heads = _counts(config, HEAD_COUNT), _counts(config, KV_HEAD_COUNT)
    heads = {key: count for key, count in heads.items() if not key.startswith(("mamba", "linear"))}
    if not heads:
        return
    before = heads.get("num_attention_heads", next(iter(heads.values())))
    after = min(before, 4 if any(1 < count < before for count in kv_heads.values()) else 2)
    vars(config).update({key: min(count, after) for key, count in heads.items()})
    vars(config).update({key: min(count, 2) for key, count in kv_heads.items()})
    for width in _counts(config, WIDTH).values():
        if width > 64:
            widths.setdefault(width, width // before * after if width % before == 0 else 128)


def _drop_layers(config: PreTrainedConfig) -> None:
    """Keeps the first layer of each kind."""
    fields = vars(config)
    if fields.get("_out_indices") and "num_hidden_layers" in fields and "depths" not in fields:
        count = fields["num_hidden_layers"] = max(len(fields["_out_indices"]), 2)  # A backbone.
        fields["stage_names"] = fields["stage_names"][: count + 1]
        fields["_out_indices"] = list(range(count + 1))[-len(fields["_out_indices"]) :]
        fields["_out_features"] = [fields["stage_names"][i] for i in fields["_out_indices"]]
        return
    for key, count in _counts(config, LAYER_COUNT).items():
        if count <= 2:
            continue
        lists = {k: x for k, x in fields.items() if isinstance(x, list | tuple) and len(x) == count}
        lists = lists if count > MOST_LAYERS or "layer_types" in lists else {}
        kinds = [repr([each[i] for each in lists.values()]) for i in range(count)]
        kept = sorted({0, 1, *(kinds.index(kind) for kind in kinds)})[:MOST_LAYERS]
        fields[key] = len(kept)
        fields.update({k: type(x)(x[i] for i in kept) for k, x in lists.items()})
    for key, value in fields.items():
        if re.search(r"^[a-z]\w*_(indexes|indices|layers|layer_ids|(?<!per_)layer)$|^depths$", key):
            if isinstance(value, list | tuple) and all(type(x) is int for x in value):
                fields[key] = type(value)(min(max(x, -2), 1 + (key == "depths")) for x in value)
            elif type(value) is int and key.endswith("feature_layer"):
                fields[key] = min(max(value, -2), 1)


def _smaller(key: str, value: Any, widths: dict[int, int] | None, tokens: dict[int, int]) -> Any:
    if isinstance(value, list | tuple) and (TOKEN.fullmatch(key) or INNER_WIDTH.fullmatch(key)):
        return type(value)(_smaller(key, each, widths, tokens) for each in value)
    if value is None:
        return MISSING.get(key)
    if type(value) is not int:
        return value
    if "vocab_size" in key:
        return min(value, VOCABULARY)
    if TOKEN.fullmatch(key) and value >= VOCABULARY - 40:
        return tokens.setdefault(value, VOCABULARY - 1 - len(tokens))
    if EXPERT_COUNT.fullmatch(key):
        return min(value, 4)
    for pattern, cap in CAPS.items():
        if re.fullmatch(pattern, key):
            return min(value, cap)
    if NO_WIDTH.fullmatch(key):
        return value
    if INNER_WIDTH.fullmatch(key):
        return min(value, 64)
    if widths is not None and ANY_WIDTH.fullmatch(key):
        return widths.get(value, value if value <= 256 or "channels" in key else 128)
    return value


def _shrink_images(config: PreTrainedConfig) -> None:
    fields = vars(config)
    patch, size = fields.get("patch_size"), fields.get("image_size")
    if type(patch) is int and type(size) is int and patch > 7:
        fields["image_size"] = min(size, 4 * patch)


def build(
    kind: type[PreTrainedModel], config: PreTrainedConfig, attention: str | None
) -> PreTrainedModel:
    options = {"attn_implementation": attention, "experts_implementation": "eager"}
    torch.manual_seed(0)
    model: PreTrainedModel = kind._from_config(copy.deepcopy(config), **options)  # type: ignore[no-untyped-call]
    return model.float().eval()  # type: ignore[no-untyped-call, no-any-return]


def eager_model(kind: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        size = build(kind, config, "eager").num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"it still has {size // 10**6} million parameters")
    model = build(kind, config, "eager")
    with torch.no_grad():
        for weight in model.parameters():
            _redraw(weight)
        for name, buffer in model.named_buffers():
            if name.endswith("embed_sum"):  # A codebook, which starts as zeros.
                buffer.normal_()
    return model


def _redraw(weight: torch.Tensor) -> None:
    """With the usual weights, attention is nearly uniform, and many gates start shut."""
    if not weight.is_floating_point() or weight.numel() == 0:
        return
    if weight.ndim > 1:
        inputs = weight.shape[-1] if weight.ndim == 2 else max(weight[0].numel(), 1)
        weight.normal_(0, min(inputs, 1024) ** -0.5)
    elif not 0.05 < float(weight.abs().max()) < 1e4:
        weight.normal_(0, 0.3)
