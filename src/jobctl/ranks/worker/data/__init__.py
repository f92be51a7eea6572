"""From the spec's data sources to datasets and streams."""
