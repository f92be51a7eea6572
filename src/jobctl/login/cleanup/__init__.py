"""Freeing disk."""
