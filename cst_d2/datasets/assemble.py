"""Holding labels against their images: what is usable becomes a data set, and the rest its problems."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.paths import folded, parts
from cst_d2.datasets.shapes import Box
from cst_d2.media.images import TURNS, Header, UnreadableImage, read_header
from cst_d2.splitting.identity import inspect_images
from cst_d2.structures.dataset import Annotation, Dataset, Problem, Sample
from cst_d2.structures.masks import Polygons, Runs

_ROUNDING = 1.0  # pixels by which a box may cross the edge without a word


def assemble(labels: Labels, *, decode: bool) -> Dataset:
    """The records whose images are usable, with boxes in pixels. With `decode`, every image is decoded to its end."""
    problems = labels.all_problems()
    if bare := [record.file for record in labels.records if record.relative and record.source == record.file]:
        problems.append(Problem(str(labels.path), f"images without a label file: {len(bare):,}, such as {bare[0]}"))
    records = _with_own_image(labels.records, problems)
    samples, files = [], [str(record.file) for record in records]
    headers = (header for _, header in inspect_images(files)) if decode else map(_header, files)
    for record, file, header in zip(records, files, headers, strict=True):
        if isinstance(header, str):
            cause = header.strip().rstrip(".")
            problems.append(Problem(file, f"cannot be read as an image ({cause}); left out", (file,)))
        else:
            annotations = _usable(record, _in_pixels(record, header, problems), header, problems)
            scaled = not record.relative and record.size != header[:2] and _is_resized(record, header)
            stated = record.size if scaled else None
            has_labels = record.source != record.file
            samples.append(Sample(file, header.width, header.height, annotations, has_labels, stated))
    spellings = defaultdict(list)
    for name in labels.classes:
        spellings[folded(name)].append(name)
    for names in spellings.values():
        if len(names) > 1:
            problems.append(Problem(str(labels.path), f"classes differ only in letter case: {', '.join(names)}"))
    return Dataset(str(labels.path), labels.classes, samples, problems=problems, class_ids=labels.class_ids)


def _header(file: str) -> Header | str:
    try:
        return read_header(file)
    except UnreadableImage as error:
        return str(error.__cause__)


def _with_own_image(records: list[Record], problems: list[Problem]) -> list[Record]:
    """Leaves out those without an image, and those that only by their base name came to the image of another."""
    claims: dict[Path | None, set[tuple[Path, str]]] = defaultdict(set)
    uses = Counter(record.file for record in records)
    for record in records:
        if uses[record.file] > 1:
            claims[record.file].add(_claim(record))
    kept, seen = [], set()
    for record in records:
        fault: str | None
        lost: tuple[str, ...] = ()
        owners = (
            _spelling_out(record.file, claims[record.file]) if record.file and len(claims[record.file]) > 1 else None
        )
        if record.file is None:
            fault = "was not found, or several files could be meant; left out"
        elif owners is not None and owners != [_claim(record)]:
            fault = f"cannot be told from another that leads to {record.file}; left out"
            lost = (str(record.file),) * (len(owners) != 1)
        else:
            fault = "is listed more than once" if record.file in seen else None
            seen.add(record.file)
            kept.append(record)
        if fault:
            problems.append(Problem(str(record.source), f"the image {record.name} {fault}", lost))
    return kept


def _claim(record: Record) -> tuple[Path, str]:
    return record.source, "/".join(parts(record.name))


def _spelling_out(file: Path, claims: set[tuple[Path, str]]) -> list[tuple[Path, str]]:
    return [(source, name) for source, name in claims if f"/{file.as_posix()}".endswith(f"/{name}")]


def _in_pixels(record: Record, header: Header, problems: list[Problem]) -> list[Annotation]:
    """The record's labels on the upright image."""
    annotations = [annotation for _, annotation in record.annotations]
    width, height, _ = header
    if record.relative:  # a hundredth of a pixel hides the rounding of the fractions
        return [_scaled(each, width, height) for each in annotations]
    wide, high = record.size
    if not annotations or record.size in ((0, 0), (width, height)):
        return annotations
    if _ignores_exif(record, header):
        outcome = "its EXIF rotation is applied to the boxes"
        annotations = [_turned(each, header) for each in annotations]
    elif _is_resized(record, header):
        outcome = "the boxes are scaled to it"
        annotations = [_scaled(each, width / wide, height / high) for each in annotations]
    else:
        outcome = "the boxes are taken as written and may miss their objects"
    message = f"{record.name} is stated as {wide:g} × {high:g} but is {width} × {height}; {outcome}"
    problems.append(Problem(str(record.source), message))
    return annotations


def _ignores_exif(record: Record, header: Header) -> bool:
    return TURNS[header.orientation][0] and record.size == (header.height, header.width) != header[:2]


def _is_resized(record: Record, header: Header) -> bool:
    """The stated size has the image's shape, but for rounding."""
    (wide, high), (width, height, _) = record.size, header
    return wide >= 1 and high >= 1 and abs(wide * height - high * width) <= max(wide, high, width, height)


def as_stated(mask: Runs, record: Record) -> Runs:
    """A mask of the upright image, in the frame in which the record's boxes are written."""
    if record.size == (mask.width, mask.height):
        return mask
    header = read_header(str(record.file))
    if _ignores_exif(record, header):
        mirrored = np.flatnonzero(TURNS[header.orientation][:0:-1])
        return Runs.from_pixels(np.flip(mask.pixels(mask.height, mask.width), tuple(mirrored)).T)
    resized = _is_resized(record, header)
    return Runs.from_pixels(mask.pixels(round(record.size[1]), round(record.size[0]))) if resized else mask


def _scaled(label: Annotation, x: float, y: float) -> Annotation:
    x1, y1, x2, y2 = label.box
    box = round(x1 * x, 2), round(y1 * y, 2), round(x2 * x, 2), round(y2 * y, 2)
    mask = label.mask.moved(lambda points: points * (x, y)) if isinstance(label.mask, Polygons) else label.mask
    return replace(label, box=box, area=label.area and label.area * x * y, mask=mask)


def _turned(label: Annotation, header: Header) -> Annotation:
    """For the orientations that swap the axes."""
    mirrored = np.array(TURNS[header.orientation][1:])

    def turn(points: np.ndarray) -> np.ndarray:
        return np.where(mirrored, (header.width, header.height) - points[:, ::-1], points[:, ::-1])

    corners = turn(np.reshape(label.box, (2, 2)))
    (x1, y1), (x2, y2) = np.where(mirrored, corners[::-1], corners).tolist()
    mask = label.mask
    if isinstance(mask, Polygons):
        mask = mask.moved(turn)
    elif mask:
        mask = Runs.from_pixels(
            np.flip(mask.pixels(header.width, header.height).T, tuple(np.flatnonzero(mirrored[::-1])))
        )
    return replace(label, box=(x1, y1, x2, y2), mask=mask)


def _fits(bounds: list[float], box: Box) -> bool:
    """Loosely: it is for masks that are empty, or in other units or another frame than their boxes."""
    (left, top, right, bottom), (x1, y1, x2, y2) = bounds, box
    return _mostly_shared(left, right, x1, x2) and _mostly_shared(top, bottom, y1, y2)


def _mostly_shared(start: float, end: float, other_start: float, other_end: float) -> bool:
    return min(end, other_end) - max(start, other_start) > (max(end, other_end) - min(start, other_start)) / 4


def _usable(
    record: Record, annotations: list[Annotation], header: Header, problems: list[Problem]
) -> tuple[Annotation, ...]:
    kept, repeats, seen = [], [], set()
    image = "" if record.relative else f" of {record.name}"
    for (place, _), annotation in zip(record.annotations, annotations, strict=True):
        x1, y1, x2, y2 = box = annotation.box
        clipped = max(0.0, x1), max(0.0, y1), min(float(header.width), x2), min(float(header.height), y2)
        fault = None
        if not all(map(math.isfinite, box)):
            fault = "has a coordinate that is not a number; left out"
        elif x2 <= x1 or y2 <= y1:
            fault = "has no width or no height; left out"
        elif clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            fault = (
                f"lies outside the image{' (YOLO takes fractions, not pixels)' * place.startswith('line')}; left out"
            )
        else:
            if annotation.mask and not _fits(annotation.mask.bounds(header.height, header.width), box):
                fault = "has a mask that does not fit its box; the box is kept"
                annotation = replace(annotation, mask=None)
            kept.append(annotation if clipped == box else replace(annotation, box=clipped))
            if max(-x1, -y1, x2 - header.width, y2 - header.height) > _ROUNDING:
                fault = "crosses the edge of the image; clipped"
            if (box, annotation.category) in seen:
                repeats.append(place)
            seen.add((box, annotation.category))
        if fault:
            problems.append(Problem(str(record.source), f"{place}{image} {fault}"))
    if repeats:
        more = f", as do {len(repeats) - 1:,} more" if len(repeats) > 1 else ""
        problems.append(Problem(str(record.source), f"{repeats[0]}{image} repeats an earlier box{more}; kept"))
    return tuple(kept)
