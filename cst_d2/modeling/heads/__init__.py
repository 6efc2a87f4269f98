"""The heads that detectors are built from, with their target assignment and losses."""
