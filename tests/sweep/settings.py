"""What a type needs, beyond the generic shrinking, to be built tiny and with all its parts.

Keys are a config's ``model_type`` or a class's name. None has a config work a field out again.
"""

_MAMBA_HEADS = {"mamba_d_head": 16, "mamba_d_state": 8}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_FEW_FILTERS = {"num_filters": 2, "downsampling_ratios": [2, 2], "depths": [1, 1, 1]}
_NGRAMS = {"ple_layer_ids": [2], "split_ngram_parts": 16, "eos_token_id": 2}

SETTINGS = {
    "bamba": {**_MAMBA_HEADS, "attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4, "decoder_layers": 4},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "doge": {"is_moe": True},
    "dots1": {"n_routed_experts": 12, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {
        "num_key_value_heads": 4,
        "per_layer_config": None,
        **{f"swa_num_{kind}_heads": 4 for kind in ("attention", "key_value")},
        **{f"swa_{kind}_lora_rank": 16 for kind in ("q", "kv")},
    },
    "esm": {"vocab_size": 96, "pad_token_id": 1},
    "esmc": {"num_key_value_heads": 4},
    "falcon_h1": {**_MAMBA_HEADS, "mamba_d_ssm": 64},
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    "Gemma4ForCausalLM": {
        "enable_moe_block": True,
        "num_experts": 12,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "granitemoehybrid": {**_MAMBA_HEADS, "layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 12},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "head_dim": 16,
        "index_num_heads": 2,
        "index_layers": None,
        "kv_source_layers": None,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"qk_head_dim": None},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron3_5_transcribe_asr_audio": {"num_key_value_heads": 4},
    "nemotron3_5_transcribe_word_timestamp": {"num_key_value_heads": 4},
    "nemotron3_diarization_audio": {"num_key_value_heads": 4},
    "neomme": {"head_dim": 16},
    "perceiver": {"d_latents": 32, "num_latents": 8, "num_self_attends_per_block": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
        **_NGRAMS,
    },
    "qwen4_moe_text": _NGRAMS,
    "reformer": {"axial_pos_embds_dim": [8, 24], "axial_pos_shape": [8, 8]},
    "ReformerModelWithLMHead": {"is_decoder": True},
    "vibevoice_acoustic_tokenizer_encoder": _FEW_FILTERS,
    "xlnet": {"d_head": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": None, "attention_head_dim": None},
}
