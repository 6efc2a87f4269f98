"""Cycle self-training: who labels for whom, how far a label is trusted, and the moving average."""
