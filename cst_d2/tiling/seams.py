"""Joins the detections of overlapping tiles into those of their image.

This is neither NMS nor a fusion of whole boxes: a tile may show only a part of an object, so two boxes are compared
within the area that both tiles show, and parts are put together.
"""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from cst_d2.structures.boxes import areas, box_iou, intersections
from cst_d2.structures.detections import Detections
from cst_d2.tiling.geometry import clip_to_window, longer_sides, spans, windows

CUT_MARGIN = 0.02  # of a tile's side: a box this close to a seam may be a part of its object
_FADE = 0.2  # of a tile's side: towards a seam, the tile's weight falls to 0 over this distance
_SAME_IOU = 0.5  # of two boxes of one object
_INSIDE = 0.8  # the share of a box that must lie within another for it to be a part of that


def join_tiles(by_tile: Sequence[Detections], width: int, height: int, side: int) -> Detections:
    """Returns one detection for each object in an image, best first.

    An object's box is the mean of those that no seam cuts, or else the box around its parts. Its score is the mean
    over all tiles that show it, one that missed it counting 0, and each tile weighted by how well it shows it. So a
    threshold means what it does on a small image, and a part that a tile mistook for an object gets a low score.

    Args:
        by_tile: The detections in each of `windows(width, height, side)`, in the pixels of the image.
        width: Of the image.
        height: Of the image.
        side: Of a tile.
    """
    tiles = windows(width, height, side)
    parts = _concatenated(by_tile)
    tile_of_part = np.repeat(np.arange(len(tiles)), [len(detections) for detections in by_tile])
    leaders, object_of_part = np.unique(_leaders(by_tile, tiles, tile_of_part), return_inverse=True)

    # A box is trusted by its score and by its distance from the nearest seam. The image's own edges are no seams.
    own_tiles = tiles[tile_of_part]
    is_seam = own_tiles != [0, 0, width, height]
    clearances = np.where(is_seam, np.abs(parts.boxes - own_tiles) / side, _FADE).min(axis=1, initial=_FADE)
    trust = parts.scores * clearances * (clearances > CUT_MARGIN)
    boxes = _joined_boxes(parts.boxes, trust, object_of_part, leaders)

    row_of_part, column_of_part = np.divmod(tile_of_part, len(spans(width, side)))
    column_shares = _tile_shares(boxes[:, 0::2], width, side, object_of_part, column_of_part)
    row_shares = _tile_shares(boxes[:, 1::2], height, side, object_of_part, row_of_part)
    scores = np.bincount(object_of_part, column_shares * row_shares * parts.scores, len(leaders)).clip(max=1)

    masks = _joined_masks(parts, boxes, object_of_part)
    return best_first([Detections(boxes.astype(np.float32), scores.astype(np.float32), parts.classes[leaders], masks)])


def with_large_objects(joined: Detections, whole: Detections, side: int) -> Detections:
    """Adds the objects that no tile can hold, in place of their large parts.

    Args:
        joined: What `join_tiles` gave.
        whole: The detections in the whole image.
        side: Of a tile.
    """
    large = whole[longer_sides(whole.boxes) > side]
    part_rows = np.flatnonzero(longer_sides(joined.boxes) > side / 2)
    parts = joined[part_rows]

    # These are (parts, large objects).
    same_class = parts.classes[:, None] == large.classes
    same_object = same_class & (box_iou(parts.boxes, large.boxes) > _SAME_IOU)
    part_is_better = parts.scores[:, None] > large.scores
    part_is_not_far_better = parts.scores[:, None] < 2 * large.scores

    is_added = ~(same_object & part_is_better).any(axis=0)
    is_replaced = (same_class & lie_inside(parts.boxes, large.boxes) & is_added & part_is_not_far_better).any(axis=1)
    kept_rows = np.delete(np.arange(len(joined)), part_rows[is_replaced])
    return best_first([joined[kept_rows], large[is_added]])


def best_first(groups: Sequence[Detections]) -> Detections:
    """Returns the detections of all `groups` together, sorted by falling score."""
    detections = _concatenated(groups)
    return detections[np.argsort(-detections.scores, kind="stable")]


def shares_inside(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the (A, B) shares of the areas of (A, 4) `boxes` that lie within (B, 4) `others`."""
    return intersections(boxes, others) / areas(boxes).clip(min=1e-6)[:, None]


def lie_inside(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Says, as (A, B), which of (A, 4) `boxes` lie mostly within which of (B, 4) `others`."""
    return shares_inside(boxes, others) > _INSIDE


def _concatenated(groups: Sequence[Detections]) -> Detections:
    masks = [group.masks for group in groups if group.masks is not None]
    return Detections(
        boxes=np.concatenate([group.boxes for group in groups]),
        scores=np.concatenate([group.scores for group in groups]),
        classes=np.concatenate([group.classes for group in groups]),
        masks=np.concatenate(masks) if masks else None,
    )


def _leaders(by_tile: Sequence[Detections], tiles: np.ndarray, tile_of_part: np.ndarray) -> np.ndarray:
    """Groups the parts into objects, the surest pairs first. An object has at most one part in each tile.

    Returns:
        For each part, the position of the part that stands for its object.
    """
    leaders = np.arange(len(tile_of_part))
    members_by_leader: dict[int, list[int]] = {}
    for _, first, second in sorted(_matching_pairs(by_tile, tiles), reverse=True):
        first_members = members_by_leader.get(leaders[first], [first])
        second_members = members_by_leader.get(leaders[second], [second])
        if set(tile_of_part[first_members]).isdisjoint(tile_of_part[second_members]):
            leaders[second_members] = leaders[first]
            members_by_leader[leaders[first]] = first_members + second_members
    return leaders


def _matching_pairs(by_tile: Sequence[Detections], tiles: np.ndarray) -> Iterator[tuple[float, int, int]]:
    """Yields how surely two detections in different tiles are one object, and their positions among all detections."""
    offsets = np.cumsum([0, *map(len, by_tile)])
    for first_tile, window in enumerate(tiles):
        later_overlaps = intersections(window[None], tiles[first_tile + 1 :])[0]
        for second_tile in (first_tile + 1 + np.flatnonzero(later_overlaps)).tolist():
            overlap = clip_to_window(window, tiles[second_tile])
            first_rows, first = _within(by_tile[first_tile], overlap)
            second_rows, second = _within(by_tile[second_tile], overlap)
            iou = box_iou(first.boxes, second.boxes)
            rows, columns = np.nonzero((iou >= _SAME_IOU) & (first.classes[:, None] == second.classes))
            sureness = iou[rows, columns] ** 2 * first.scores[rows] * second.scores[columns]
            first_positions = offsets[first_tile] + first_rows[rows]
            second_positions = offsets[second_tile] + second_rows[columns]
            yield from zip(sureness.tolist(), first_positions.tolist(), second_positions.tolist(), strict=True)


def _within(detections: Detections, window: np.ndarray) -> tuple[np.ndarray, Detections]:
    """Returns the positions of the detections that reach into a window, and those detections, clipped to it."""
    boxes = clip_to_window(detections.boxes, window)
    rows = np.flatnonzero(areas(boxes))
    return rows, Detections(boxes[rows], detections.scores[rows], detections.classes[rows])


def _joined_boxes(boxes: np.ndarray, trust: np.ndarray, object_of_part: np.ndarray, leaders: np.ndarray) -> np.ndarray:
    """Returns (objects, 4): the mean of each one's `boxes` by `trust`, or the box around them if none is trusted."""
    joined = boxes[leaders].astype(np.float64)
    np.minimum.at(joined[:, :2], object_of_part, boxes[:, :2])
    np.maximum.at(joined[:, 2:], object_of_part, boxes[:, 2:])
    weighted_sums = [np.bincount(object_of_part, trust * coordinate, len(leaders)) for coordinate in boxes.T]
    total_trust = np.bincount(object_of_part, trust, len(leaders))[:, None]
    return np.divide(np.stack(weighted_sums, axis=1), total_trust, out=joined, where=total_trust > 0)


def _tile_shares(
    extents: np.ndarray, length: int, side: int, object_of_part: np.ndarray, span_of_part: np.ndarray
) -> np.ndarray:
    """Returns the share that each part's tile has, along one axis, among all the tiles that show its object.

    A tile's weight fades towards its seams. Its weight for an object is the square of that, summed over the object.

    Args:
        extents: (objects, 2), where each starts and ends.
        length: Of the image.
        side: Of a tile.
        object_of_part: (parts,) positions in `extents`.
        span_of_part: (parts,) positions in `spans(length, side)`.
    """
    own_weights = np.zeros(len(object_of_part))
    total_weights = np.zeros(len(extents))
    for index, (start, end) in enumerate(spans(length, side)):
        positions = np.arange(start, end + 1)
        seam_distances = np.full(len(positions), side)
        if start > 0:
            seam_distances = np.minimum(seam_distances, positions - start)
        if end < length:
            seam_distances = np.minimum(seam_distances, end - positions)
        cumulative_weights = (seam_distances / (_FADE * side)).clip(1e-3, 1).cumsum()
        at_start, at_end = np.interp(extents, positions, cumulative_weights).T
        weights = (at_end - at_start) ** 2
        is_in_span = span_of_part == index
        own_weights[is_in_span] = weights[object_of_part[is_in_span]]
        total_weights += weights
    return own_weights / total_weights[object_of_part].clip(min=1e-30)


def _joined_masks(parts: Detections, boxes: np.ndarray, object_of_part: np.ndarray) -> np.ndarray | None:
    """Returns, on a grid over each of the joined `boxes`, the highest probability that any of its parts gives."""
    if parts.masks is None:
        return None
    cells = parts.masks.shape[1]
    masks = np.zeros((len(boxes), cells, cells), np.uint8)
    for part_mask, part_box, index in zip(parts.masks, parts.boxes, object_of_part, strict=True):
        object_size = np.maximum(boxes[index, 2:] - boxes[index, :2], 1e-6)
        scale = (part_box[2:] - part_box[:2]) / object_size
        shift = (part_box[:2] - boxes[index, :2]) / object_size * cells
        part_to_object = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])  # between the cells' centres
        np.maximum(masks[index], cv2.warpAffine(part_mask, part_to_object, (cells, cells)), out=masks[index])
    return masks
