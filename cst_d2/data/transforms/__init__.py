"""Augmentations of images and their labels."""
