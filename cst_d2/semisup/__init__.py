"""Cycle self-training: the training step, pseudo-labels, their consistency weights (DCR) and the teachers' EMA."""
