"""Reads which split each image of a data set is in, from lists, tables and folder names, alike for every format."""

from cst_d2.datasets.splits.assign import assign_splits, drop_placeholders
from cst_d2.datasets.splits.tables import apply_split_tables

__all__ = ["apply_split_tables", "assign_splits", "drop_placeholders"]
