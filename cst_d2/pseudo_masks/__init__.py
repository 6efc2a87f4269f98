"""Masks from boxes by SAM 2, and better boxes from those masks."""
