"""Scores detections against labels: AP, F1 and thresholds, and the paper's diagnostics."""
