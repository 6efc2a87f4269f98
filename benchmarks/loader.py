#!/usr/bin/env python
"""Prints the images per second of one loader worker, beside Unbiased Teacher's mapper in Pillow and torchvision."""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, ImageFilter
from torchvision import transforms

from cst_d2.config.files import load_config
from cst_d2.data.build import build_mapper
from cst_d2.datasets.reading import read_unlabeled
from cst_d2.structures.dataset import Sample
from cst_d2.utils.resources import CONFIGS

CFG = load_config(CONFIGS / "coco" / "cst_1pct.yaml")
STRONG = transforms.Compose(
    [
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
        transforms.RandomApply([lambda image: image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))], 0.5),
        transforms.ToTensor(),
        *(transforms.RandomErasing(p, limits[:2], limits[2:], "random") for p, *limits in CFG.INPUT.STRONG.ERASINGS),
        transforms.ToPILImage(),
    ]
)


def plain(sample: Sample) -> list[torch.Tensor]:
    """Returns the weak and the strong view of a sample, each (3, H, W), made with Pillow and torchvision."""
    with Image.open(sample.file) as file:
        image = file.convert("RGB")
    scale = min(random.choice(CFG.INPUT.MIN_SIZE_TRAIN) / min(image.size), CFG.INPUT.MAX_SIZE_TRAIN / max(image.size))
    weak = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        weak = weak.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return [
        torch.from_numpy(np.ascontiguousarray(np.asarray(view).transpose(2, 0, 1))) for view in (weak, STRONG(weak))
    ]


def rate(load: Callable[[Sample], object], samples: list[Sample]) -> float:
    """Returns how many samples `load` handles in a second."""
    start = time.perf_counter()
    for sample in samples:
        load(sample)
    return len(samples) / (time.perf_counter() - start)


def main() -> None:
    """Times both mappers on one thread, on the same randomly chosen images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of COCO images")
    parser.add_argument("--count", type=int, default=300)
    args = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    random.seed(0)
    torch.manual_seed(0)
    samples = random.choices(read_unlabeled(args.images).samples, k=args.count)
    mapper = build_mapper(CFG)
    rng = np.random.default_rng(0)
    theirs = rate(plain, samples)
    ours = rate(lambda sample: mapper.labeled(sample, rng), samples)
    print(f"plain {theirs:.1f} images/s, ours {ours:.1f}: {ours / theirs:.1f}×")


if __name__ == "__main__":
    main()
