"""Faster ways to compute what PyTorch, torchvision and Detectron2 compute.

Each checks its own premise, such as the device, and otherwise takes the plain way. None changes what a model is, so a
reader who follows the method can pass over this package.
"""
