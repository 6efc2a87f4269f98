"""Keeps the images that are scored apart from those that are trained on. Needs no PyTorch."""
