"""Guesses a model's inputs from its signature and config. Its eager code judges the guesses."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .small import parts_of

Inputs = dict[str, Any]
# The second of two rows ends in padding, which is shorter than any window: eager code gives a
# query that sees no key the mean of all values, where covey gives zeros.
TOKENS, SHORT = 13, 10
MEDIA = {
    "pixel_values": "images",
    "pixel_values_videos": "video",
    "flattened_patches": "images",
    "grid_thw": "images",
    "input_features": "audio",
    "input_values": "audio",
    "past_values": "series",
    "input_ids": "text",
}


def describe(inputs: Inputs) -> str:
    return ", ".join(sorted({word for name, word in MEDIA.items() if name in inputs})) or "other"


def guesses(model: Any) -> Iterator[Inputs]:
    """The richest come first."""
    takes = inspect.signature(model.forward).parameters
    text = _text(model, takes)
    decoder = {}
    if "decoder_input_ids" in takes:
        decoder["decoder_input_ids"] = torch.randint(4, 24, (2, 7))
    if own := _own_kind(model):
        yield own
    for media in _media(model, takes):
        media = {name: x for name, x in (media | _companions()).items() if name in takes}
        if text and (mixed := _with_placeholders(model, text, media, takes)):
            yield mixed | decoder
        if text:
            yield media | text | decoder
        yield media | decoder
    if text:
        yield text | decoder


def _companions() -> Inputs:
    """Some models need one of these beside an image or a series."""
    return {
        "qformer_input_ids": torch.randint(4, 24, (2, TOKENS)),
        "qformer_attention_mask": _padding(TOKENS, SHORT),
        "freq": torch.zeros(2, 1, dtype=torch.int64),
    }


def _own_kind(model: Any) -> Inputs | None:
    config, padding = model.config, _padding(TOKENS, SHORT)

    def states(width: int, length: int = TOKENS) -> Tensor:
        return torch.randn(2, length, width)

    match config.model_type:
        case "blip_2_qformer":
            return {
                "query_embeds": states(config.hidden_size, 4),
                "encoder_hidden_states": states(config.encoder_hidden_size),
                "encoder_attention_mask": padding,
            }
        case "decision_transformer":
            return {
                "states": states(config.state_dim),
                "actions": states(config.act_dim),
                "returns_to_go": states(1),
                "timesteps": torch.arange(TOKENS).repeat(2, 1),
                "attention_mask": padding,
            }
        case "dia":
            text = {"input_ids": torch.randint(4, 24, (2, TOKENS)), "attention_mask": padding}
            return text | {"decoder_input_ids": torch.randint(4, 24, (2, 7, 1))}
        case "idefics":
            size = config.vision_config.image_size
            return {
                "input_ids": torch.randint(4, 24, (2, TOKENS)),
                "attention_mask": padding,
                "pixel_values": torch.randn(2, 1, 3, size, size),
                "image_attention_mask": padding[:, :, None],
            }
        case "kosmos-2":
            count, size = config.latent_query_num, config.vision_config.image_size
            return {
                "input_ids": torch.randint(4, 24, (2, TOKENS + count)),
                "attention_mask": _padding(TOKENS + count, SHORT + count),
                "pixel_values": torch.randn(2, 3, size, size),
                "image_embeds_position_mask": (torch.arange(TOKENS + count) < count).repeat(2, 1),
            }
        case "gemma4_audio":
            frames = states(config.subsampling_conv_channels[0], 64)
            return {"input_features": frames, "attention_mask": _padding(64, 40).bool()}
        case "gemma4_vision":
            places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(2, 1, 1)
            places[1, 18:] = -1
            patches = states(3 * config.patch_size**2, 36)
            return {"pixel_values": patches, "pixel_position_ids": places}
        case "kyutai_speech_to_text":
            tokens = torch.randint(4, 24, (2, TOKENS, 1 + config.num_codebooks))
            return {"input_ids": tokens, "attention_mask": padding}
        case "lightglue":
            return {"pixel_values": torch.rand(2, 2, 3, 32, 32)}
        case "muse_glimmer_assistant":
            width = config.hidden_size
            context = states(width * len(config.target_layer_ids))
            return {"noise_embeds": states(width, 4), "context_hidden_states": context}
        case "timesfm":
            series = {"past_values": torch.randn(2, 128), "freq": _companions()["freq"]}
            return series | {"past_values_padding": torch.zeros(2, 128)}
    return None


def _setting(model: Any, *names: str, default: Any = None, word: str = "") -> Any:
    """The first of these in the config or in a part of it. Parts with the word come first."""
    parts = sorted(parts_of(model.config), key=lambda x: word not in type(x).__name__.lower())
    values = (getattr(part, name, None) for part in parts for name in names)
    return next((value for value in values if value is not None), default)


def _padding(length: int, short: int) -> Tensor:
    return (torch.arange(length) < torch.tensor([[length], [short]])).long()


def _text(model: Any, takes: Any) -> Inputs:
    if "input_ids" not in takes:
        return {}
    text = {"input_ids": torch.randint(4, 24, (2, TOKENS))}
    if "attention_mask" in takes:
        text["attention_mask"] = _padding(TOKENS, SHORT)
    if "bbox" in takes:
        text["bbox"] = torch.randint(100, (2, TOKENS, 4)).sort().values
    return text


def _media(model: Any, takes: Any) -> Iterator[Inputs]:
    if takes.keys() & {"pixel_values", "pixel_values_videos", "grid_thw"}:
        yield from _images(model, takes)
    if "flattened_patches" in takes:
        patches = torch.randn(2, TOKENS, 2 + _setting(model, "patch_embed_hidden_size"))
        patches[:, :, :2] = torch.randint(4, (2, TOKENS, 2))
        yield {"flattened_patches": patches, "attention_mask": _padding(TOKENS, SHORT)}
    if "input_features" in takes:
        yield from _spectrograms(model)
    if "input_values" in takes:
        padding = _padding(4000, 2500)
        yield {"input_values": torch.randn(2, 4000), "attention_mask": padding}
        yield {"input_values": torch.randn(2, 1, 8000)}
        shape = _setting(model, "max_length", default=8), _setting(model, "num_mel_bins", default=8)
        yield {"input_values": torch.randn(2, *shape)}
    if "past_values" in takes:
        yield from _series(model)


def _images(model: Any, takes: Any) -> Iterator[Inputs]:
    def side(value: Any) -> list[int]:
        return [value] * 2 if isinstance(value, int) else list(value)[-2:]

    channels = _setting(model, "num_channels", "in_channels", default=3, word="vision")
    channels = channels if isinstance(channels, int) else 3
    patch = side(_setting(model, "patch_size", default=16, word="vision"))[0]
    size = side(_setting(model, "image_size", "img_size", default=64, word="vision"))
    frames = _setting(model, "num_frames", "frames_per_clip", default=2)
    if takes.keys() & {"image_grid_thw", "grid_thw"}:
        depth = _setting(model, "temporal_patch_size", "patch_temporal", default=1, word="vision")
        for shape in ((channels * depth * patch**2,), (channels, patch, patch)):
            name = "pixel_values" if "pixel_values" in takes else "hidden_states"
            grids = dict.fromkeys(("image_grid_thw", "grid_thw"), torch.tensor([[1, 4, 4]] * 2))
            yield {name: torch.randn(32, *shape), "merge_sizes": torch.tensor([1, 1])} | grids
    elif "spatial_shapes" in takes:
        yield {
            "pixel_values": torch.randn(2, 16, channels * patch**2),
            "pixel_attention_mask": _padding(16, 8),
            "spatial_shapes": torch.tensor([[4, 4], [2, 4]]),
        }
    elif "pixel_values" in takes:
        sizes = {"image_sizes": torch.tensor([size] * 2)}
        if max(size) > 256:
            yield {"pixel_values": torch.randn(2, channels, 64, 64)}
        yield {"pixel_values": torch.randn(2, channels, *size)}
        if "image_sizes" in takes:
            yield {"pixel_values": torch.randn(2, channels, *size)} | sizes
        for count in dict.fromkeys((1, frames)):
            yield {"pixel_values": torch.randn(2, count, channels, *size)} | sizes
    else:
        yield {"pixel_values_videos": torch.randn(2, frames, channels, *size)}


def _spectrograms(model: Any) -> Iterator[Inputs]:
    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim"
    bins = _setting(model, *names, "feature_size", "input_feat_size", default=80)
    fixed = 2 * _setting(model, "max_source_positions", default=32)
    masks = "attention_mask", "input_features_mask", "feature_attention_mask"
    for shape, frames in (((64, bins), 64), ((bins, fixed), fixed), ((bins, 100), 100)):
        padding = dict.fromkeys(masks, _padding(frames, frames * 5 // 8))
        yield {"input_features": torch.randn(2, *shape)} | padding
    for sides in ([1, 64, bins], [bins, fixed], [64, 4 * bins]):
        yield {"input_features": torch.randn(2, *sides)}


def _series(model: Any) -> Iterator[Inputs]:
    length = _setting(model, "context_length", default=32)
    yield {"past_values": torch.randn(2, length, _setting(model, "num_input_channels", default=1))}
    yield {"past_values": torch.randn(2, min(length, 256))}
    length += max(_setting(model, "lags_sequence", default=[0]))
    features, ahead = _setting(model, "num_time_features", default=0), 4
    yield {
        "past_values": torch.randn(2, length),
        "past_time_features": torch.randn(2, length, features),
        "past_observed_mask": torch.ones(2, length),
        "future_values": torch.randn(2, ahead),
        "future_time_features": torch.randn(2, ahead, features),
    }


def _with_placeholders(model: Any, text: Inputs, media: Inputs, takes: Any) -> Inputs | None:
    """Text that has a token for each feature of an image or a sound."""
    kind = "image" if "pixel_values" in media else "audio"
    token = _setting(model, f"{kind}_token_id", f"{kind}_token_index")
    media = {name: x for name, x in media.items() if name != "attention_mask"}
    with contextlib.suppress(Exception), torch.no_grad():
        encode = getattr(model, f"get_{kind}_features", None)
        encode = encode or getattr(model.base_model, f"get_{kind}_features")
        features = encode(**media).pooler_output
        features = torch.cat(list(features)) if isinstance(features, list | tuple) else features
        count = features.numel() // features.shape[-1]
        tokens = torch.randint(4, 24, (2, TOKENS + count - count // 2))
        if count > 600:
            return None
        tokens[0, 2 : 2 + count - count // 2] = tokens[1, 2 : 2 + count // 2] = token
        padding = _padding(tokens.shape[1], tokens.shape[1] - TOKENS + SHORT)
        types = {k: (tokens == token).long() for k in ("token_type_ids", "mm_token_type_ids")}
        types = {name: x for name, x in types.items() if name in takes}
        return media | types | {"input_ids": tokens, "attention_mask": padding}
    return None


def as_prompts(inputs: Inputs, is_encoder_decoder: bool) -> Inputs:
    """A decoder's padding moves to the left."""
    prompts = {name: x.clone() for name, x in inputs.items() if name != "decoder_input_ids"}
    if not is_encoder_decoder and {"input_ids", "attention_mask"} <= prompts.keys():
        for name in ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"):
            if name in prompts:
                prompts[name][1] = prompts[name][1].roll(TOKENS - SHORT)
    return prompts
