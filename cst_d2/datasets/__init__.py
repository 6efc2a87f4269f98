"""Reads a user's labels and images, and says what is wrong with them. Needs no PyTorch."""
