"""Data sets, splits, augmentation and the training loader."""
