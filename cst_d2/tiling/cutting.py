"""Cuts large training images into overlapping tiles, which the loaders then read as images of their own.

An object at a seam is clipped, and with 30% of it or less in the tile it is neither object nor background. Each large
image is decoded once, and its tiles are JPEG files until training ends or stops.
"""

import logging
import math
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm
from PIL import Image

from cst_d2.data.splits import TrainingData
from cst_d2.media.images import read_image, resize
from cst_d2.structures.boxes import intersections
from cst_d2.structures.dataset import Annotation, Sample, as_arrays
from cst_d2.structures.masks import Runs
from cst_d2.tiling.geometry import clip_to_window, longer_sides, windows
from cst_d2.tiling.sizes import labeled_sides, long_side, unlabeled_sides
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_FEWEST_TILES = 4  # of an image, where not all are kept
_MOST_UNLABELED_TILES = 20_000  # which bounds the disk space


class _Tile(NamedTuple):
    sample: Sample  # the tile as an image of its own
    window: np.ndarray  # (4,): its corners in the image that it is from

    def pixels(self, image: np.ndarray) -> np.ndarray:
        x1, y1, x2, y2 = self.window
        return resize(np.ascontiguousarray(image[y1:y2, x1:x2]), self.sample.height, self.sample.width)


class TiledData:
    """Training data with tiles in place of its large images. The tiles' files exist inside `written`.

    Attributes:
        untiled: The data as it came, with whole images.
        data: The data to train on.
    """

    def __init__(self, cfg: CfgNode, untiled: TrainingData) -> None:
        self.untiled = untiled
        self._cfg = cfg
        self._folder = Path(cfg.OUTPUT_DIR) / ".tiles"
        self._cut_images: list[tuple[Sample, list[_Tile]]] = []

        labeled = list(zip(untiled.labeled, labeled_sides(cfg, untiled.labeled), strict=True))
        unlabeled = list(zip(untiled.unlabeled, unlabeled_sides(cfg, untiled.unlabeled, labeled), strict=True))
        model_labeled = list(zip(untiled.model_labeled, labeled_sides(cfg, untiled.model_labeled), strict=True))
        self.data = replace(
            untiled,
            labeled=self._cut_labeled(labeled),
            unlabeled=self._cut_unlabeled(unlabeled),
            model_labeled=self._cut_labeled(model_labeled),
        )

    @contextmanager
    def written(self) -> Iterator[None]:
        """Writes the tiles' files, and removes them on leaving. Every process must enter, and decodes its share."""
        if self._cut_images:
            tile_count = sum(len(tiles) for _, tiles in self._cut_images)
            logger.info(f"Cutting {len(self._cut_images):,} large images into {tile_count:,} tiles.")
        try:
            for image, tiles in self._cut_images[comm.get_rank() :: comm.get_world_size()]:
                self._write(image, tiles)
            comm.synchronize()
            yield
        finally:
            if self._cut_images and comm.is_main_process():
                shutil.rmtree(self._folder, ignore_errors=True)

    def _cut_labeled(self, images: list[tuple[Sample, int]]) -> list[Sample]:
        """Returns the images to train on: tiles, or whole ones. Each of `images` comes with the side of its tiles."""
        samples = []
        for index, (image, side) in enumerate(images):
            if side == long_side(image):
                samples.append(image)
            else:
                samples += self._name_files(image, _labeled_tiles(self._cfg, image, side, seed=index))
        return samples

    def _cut_unlabeled(self, images: list[tuple[Sample, int]]) -> list[Sample]:
        """Cuts no more tiles than the run can draw, from as many images as possible."""
        samples = [image for image, side in images if side == long_side(image)]
        large = [(image, side) for image, side in images if side < long_side(image)]
        draws = self._cfg.SOLVER.MAX_ITER * self._cfg.SOLVER.IMG_PER_BATCH_UNLABEL
        most_tiles = max(_FEWEST_TILES, min(draws, _MOST_UNLABELED_TILES))
        chosen = _choose(len(large), most_tiles // _FEWEST_TILES, self._cfg.SEED)
        for index in chosen:
            image, side = large[index]
            all_windows = windows(image.width, image.height, side)
            kept = _choose(len(all_windows), math.ceil(most_tiles / len(chosen)), seed=index)
            samples += self._name_files(image, [_tile(self._cfg, image, window) for window in all_windows[kept]])
        return samples

    def _name_files(self, image: Sample, tiles: list[_Tile]) -> list[Sample]:
        """Gives each tile a file to be written, and returns the tiles as images."""
        stem = self._folder / f"{len(self._cut_images)}_{Path(image.file).stem[:50]}"
        named = [
            _Tile(replace(tile.sample, file=f"{stem}_{number}.jpg"), tile.window) for number, tile in enumerate(tiles)
        ]
        self._cut_images.append((image, named))
        return [tile.sample for tile in named]

    def _write(self, image: Sample, tiles: list[_Tile]) -> None:
        self._folder.mkdir(exist_ok=True)
        try:
            pixels = read_image(image.file)
        except UserError as error:
            logger.warning("Left out: %s", error)
            return
        if pixels.shape[:2] != (image.height, image.width):
            logger.warning("Left out: %s is not of its stated size, %d×%d", image.file, image.width, image.height)
            return
        for tile in tiles:
            Image.fromarray(tile.pixels(pixels)).save(tile.sample.file, quality=95, subsampling=0)


def as_trained(cfg: CfgNode, samples: Sequence[Sample]) -> list[Sample]:
    """Returns labelled images with the large ones replaced by their tiles, for planning. No tile's file is written."""
    return TiledData(cfg, TrainingData([], list(samples), [])).data.labeled


def random_tile(cfg: CfgNode, sample: Sample, image: np.ndarray) -> tuple[Sample, np.ndarray]:
    """Returns a labelled image as training would see it: whole, or else one of its tiles, always the same.

    Args:
        cfg: The run's config.
        sample: The image's labels.
        image: Its (H, W, 3) pixels.

    Returns:
        The labels and the pixels. Objects that the tile cuts are marked as crowds, so that they count for nothing.
    """
    (side,) = labeled_sides(cfg, [sample])
    if side == long_side(sample):
        return sample, image
    rng = np.random.default_rng(zlib.crc32(os.fsencode(Path(sample.file).name)))
    window = rng.choice(windows(sample.width, sample.height, side))
    boxes, _ = as_arrays(sample.annotations)
    shown_rows = np.flatnonzero(intersections(window[None], boxes))
    is_cut = (clip_to_window(boxes, window) != boxes).any(axis=1)
    labels = [
        replace(sample.annotations[row], crowd=sample.annotations[row].crowd or bool(is_cut[row])) for row in shown_rows
    ]
    tile = _tile(cfg, sample, window, labels)
    return tile.sample, tile.pixels(image)


def _labeled_tiles(cfg: CfgNode, sample: Sample, side: int, seed: int) -> list[_Tile]:
    """Returns every tile that shows an object, and up to half as many empty ones.

    If an object fits no tile, the whole image is one of them.
    """
    objects = sample.objects
    boxes, _ = as_arrays(objects)
    all_windows = windows(sample.width, sample.height, side)
    if (longer_sides(boxes) > side).any():
        all_windows = np.vstack([all_windows, [0, 0, sample.width, sample.height]])
    with_objects: list[_Tile] = []
    empty: list[_Tile] = []
    for window in all_windows:
        shown = [objects[index] for index in np.flatnonzero(intersections(window[None], boxes))]
        (with_objects if shown else empty).append(_tile(cfg, sample, window, shown))
    kept_empty = _choose(len(empty), max(_FEWEST_TILES, len(with_objects) // 2), seed)
    return with_objects + [empty[index] for index in kept_empty]


def _tile(cfg: CfgNode, sample: Sample, window: np.ndarray, objects: Sequence[Annotation] = ()) -> _Tile:
    """Describes one tile, with no more pixels than the most enlarged training view can use.

    Its boxes are not clipped, so that the mapper knows how much of an object is cut off.
    """
    window_size = window[2:] - window[:2]
    largest_view = cfg.INPUT.ZOOM[1] * cfg.INPUT.MAX_SIZE_TRAIN
    tile_size = np.ceil(window_size * min(1, largest_view / window_size.max())).astype(int)
    boxes, _ = as_arrays(list(objects))
    boxes = (boxes - np.tile(window[:2], 2)) * np.tile(tile_size / window_size, 2)
    labels = []
    for label, box in zip(objects, boxes.tolist(), strict=True):
        mask = None
        if label.mask and cfg.MODEL.MASK_ON:
            mask_pixels = label.mask.crop(window.tolist(), (sample.height, sample.width), int(tile_size.max()))
            mask = Runs.from_pixels(mask_pixels)
        labels.append(Annotation(tuple(box), label.category, label.crowd, mask=mask))
    width, height = tile_size.tolist()
    return _Tile(Sample("", width, height, tuple(labels)), window)


def _choose(total: int, count: int, seed: int) -> list[int]:
    """Returns up to `count` random positions below `total`, in order."""
    return sorted(np.random.default_rng(seed).permutation(total)[:count].tolist())
