#!/usr/bin/env python
"""Splits the egg challenge's training labels as the paper does: 15% into eggs/val.json, the rest into train.json."""

from dataclasses import replace

from cst_d2.data.catalog import datasets_root
from cst_d2.data.readers import read_labels
from cst_d2.data.snapshot import write_coco
from cst_d2.data.splits import drawn_split
from cst_d2.errors import exit_on_user_error


def main() -> None:
    folder = datasets_root() / "eggs"
    dataset = read_labels(folder / "labels.json", decode=False)
    held = drawn_split(len(dataset.samples), round(0.15 * len(dataset.samples)), seed=0)
    for name in ("train", "val"):
        samples = [sample for at, sample in enumerate(dataset.samples) if (at in held) == (name == "val")]
        write_coco(replace(dataset, samples=samples), folder / f"{name}.json")
        print(f"{folder / name}.json: {len(samples):,} images")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
