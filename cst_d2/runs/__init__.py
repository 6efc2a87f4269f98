"""A run's folder: its files, its checkpoints, and what may change when it is resumed."""
