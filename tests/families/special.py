"""What some model types need besides their default config to become a tiny model."""

_STAGES = ["stage1", "stage2", "stage3", "stage4"]
_RESNET = {"backbone_config": ("resnet", {"out_features": _STAGES})}

#: Their configs have the setting, and refuse it.
NEVER_TIED = ("dbrx",)
#: The parts that have no default, or one that needs another library.
PARTS = {
    "encoder-decoder": {"encoder": ("bert", {}), "decoder": ("bert", {})},
    "vision-encoder-decoder": {"encoder": ("vit", {}), "decoder": ("trocr", {})},
    "speech-encoder-decoder": {"encoder": ("wav2vec2", {}), "decoder": ("bert", {})},
    "vision-text-dual-encoder": {"vision_config": ("vit", {}), "text_config": ("bert", {})},
    "gemma4": {"vision_config": ("gemma4_vision", {}), "audio_config": ("gemma4_audio", {})},
    "detr": _RESNET,
    "conditional_detr": _RESNET,
    "dab-detr": _RESNET,
    "deformable_detr": _RESNET,
    "table-transformer": _RESNET,
}


def _text(settings):
    return {"text_config": settings}


def _sections(*lengths):
    return {"rope_parameters": {"mrope_section": list(lengths)}}


_TIME_SERIES = {"prediction_length": 4, "context_length": 4}
_HEAD = {"head_dim": 64}
_CODEC = {"codec_config": {"upsample_groups": 128}}
_FILTERS = {"num_filters": 2}
_INDEXER = {"index_topk": 16}
_INDEXER_OF_QWEN = {
    **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64},
    **{"indexer_budget": 16, "indexer_compress_ratio": 4},
}
_ROPE_BY_LAYER = {
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
    }
}
_ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "use_mamba_kernels": False,
}
_GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}

#: Settings that have no default, that shrinking gets wrong, or that bring more kinds of module.
SETTINGS = {
    "gemma4_text": _GEMMA_EXPERTS,
    "gemma4": _text(_GEMMA_EXPERTS),
    "diffusion_gemma": _text({k: v for k, v in _GEMMA_EXPERTS.items() if k != "enable_moe_block"}),
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "doge": {"is_moe": True, "num_experts": 4, "num_experts_per_tok": 2},
    "autoformer": _TIME_SERIES,
    "informer": _TIME_SERIES,
    "time_series_transformer": _TIME_SERIES,
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "hunyuan_vl_text": _HEAD,
    "hunyuan_vl": _text(_HEAD),
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 2},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "esm": {"vocab_size": 128, "pad_token_id": 1, "mask_token_id": 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "deepseek_ocr2": _text({"mlp_layer_types": ["dense", "sparse"]}),
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "chameleon": {"vocabulary_map": {"<image>": 20}},
    "emu3": {
        "vocabulary_map": {"<image>": 20, "<|extra_200|>": 21},
        "vq_config": {"base_channels": 32},
    },
    "dac": {"encoder_hidden_size": 4},
    "vibevoice_acoustic_tokenizer": _FILTERS,
    "vibevoice_acoustic_tokenizer_decoder": _FILTERS,
    "vibevoice_acoustic_tokenizer_encoder": _FILTERS,
    "vibevoice": {"audio_config": _FILTERS, "semantic_model_config": _FILTERS},
    "vibevoice_asr": {
        "acoustic_tokenizer_encoder_config": _FILTERS,
        "semantic_tokenizer_encoder_config": _FILTERS,
    },
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": _INDEXER_OF_QWEN,
    "qwen4_exp": _text(_INDEXER_OF_QWEN),
    "cohere_compass_text": _ROPE_BY_LAYER,
    "cohere_compass": _text(_ROPE_BY_LAYER),
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"],
        **{"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
        "index_num_heads": 1,
    },
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 128, "adapter_out_dim": 128},
        "audio_config": {"adapter_input_size": 128, "adapter_out_dim": 128},
    },
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "cosmos3_edge_text": _sections(12, 10, 10),
    "cosmos3_edge": _text(_sections(12, 10, 10)),
    "ernie4_5_vl_moe": _text(_sections(12, 12, 8)),
    "hy_v4_vl_text": _sections(6, 5, 5),
    "hy_v4_vl": _text(_sections(6, 5, 5)),
    "glm5_next_text": _INDEXER,
    "glm5_next": _text(_INDEXER),
    "csm": _CODEC,
    "kyutai_speech_to_text": _CODEC,
    "mimi": {"upsample_groups": 128},
    "janus": {"vq_config": {"base_channels": 32}},
    "perceiver": {"d_latents": 128, "num_self_attends_per_block": 2},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 32}},
}
