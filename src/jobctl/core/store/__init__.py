"""The run directory. Each process writes facts to files of its own; docs/architecture.md has the layout."""
