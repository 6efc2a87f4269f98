"""Cuts large training images into overlapping tiles, which the loaders then read as images of their own."""

import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm
from PIL import Image

from cst_d2.data.splits import TrainingData
from cst_d2.media.images import read_image, resize
from cst_d2.structures.boxes import intersections
from cst_d2.structures.dataset import Annotation, Sample, as_arrays
from cst_d2.structures.masks import Runs
from cst_d2.tiling.geometry import windows
from cst_d2.tiling.sizes import labeled_sides, long_side, unlabeled_sides
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
Tile = tuple[Sample, np.ndarray]  # with its corners in the image that it is from
_FEWEST = 4  # tiles of an image, where not all are kept
_MOST_UNLABELED = 20_000  # tiles, which bounds the disk space


def as_trained(cfg: CfgNode, samples: Sequence[Sample]) -> list[Sample]:
    """Labelled `samples` with the large ones replaced by their tiles, for planning: the tiles have no files."""
    return TiledData(cfg, TrainingData([], list(samples), [])).data.labeled


def fullest_tile(cfg: CfgNode, sample: Sample, image: np.ndarray) -> tuple[Sample, np.ndarray]:
    """Of a labelled image that is cut up, the tile with most objects, and its pixels. Cut objects become crowds."""
    if (side := labeled_sides(cfg, [sample])[0]) == long_side(sample):
        return sample, image
    tiles = (tile for tile in _labeled_tiles(cfg, sample, side, 0) if max(tile[1][2:] - tile[1][:2]) <= side)
    own, _ = tile = max(tiles, key=lambda tile: len(tile[0].annotations))
    boxes = as_arrays(own.annotations)[0]
    cut = (boxes != boxes.clip(0, [own.width, own.height] * 2)).any(axis=1).tolist()
    labels = (replace(label, crowd=is_cut) for label, is_cut in zip(own.annotations, cut, strict=True))
    return replace(own, annotations=tuple(labels)), _pixels(image, tile)


def _labeled_tiles(cfg: CfgNode, sample: Sample, side: int, seed: int) -> list[Tile]:
    """Every tile that shows an object, and up to half as many empty ones. The image too, if an object fits no tile."""
    places, boxes = windows(sample.width, sample.height, side), as_arrays(objects := sample.objects)[0]
    if (boxes[:, 2:] - boxes[:, :2] > side).any():
        places = np.vstack([places, [0, 0, sample.width, sample.height]])
    shown = ([objects[at] for at in np.flatnonzero(intersections(place[None], boxes))] for place in places)
    tiles = [_tile(cfg, sample, place, own) for place, own in zip(places, shown, strict=True)]
    empty, full = ([tile for tile in tiles if bool(tile[0].annotations) == wanted] for wanted in (False, True))
    return full + [empty[at] for at in _some(len(empty), max(_FEWEST, len(full) // 2), seed)]


def _tile(cfg: CfgNode, sample: Sample, window: np.ndarray, objects: Sequence[Annotation] = ()) -> Tile:
    """With no more pixels than a view can use. Its boxes are not clipped, so the mapper knows how much is cut off."""
    size = window[2:] - window[:2]
    kept = np.ceil(size * min(1, cfg.INPUT.ZOOM[1] * cfg.INPUT.MAX_SIZE_TRAIN / size.max())).astype(int)
    boxes = (as_arrays(list(objects))[0] - np.tile(window[:2], 2)) * np.tile(kept / size, 2)
    labels = []
    for label, box in zip(objects, boxes.tolist(), strict=True):
        mask = None
        if label.mask and cfg.MODEL.MASK_ON:
            mask = Runs.from_pixels(label.mask.crop(window.tolist(), (sample.height, sample.width), int(kept.max())))
        labels.append(Annotation(tuple(box), label.category, mask=mask))
    return Sample("", int(kept[0]), int(kept[1]), tuple(labels)), window


def _pixels(image: np.ndarray, tile: Tile) -> np.ndarray:
    own, (x1, y1, x2, y2) = tile
    return resize(np.ascontiguousarray(image[y1:y2, x1:x2]), own.height, own.width)


def _some(total: int, count: int, seed: int) -> list[int]:
    return sorted(np.random.default_rng(seed).permutation(total)[:count].tolist())


class TiledData:
    """`data` is the `given` data with tiles in place of its large images. Their files exist while `written`."""

    def __init__(self, cfg: CfgNode, given: TrainingData) -> None:
        self._cfg, self.given, self._folder = cfg, given, Path(cfg.OUTPUT_DIR) / ".tiles"
        self._images: list[tuple[Sample, list[Tile]]] = []  # those that are cut
        every = given.labeled + given.model_labeled
        sides = list(zip(every, labeled_sides(cfg, every), strict=True))
        labeled, model_labeled = sides[: len(given.labeled)], sides[len(given.labeled) :]
        unlabeled = list(zip(given.unlabeled, unlabeled_sides(cfg, given.unlabeled, labeled), strict=True))
        self.data = TrainingData(
            given.classes, self._labeled(labeled), self._unlabeled(unlabeled), self._labeled(model_labeled)
        )

    def _labeled(self, images: list[tuple[Sample, int]]) -> list[Sample]:
        samples = []
        for index, (image, side) in enumerate(images):
            is_whole = side == long_side(image)
            samples += [image] if is_whole else self._add(image, _labeled_tiles(self._cfg, image, side, index))
        return samples

    def _unlabeled(self, images: list[tuple[Sample, int]]) -> list[Sample]:
        """No more tiles than the run can draw, from as many images as possible."""
        solver, large = self._cfg.SOLVER, [(image, side) for image, side in images if side < long_side(image)]
        room = max(_FEWEST, min(solver.MAX_ITER * solver.IMG_PER_BATCH_UNLABEL, _MOST_UNLABELED))
        samples = [image for image, side in images if side == long_side(image)]
        for index in (chosen := _some(len(large), room // _FEWEST, self._cfg.SEED)):
            image, side = large[index]
            places = windows(image.width, image.height, side)
            places = places[_some(len(places), math.ceil(room / len(chosen)), index)]
            samples += self._add(image, [_tile(self._cfg, image, place) for place in places])
        return samples

    def _add(self, image: Sample, tiles: list[Tile]) -> list[Sample]:
        stem = self._folder / f"{len(self._images)}_{Path(image.file).stem[:50]}"
        tiles = [(replace(own, file=f"{stem}_{number}.jpg"), place) for number, (own, place) in enumerate(tiles)]
        self._images.append((image, tiles))
        return [own for own, _ in tiles]

    @contextmanager
    def written(self) -> Iterator[None]:
        """Each process decodes its share of the large images, once. Every process must enter."""
        if self._images:
            count = sum(len(tiles) for _, tiles in self._images)
            logger.info(f"Cutting {len(self._images):,} large images into {count:,} tiles.")
        try:
            for image, tiles in self._images[comm.get_rank() :: comm.get_world_size()]:
                self._write(image, tiles)
            comm.synchronize()
            yield
        finally:
            if self._images and comm.is_main_process():
                shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, image: Sample, tiles: list[Tile]) -> None:
        self._folder.mkdir(exist_ok=True)
        try:
            pixels = read_image(image.file)
            if pixels.shape[:2] != (image.height, image.width):
                raise UserError(f"{image.file} is not of its stated size, {image.width}×{image.height}")
        except UserError as error:
            logger.warning("Left out: %s", error)
            return
        for tile in tiles:
            Image.fromarray(_pixels(pixels, tile)).save(tile[0].file, quality=95, subsampling=0)
