"""Changes to an image and its labels. The paper uses `geometry` and `augment`; `affine` and `mixing` are extras."""
