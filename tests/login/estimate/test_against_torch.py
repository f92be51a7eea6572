import pytest
from login.estimate import in_torch

from jobctl.login.estimate import adapters, architectures

ALL_LINEAR = {"r": 8, "target_modules": "all-linear"}
VARIANTS = [
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 48}),
    ("qwen2_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [1, 2]}),
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    ("opt", {"word_embed_proj_dim": 64}),
    ("t5", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 2}),
    ("bart", {"tie_word_embeddings": False}),
]


@pytest.mark.parametrize(("name", "changes"), [*((name, {}) for name in architectures.KNOWN), *VARIANTS])
def test_parameters_are_those_that_transformers_builds(name, changes):
    config = in_torch.small_config(name, **changes)
    assert in_torch.ours(config).parameters == in_torch.count_parameters(config)


@pytest.mark.parametrize("name", ["mistral", "qwen3", "gemma2", "smollm3", "starcoder2", "qwen2_moe"])
def test_keys_left_out_of_a_config_mean_what_they_mean_to_transformers(name):
    optional = ("num_key_value_heads", "head_dim", "tie_word_embeddings", "qkv_bias", "use_bias")
    config = in_torch.small_config(name, num_attention_heads=32)
    config = {key: value for key, value in config.items() if key not in optional}
    assert in_torch.ours(config).parameters == in_torch.count_parameters(config)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("llama", {"r": 4}),
        ("llama", ALL_LINEAR | {"use_dora": True}),
        ("llama", {"target_modules": r".*\.(q|down)_proj", "modules_to_save": ["lm_head", "embed_tokens"]}),
        ("mixtral", ALL_LINEAR),
        ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True}),
        ("t5", {"r": 4}),
        ("bert", {"r": 4}),
    ],
)
def test_adapter_is_as_large_as_peft_makes_it(name, lora):
    config = in_torch.small_config(name)
    assert adapters.from_lora(in_torch.ours(config), lora).parameters == in_torch.count_parameters(config, lora)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"precision": "mixed"}),
        ("llama", {"lora": ALL_LINEAR}),
        ("llama", {"attention": "eager"}),
        ("mixtral", {}),
        ("gpt2", {}),
        ("t5", {}),
    ],
)
def test_activations_are_those_that_torch_keeps(name, options):
    ours, measured = in_torch.Case(in_torch.small_config(name), length=48, **options).kept_bytes()
    assert ours == pytest.approx(measured, rel=0.1)


@pytest.mark.full
def test_peak_with_checkpointing_is_that_of_torchs_live_tensors():
    case = in_torch.Case(in_torch.small_config("llama"), "float32", checkpointing=True, rows=4)
    ours, measured = case.peak_bytes()
    assert ours == pytest.approx(measured, rel=0.1)
