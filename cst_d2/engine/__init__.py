"""The training loop and what surrounds it: hooks, writers, processes and signals. Start at trainer.py."""
