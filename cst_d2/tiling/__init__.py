"""Tiles of large images: their geometry, cutting them for training, and joining what is detected in them.

All that prediction needs (`geometry`, `detecting`, `scales`, `montages` and `seams`) works without PyTorch, so that
an ONNX file is run with the same code as a checkpoint.
"""
