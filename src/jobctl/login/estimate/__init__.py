"""What a run will need, from the model's config.json and a sample of the data: memory, disk, time and GPU-hours."""

GIB = 2**30


class NoEstimate(Exception):
    """Any figure would be a guess. The message says why."""
