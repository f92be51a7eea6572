"""A run's facts and the scheduler's rows give its state, best checkpoint and cost. Nothing here does I/O."""
