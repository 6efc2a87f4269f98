"""Bodies and necks beyond Detectron2's own, which combine freely."""
