"""The default detector's way to train: on views that were encoded once, with voted pseudo-labels."""
