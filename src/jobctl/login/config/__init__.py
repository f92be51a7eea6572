"""From YAML files and the command line to a validated Experiment, with every problem's file and line."""
