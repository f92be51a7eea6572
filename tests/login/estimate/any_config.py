"""A config for each of transformers' causal architectures: of its usual size, and narrow enough for real tensors."""

import copy

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_EXPERTS = {"n_routed_experts": 64, "num_experts_per_tok": 6}
_MOST_LAYERS = 8
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
# transformers cannot build these from its own defaults. A published model's config.json has the values.
_MISSING = {
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS | {"n_shared_experts": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}
_SMALL = {
    ("hidden_size", "n_embd", "d_model", "emb_dim", "word_embed_proj_dim", "embedding_size"): 128,
    ("out_hidden_size", "adapter_in_dim", "adapter_input_size", "adapter_out_dim"): 128,
    ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "d_ff", "dff", "dim_ff", "decoder_ffn_dim"): 384,
    ("intermediate_size_mlp", "dense_intermediate_size", "encoder_ffn_dim", "shared_intermediate_size"): 384,
    ("moe_intermediate_size", "shared_expert_intermediate_size", "expert_ffn_hidden_size"): 64,
    ("q_lora_rank", "kv_lora_rank", "o_lora_rank", "hidden_size_per_layer_input"): 32,
    ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads"): 2,
    ("encoder_attention_heads", "linear_num_key_heads", "linear_num_value_heads", "index_n_heads"): 2,
    ("num_key_value_heads", "num_kv_heads"): 2,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 8,
    ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k"): 2,
    ("n_group", "topk_group", "n_groups", "mamba_n_groups", "num_expert_groups", "topk_groups"): 1,
    ("vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input"): 512,
    ("mamba_d_state", "state_size", "ssm_state_size"): 16,
    ("max_position_embeddings", "n_positions", "max_target_positions"): 2048,
}
_SMALL_BY_KEY = {key: size for keys, size in _SMALL.items() for key in keys}
# Where one width must follow from others.
_SMALL_BY_NAME = {
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 64},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_ssm": 256},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 64},
    "helium": {"head_dim": 64},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1, "v_head_dim": 192},
    "nemotron_h": {"mamba_num_heads": 4},
    "zamba": {"attention_hidden_size": 256, "attention_head_dim": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def usual(name):
    """With transformers' defaults, which are mostly those of a real model of the family."""
    config = transformers.AutoConfig.for_model(name, **_MISSING.get(name, {})).to_dict()
    if "is_decoder" in config:  # a family with encoders too
        config["is_decoder"] = True
    config["is_encoder_decoder"] = False
    return config


def narrow(name):
    """With its first layers, where transformers can build that. Without dropout, which a CPU keeps in its own way."""
    config = _narrowed(usual(name)) | _SMALL_BY_NAME.get(name, {})
    shallow = _shallow(config)
    try:
        transformers.AutoConfig.for_model(**copy.deepcopy(shallow))
    except Exception:  # each config has errors of its own
        return config
    return shallow


def _shallow(config):
    depth_key = next((key for key in _DEPTH_KEYS if type(config.get(key)) is int), None)
    depth = config.get(depth_key, 0)
    is_cut = depth > _MOST_LAYERS and not config.get("num_kv_shared_layers") and not config.get("per_layer_config")
    shallow = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = _shallow(value)
        elif is_cut and key == depth_key:
            value = _MOST_LAYERS
        elif is_cut and isinstance(value, list) and len(value) == depth:
            value = value[:_MOST_LAYERS]
        shallow[key] = value
    return shallow


def _narrowed(config):
    small = {}
    for key, value in config.items():
        is_number = type(value) in (int, float)
        if isinstance(value, dict):
            value = _narrowed(value)
        elif is_number and value and key in _SMALL_BY_KEY:
            value = _SMALL_BY_KEY[key]
        elif is_number and "drop" in str(key):
            value = type(value)(0)
        elif is_number and key in ("pad_token_id", "bos_token_id", "eos_token_id"):
            value = 0
        small[key] = value
    if small.get("qk_nope_head_dim") and small.get("qk_rope_head_dim"):  # a CPU's fused attention needs one width
        small["v_head_dim"] = small["qk_nope_head_dim"] + small["qk_rope_head_dim"]
    return small
