"""Dotted keys, such as training.learning_rate."""


def is_within(key: str, section: str) -> bool:
    """Whether a key is `section` itself or lies below it."""
    return key == section or key.startswith(f"{section}.")
