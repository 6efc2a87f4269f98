"""The detectors, one to a file."""
