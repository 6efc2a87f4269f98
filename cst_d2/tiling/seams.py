"""Joins the detections of overlapping tiles into those of their image."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from cst_d2.structures.boxes import areas, box_iou, intersections
from cst_d2.structures.detections import Detections
from cst_d2.tiling.geometry import spans, windows

_SAME_IOU = 0.5  # of two tiles' boxes, within the area that both tiles show
_CUT = 0.02  # a box this close to a seam, as a share of the tile's side, may be a part of its object
_FADE = 0.2  # of a tile's side: towards a seam, its weight falls to 0 over this distance
_POWER = 2


def merged(parts: Sequence[Detections]) -> Detections:
    """All of them, best first."""
    every = _concatenated(parts)
    return every[np.argsort(-every.scores, kind="stable")]


def _concatenated(parts: Sequence[Detections]) -> Detections:
    masks = [part.masks for part in parts if part.masks is not None]
    boxes, scores, classes = map(np.concatenate, zip(*((p.boxes, p.scores, p.classes) for p in parts), strict=True))
    return Detections(boxes, scores, classes, np.concatenate(masks) if masks else None)


def join_tiles(found: Sequence[Detections], width: int, height: int, side: int) -> Detections:
    """One detection for each object, best first. `found` has those of each of the `windows`, in the image's pixels.

    An object's box is the mean of those that no seam cuts, or else the box around its parts. Its score is the mean
    over all tiles that show it, one that missed it counting 0, and each tile weighted by how well it shows it. So a
    threshold means what it does on a small image, and a part that a tile mistook for an object gets a low score.
    """
    tiles, every = windows(width, height, side), _concatenated(found)
    tile = np.repeat(np.arange(len(tiles)), [len(each) for each in found])
    first, group = np.unique(_groups(found, tiles, tile), return_inverse=True)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, values, len(first))

    is_seam = tiles[tile] != [0, 0, width, height]
    clearance = np.where(is_seam, np.abs(every.boxes - tiles[tile]) / side, _FADE).min(axis=1, initial=_FADE)
    trust = every.scores * clearance * (clearance > _CUT)
    boxes = every.boxes[first].astype(np.float64)
    np.minimum.at(boxes[:, :2], group, every.boxes[:, :2])
    np.maximum.at(boxes[:, 2:], group, every.boxes[:, 2:])
    sums, weights = np.stack([total(trust * corner) for corner in every.boxes.T], axis=1), total(trust)[:, None]
    np.divide(sums, weights, out=boxes, where=weights > 0)

    row, column = np.divmod(tile, len(spans(width, side)))
    shares = _shares(boxes[:, 0::2], width, side, group, column) * _shares(boxes[:, 1::2], height, side, group, row)
    scores, masks = total(shares * every.scores).clip(max=1).astype(np.float32), _masks(every, boxes, group)
    return merged([Detections(boxes.astype(np.float32), scores, every.classes[first], masks)])


def with_large_objects(joined: Detections, whole: Detections, side: int) -> Detections:
    """Adds the detections in the `whole` image that no tile can hold, in place of their large parts in `joined`."""
    large = whole[np.ptp(whole.boxes.reshape(-1, 2, 2), axis=1).max(axis=1) > side]
    rows = np.flatnonzero(np.ptp(joined.boxes.reshape(-1, 2, 2), axis=1).max(axis=1) > side / 2)
    parts = joined[rows]
    alike = parts.classes[:, None] == large.classes
    better = (alike & (box_iou(parts.boxes, large.boxes) > _SAME_IOU) & (parts.scores[:, None] > large.scores)).any(0)
    inside = intersections(parts.boxes, large.boxes) > 0.8 * areas(parts.boxes)[:, None]
    replaced = (alike & inside & ~better & (parts.scores[:, None] < 2 * large.scores)).any(axis=1)
    return merged([joined[np.delete(np.arange(len(joined)), rows[replaced])], large[~better]])


def _groups(found: Sequence[Detections], tiles: np.ndarray, tile: np.ndarray) -> np.ndarray:
    """For each detection, the position of one that stands for its object. An object has at most one in each tile."""
    group = np.arange(len(tile))
    members: dict[int, list[int]] = {}
    for _, one, other in sorted(_pairs(found, tiles), reverse=True):
        ours, theirs = (members.get(group[each], [each]) for each in (one, other))
        if set(tile[ours]).isdisjoint(tile[theirs]):
            group[theirs] = group[one]
            members[group[one]] = ours + theirs
    return group


def _pairs(found: Sequence[Detections], tiles: np.ndarray) -> Iterator[tuple[float, int, int]]:
    """How surely two detections in different tiles are one object, and their positions among all detections."""
    starts = np.cumsum([0, *map(len, found)])
    for one, window in enumerate(tiles):
        for other in one + 1 + np.flatnonzero(intersections(window[None], tiles[one + 1 :])[0]):
            low, high = np.maximum(window, tiles[other])[[0, 1, 0, 1]], np.minimum(window, tiles[other])[[2, 3, 2, 3]]
            ours, theirs = (found[int(each)].boxes.clip(low, high) for each in (one, other))
            rows, columns = np.flatnonzero(areas(ours)), np.flatnonzero(areas(theirs))
            iou, a, b = box_iou(ours[rows], theirs[columns]), found[int(one)][rows], found[int(other)][columns]
            row, column = np.nonzero((iou >= _SAME_IOU) & (a.classes[:, None] == b.classes))
            sureness = iou[row, column] ** 2 * a.scores[row] * b.scores[column]
            positions = starts[one] + rows[row], starts[other] + columns[column]
            yield from zip(sureness.tolist(), *(each.tolist() for each in positions), strict=True)


def _shares(extents: np.ndarray, length: int, side: int, group: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Along one axis: for each detection, the weight of its tile's `place` among those of all tiles on its object.

    `extents` (objects, 2) are where each starts and ends. A weight is the mean of the tile's fading over that extent.
    """
    own, everyones = np.zeros(len(group)), np.zeros(len(extents))
    for index, (start, end) in enumerate(spans(length, side)):
        edges = np.arange(start, end + 1)
        inward = np.minimum(edges - start if start else side, end - edges if end < length else side)
        integral = (np.broadcast_to(inward, edges.shape) / (_FADE * side)).clip(1e-3, 1).cumsum()
        weights = np.diff(np.interp(extents, edges, integral))[:, 0] ** _POWER
        own[place == index], everyones = weights[group[place == index]], everyones + weights
    return own / everyones[group].clip(min=1e-30)


def _masks(parts: Detections, boxes: np.ndarray, group: np.ndarray) -> np.ndarray | None:
    """On a grid over each of the joined `boxes`, the highest probability that any of its parts gives."""
    if parts.masks is None:
        return None
    cells = parts.masks.shape[1]
    masks = np.zeros((len(boxes), cells, cells), np.uint8)
    for mask, box, at in zip(parts.masks, parts.boxes, group, strict=True):
        size = np.maximum(boxes[at, 2:] - boxes[at, :2], 1e-6)
        scale, shift = (box[2:] - box[:2]) / size, (box[:2] - boxes[at, :2]) / size * cells
        move = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])
        np.maximum(masks[at], cv2.warpAffine(mask, move, (cells, cells)), out=masks[at])
    return masks
