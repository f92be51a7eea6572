"""A model's config.json, with the values of model.config in place of its own."""

from typing import Any

Config = dict[str, Any]


def overridden(config: Config, overrides: Config) -> Config:
    """A config within it, such as text_config, is changed key by key. Any other mapping is replaced."""
    changed = dict(config)
    for key, value in overrides.items():
        is_section = key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
        if is_section:
            changed[key] = overridden(config[key], value)
        else:
            changed[key] = value
    return changed


def kind_of(config: Config) -> str:
    """PEFT's name for what the model does."""
    if "ForSequenceClassification" in str(config.get("architectures")):
        return "SEQ_CLS"
    if config.get("is_encoder_decoder"):
        return "SEQ_2_SEQ_LM"
    return "CAUSAL_LM"
