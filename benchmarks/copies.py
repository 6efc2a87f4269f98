#!/usr/bin/env python
"""How well image identity tells copies from distinct images: copies.py FOLDER closest.png.

FOLDER must hold distinct images only. Prints how many are taken for copies, and how many altered copies are found.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from cst_d2.datasets.reading import find_images
from cst_d2.media.images import read_image
from cst_d2.splitting.identity import Identity, copies_among, find_copies, identify_images, thumbnail_gaps, thumbnails

_EACH_SET, _PAIRS, _TILE = 25, 24, 160


def _resized(factor: float, kind: Image.Resampling) -> Callable[[Image.Image], Image.Image]:
    return lambda image: image.resize((round(image.width * factor), round(image.height * factor)), kind)


COPIES: dict[str, tuple[Callable[[Image.Image], Image.Image], int]] = {  # name: change, quality
    "lossless.png": (Image.Image.copy, 0),
    "quality75.jpg": (Image.Image.copy, 75),
    "quality30.jpg": (Image.Image.copy, 30),
    "quality60.webp": (Image.Image.copy, 60),
    "half.jpg": (_resized(0.5, Image.Resampling.BICUBIC), 75),
    "quarter.jpg": (_resized(0.25, Image.Resampling.LANCZOS), 75),
    "nearest0.7.png": (_resized(0.7, Image.Resampling.NEAREST), 0),
    "nearest0.5.png": (_resized(0.5, Image.Resampling.NEAREST), 0),
    "double.jpg": (_resized(2, Image.Resampling.BILINEAR), 75),
    "stretched416.jpg": (lambda image: image.resize((416, 416)), 75),
    "mirrored.jpg": (lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 75),
    "turned.jpg": (lambda image: image.transpose(Image.Transpose.ROTATE_90), 75),
    "grey.jpg": (lambda image: image.convert("L"), 75),
}


def draw_closest(images: list[Identity], out: Path) -> None:
    """The closest pairs in any turn, found by brute force."""
    levels = thumbnails(images)
    flat, pairs = levels.reshape(len(images), -1), []
    squares = (flat**2).sum(axis=1)
    for at, image in enumerate(images[:-1]):
        turns = np.stack([np.rot90(each, k).ravel() for each in (levels[at], levels[at].T) for k in range(4)])
        other = images[at + 1 + int((squares[at + 1 :] - 2 * (flat[at + 1 :] @ turns.T).max(axis=1)).argmin())]
        pairs.append((float(thumbnail_gaps(image, [other]).min()), image.file, other.file))
    sheet = Image.new("RGB", (4 * (2 * _TILE + 20), _PAIRS // 4 * (_TILE + 10)), "red")
    for at, (gap, *files) in enumerate(sorted(pairs)[:_PAIRS]):
        print(f"{gap:.2f} times the limit:", *files)
        for side, file in enumerate(files):
            place = at % 4 * (2 * _TILE + 20) + side * (_TILE + 2), at // 4 * (_TILE + 10)
            sheet.paste(Image.fromarray(read_image(file)).resize((_TILE, _TILE)), place)
    sheet.save(out)


def main() -> None:
    root = Path(sys.argv[1]).resolve()
    images = identify_images(map(str, find_images([root])))
    print(f"{len(images):,} images, {len(copies_among(images))} pairs taken for copies")
    sets = defaultdict(list)
    for image in images:
        sets[Path(image.file).relative_to(root).parts[0]].append(image)
    rng = np.random.default_rng(0)
    drawn = [each[at] for each in sets.values() for at in rng.permutation(len(each))[:_EACH_SET]]
    with tempfile.TemporaryDirectory() as scratch:
        for name, (change, quality) in COPIES.items():
            originals = {f"{scratch}/{at}{name}": image.file for at, image in enumerate(drawn)}
            for file, original in originals.items():
                change(Image.fromarray(read_image(original))).save(file, quality=quality, compress_level=1)
            found = find_copies(images, identify_images(originals))
            right = sum(copy.original.file == originals[file] for file, copy in found.items())
            print(f"{name:<18}{right} of {len(drawn)} found, {len(found) - right} taken for another image")
    for each in sys.argv[2:]:
        draw_closest(images, Path(each))


if __name__ == "__main__":
    main()
