"""Heads every job. It needs only the standard library, and outlives a hung or killed rank."""
