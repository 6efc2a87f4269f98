"""Cuts large images into tiles, and joins what is detected in them."""
