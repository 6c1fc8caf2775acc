"""What some architectures' configs need, where their defaults do not run or do not shrink."""

from typing import Any

Settings = dict[str, Any]


def _each(names: str, settings: Settings) -> dict[str, Settings]:
    return dict.fromkeys(names.split(), settings)


def _text(settings: Settings) -> Settings:
    return {"text_config": settings}


SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
MAMBA = SMALL | {"num_key_value_heads": 2, "mamba_n_heads": 4}
RESNET = {
    "model_type": "resnet",
    "embedding_size": 8,
    "hidden_sizes": [8, 16, 32, 64],
    "depths": [1, 1, 1, 1],
    "out_indices": [2, 3, 4],
}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
GLM = {
    "hidden_size": 256,
    "num_attention_heads": 2,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]},
}
COMPASS = {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}}
HUNYUAN = {"rope_parameters": ROPE | {"mrope_section": [16] * 4}}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
BERT = {"model_type": "bert"}
DECODER = {"decoder": BERT | {"is_decoder": True, "add_cross_attention": True}}
CODEC = {"num_filters": 4, "codebook_size": 64, "codebook_dim": 16, "hidden_size": 16}
MIMI = SMALL | {"num_filters": 4, "upsample_groups": 64, "num_key_value_heads": 2}
MUSIC = {
    "text_encoder": {"model_type": "t5"},
    "audio_encoder": CODEC | {"model_type": "encodec"},
    "decoder": {"num_codebooks": 1},
}

# For the config's constructor.
SETTINGS: dict[str, Settings] = {
    "align": {"vision_config": {"width_coefficient": 0.25, "depth_coefficient": 0.25}},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": {"vocabulary_map": {"<image>": 30}, "vq_config": {"base_channels": 32}},
    "cohere_compass": _text(COMPASS),
    "cohere_compass_text": COMPASS,
    "csm": {"codec_config": MIMI | {"model_type": "mimi"}},
    "dbrx": {"d_model": 64, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": _text({"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}),
    "dia": {"decoder_config": {"num_channels": 1}, "delay_pattern": [0]},
    "diffusion_gemma": _text({"num_experts": 4, "top_k_experts": 2})
    | {"canvas_length": 7, "vision_config": {}},
    "emu3": {"vocabulary_map": {"<image>": 30}, "vq_config": {"base_channels": 32}},
    "encoder-decoder": DECODER | {"encoder": BERT},
    "florence2": {"vision_config": {"embed_dim": [16, 32, 64, 128], "projection_dim": 128}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"num_hidden_layers": 1, "H_cycles": 1, "L_cycles": 1},
    "hunyuan_vl": _text(HUNYUAN),
    "hunyuan_vl_text": HUNYUAN,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 4},
    "janus": {"vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 8}},
    "kyutai_speech_to_text": {"codec_config": MIMI | {"model_type": "mimi"}},
    "laguna": SMALL | {"num_attention_heads_per_layer": [2, 2], "num_key_value_heads": 2},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "qwen2_5_omni_thinker": _text({"hidden_size": 4096, "num_attention_heads": 32})
    | {"vision_start_token_id": 30},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 30},
    "qwen4_exp": _text(INDEXER),
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "speech-encoder-decoder": DECODER | {"encoder": {"model_type": "wav2vec2"}},
    "step3p7": _text({"sliding_window": 7}),
    "vision-encoder-decoder": DECODER | {"encoder": {"model_type": "vit"}},
    "vision-text-dual-encoder": _text(BERT) | {"vision_config": {"model_type": "vit"}},
    "xmod": {"default_language": "en_XX"},
    "zamba": SMALL
    | {"num_hidden_layers": 3, "num_key_value_heads": 2, "layers_block_type": ["hybrid"] * 3},
    "zamba2": SMALL | {"layers_block_type": ["mamba", "hybrid"]},
    **_each("blip-2 instructblip", {"image_token_index": 30}),
    **_each("autoformer informer time_series_transformer", {"prediction_length": 4}),
    **_each(
        "conditional_detr dab-detr deformable_detr detr table-transformer",
        {"backbone_config": RESNET},
    ),
    **_each("glm46v glm4v glm4v_moe glm_image glmga", _text(GLM)),
    **_each("glm4v_moe_text glm4v_text glm_image_text", GLM),
    **_each("musicgen musicgen_melody", MUSIC),
}
# Attributes of the small config, by their paths.
AFTERWARDS: dict[str, Settings] = {
    "align": {"vision_config.hidden_dim": 320, "projection_dim": 80},
    "blt": {"num_hidden_layers": 2},
    "dbrx": {"ffn_config.hidden_size": 64},
    "lightglue": {
        "hidden_size": 256,
        "descriptor_dim": 256,
        "intermediate_size": 512,
        "keypoint_detector_config.descriptor_decoder_dim": 256,
    },
    "t5gemma2_encoder": {"text_config.dropout_rate": 0.0},
    **_each("sam sam_hq", {"prompt_encoder_config.image_embedding_size": 4}),
}
