"""GPU-hours over many runs: their price, and what was wasted."""
