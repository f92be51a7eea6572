"""Other tools' recipes as experiments."""
