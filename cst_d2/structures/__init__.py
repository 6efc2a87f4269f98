"""Data sets, detections, boxes and masks, as plain values."""
