"""`task: generate`: a saved model answers a file of prompts."""
