"""The default detector's way to train: on views that were encoded once, with voted pseudo-labels.

The frozen encoder takes most of a step's time, so its output is kept and used many times:

1. crops.py cuts a square, augmented crop from an image.
2. view_cache.py keeps the encoder's output for the newest crops.
3. votes.py labels an unlabelled image once, as it enters the cache. voting.py keeps those labels for checkpoints.
4. mosaic.py joins windows of cached views into new images, and sampling.py chooses what they show.
5. batches.py makes each step's micro-batches of those mosaics, and recipe.py hands them to the trainer.
"""
