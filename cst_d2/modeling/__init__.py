"""Detectors, behind the one interface that the cycle uses."""
