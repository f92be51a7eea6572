"""The Python interface, and all that the command line calls. The `jobctl` package exports its functions."""
