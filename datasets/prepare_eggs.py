#!/usr/bin/env python
"""Splits the egg challenge's training labels as the paper does: 15% into eggs/val.json, the rest into train.json."""

from cst_d2.data.catalog import datasets_root
from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.snapshot import write_coco
from cst_d2.splitting.holdout import hold_out
from cst_d2.utils.errors import exit_on_user_error


def main() -> None:
    """Write both files beside the challenge's labels."""
    folder = datasets_root() / "eggs"
    parts = hold_out(read_labels(folder / "labels.json", decode=False), 0.15)
    for name, part in zip(("train", "val"), parts, strict=True):
        write_coco(part, folder / f"{name}.json")
        print(f"{folder / name}.json: {len(part.samples):,} images")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
