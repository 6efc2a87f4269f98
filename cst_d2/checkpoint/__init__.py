"""Saving and resuming a run, and reading starting weights."""
