"""Optimisers, and the update of the students."""
