"""Scoring a checkpoint."""
