"""Moved to cst_d2.runs.history. This file goes when its last importer has followed."""

from cst_d2.runs.history import (  # noqa: F401
    History,
    inherited_history,
    read_history,
    record_images,
    require_same_images,
    run_of,
    warn_of_seen_images,
)
