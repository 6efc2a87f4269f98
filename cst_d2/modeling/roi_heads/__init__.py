"""The box and mask heads of two-stage detectors."""
