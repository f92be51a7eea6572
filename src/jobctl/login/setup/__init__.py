"""A new cluster: what `init` writes, and what `doctor` finds."""
