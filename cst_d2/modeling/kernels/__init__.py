"""Faster ways to the same result. Each checks its own premise, and falls back on the plain computation."""
