"""From data sets to training batches, laid out as in Detectron2.

`catalog` finds a data set by its name, and `splits` says which of its images are labelled. `dataset_mapper` makes the
weak and the strong view of an image, and `loader` puts the views into batches. That is all that the paper needs.
`extras` adds further augmentations, and `build` chooses between the two.
"""
