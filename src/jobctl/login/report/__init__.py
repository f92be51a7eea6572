"""What the commands tell of runs. These classes' fields are the JSON fields."""
