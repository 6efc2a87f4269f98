"""Runs trained networks on images: pixels in, detections out."""
