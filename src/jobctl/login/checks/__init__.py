"""Mistakes that would otherwise show only after the wait. A check that cannot be made is a note."""
