"""Chooses the images that are most worth labelling next."""
