"""The keywords that an attention call may carry."""

from typing import Any

from torch import nn
from transformers import Cache

from covey.hf._refusals import HARMLESS, refuse_unknown

# Any keyword but these could change the answer.
APPLIED = """
    cu_seq_lens_k cu_seq_lens_q deterministic is_causal output_attentions position_bias
    position_ids s_aux sinks softcap
"""
# Layers pass on whatever they were given and do not name. No attention function reads these.
FOR_OUTPUTS_AND_LOSS = """
    ignore_index labels logits_to_keep num_items_in_batch output_hidden_states
    output_router_logits return_dict shift_labels use_cache
"""
FOR_OTHER_LAYERS = """
    cache_params cache_position cross_attention_gate decoder_attention_mask decoder_input_ids
    decoder_inputs_embeds decoder_position_ids encoder_attention_mask encoder_hidden_states
    encoder_outputs image_attention_mask input_ids inputs_embeds max_length_k max_length_q
    mm_token_type_ids padding_mask past_key_values position_embeddings seq_idx token_type_ids
"""
IN_THE_MASK = "sliding_window"  # A layer with no mask has no window, under eager and sdpa too.
FOR_GENERATE = """
    cache_implementation disable_compile do_sample generation_config max_length max_new_tokens
    min_new_tokens num_beams output_logits output_scores return_dict_in_generate
"""
FROM_TOKENIZERS = "length offset_mapping overflow_to_sample_mapping special_tokens_mask"
FOR_TOWERS = """
    downsample_mode interpolate_pos_encoding num_lookahead_tokens patch_attention_mask
    pixel_attention_mask pixel_position_ids second_per_grid_ts spatial_shapes vision_aspect_ratio
    vision_feature_layer vision_feature_select_strategy
"""
# These also come with a modality's name in front.
FOR_ONE_TOWER = """
    bilinear_indices bilinear_weights cu_seqlens cu_window_seqlens grid_thw interp_indices
    interp_weights max_seqlen max_window_seqlen merge_sizes merged_shape position_ids sizes
    window_index
"""
KNOWN = frozenset(
    f"{APPLIED} {FOR_OUTPUTS_AND_LOSS} {FOR_OTHER_LAYERS} {IN_THE_MASK}".split()
    + f"{FOR_GENERATE} {FROM_TOKENIZERS} {FOR_TOWERS}".split()
    + [lead + name for lead in ("", "image_", "video_", "audio_") for name in FOR_ONE_TOWER.split()]
)
LACKING = {
    "head_mask": "a mask of heads",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cache": "a cache of an unknown kind",
}


def check_keywords(module: nn.Module, options: dict[str, Any]) -> None:
    by_default = getattr(getattr(module, "config", None), "output_attentions", False)
    if options.get("output_attentions", by_default):
        raise NotImplementedError(
            "covey never forms the weights that output_attentions asks for; "
            'use attn_implementation="eager" to get them'
        )
    for name, value in options.items():
        if value is None or name in KNOWN:
            continue
        if name == "cache" and isinstance(value, Cache):  # The layer has already updated it.
            continue
        if name in LACKING:
            raise NotImplementedError(f"covey cannot express {name} ({LACKING[name]})")
        if name not in HARMLESS:
            refuse_unknown(name, f"a keyword of {type(module).__name__}'s attention call")
