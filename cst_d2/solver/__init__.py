"""Optimisers, and the update of the students from the gradients of all micro-batches and processes."""
