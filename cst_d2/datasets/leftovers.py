"""To be deleted once `recognize` imports from `unread`."""

from cst_d2.datasets.unread import note_unused_images, note_unused_labels  # noqa: F401
