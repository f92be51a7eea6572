"""A model's config.json, with the values of model.config in place of its own."""

from typing import Any

Config = dict[str, Any]


def overridden(config: Config, overrides: Config) -> Config:
    """A config within it, such as text_config, is changed key by key. Any other mapping is replaced."""
    changed = dict(config)
    for key, value in overrides.items():
        is_section = key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
        changed[key] = overridden(config[key], value) if is_section else value
    return changed


def kind_of(config: Config) -> str:
    """PEFT's name for what the model does."""
    if "ForSequenceClassification" in str(config.get("architectures")):
        return "SEQ_CLS"
    return "SEQ_2_SEQ_LM" if config.get("is_encoder_decoder") else "CAUSAL_LM"
