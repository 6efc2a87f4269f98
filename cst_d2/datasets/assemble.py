"""Checks labels against their images: what is usable becomes a data set, and the rest becomes its problems."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cst_d2.datasets.labels import Labels, Record
from cst_d2.datasets.paths import folded, parts
from cst_d2.datasets.review import Reviewed, with_states
from cst_d2.datasets.stated_sizes import Mismatch, find_mismatch, upright_annotations
from cst_d2.media.images import Header, UnreadableImage, count_frames, read_header
from cst_d2.splitting.identity import inspect_images
from cst_d2.structures.dataset import Annotation, Dataset, Problem, Sample
from cst_d2.structures.masks import Mask

_EDGE_TOLERANCE = 1.0  # pixels by which a box may cross the image's edge without being reported


def assemble(labels: Labels, *, decode: bool) -> Dataset:
    """Makes a data set of the records whose images are usable, with boxes in pixels of the upright images.

    Args:
        labels: What the label files say.
        decode: Decode every image to its end. Otherwise only headers are read, and a truncated image passes.

    Returns:
        The data set, whose `problems` name everything that was left out or put right.
    """
    problems = labels.all_problems()
    bare_images = [record.file for record in labels.records if record.relative and not record.has_label_file]
    if bare_images:
        message = f"images without a label file: {len(bare_images):,}, such as {bare_images[0]}"
        problems.append(Problem(str(labels.path), message))

    records = _with_own_image(labels.records, problems)
    files = [str(record.file) for record in records]
    headers = [header for _, header in inspect_images(files)] if decode else map(_header_or_cause, files)
    images, may_be_turned = [], []
    for record, file, header in zip(records, files, headers, strict=True):
        if isinstance(header, str):
            cause = header.strip().rstrip(".")
            problems.append(Problem(file, f"cannot be read as an image ({cause}); left out", (file,)))
            continue
        images.append((record, _sample(record, header, problems)))
        # A stated size shows whether the labelling tool heeded EXIF. The tools that mark reviews are known to.
        if header.orientation != 1 and record.annotations and not (any(record.size) or isinstance(record, Reviewed)):
            may_be_turned.append(file)

    if may_be_turned:
        message = (
            f"labelled images that EXIF turns: {len(may_be_turned):,}, such as {may_be_turned[0]}. The labels state "
            "no size, so they are taken to be of the upright image. If their tool ignored EXIF, they miss their objects"
        )
        problems.append(Problem(str(labels.path), message))
    if decode:
        problems += _unread_frames(labels, [sample for _, sample in images])
    problems += _classes_differing_in_case(labels)
    samples = with_states(labels, images)
    return Dataset(str(labels.path), labels.classes, samples, problems=problems, class_ids=labels.class_ids)


def _header_or_cause(file: str) -> Header | str:
    try:
        return read_header(file)
    except UnreadableImage as error:
        return str(error.__cause__)


def _unread_frames(labels: Labels, samples: list[Sample]) -> Iterator[Problem]:
    stacks = [sample.file for sample in samples if count_frames(sample.file) > 1]
    if stacks:
        message = (
            f"files with several pages or frames, of which only the first is read: {len(stacks):,}, such as "
            f"{stacks[0]}. As --unlabeled and in predict, each frame is an image"
        )
        yield Problem(str(labels.path), message)


def _classes_differing_in_case(labels: Labels) -> Iterator[Problem]:
    spellings = defaultdict(list)
    for name in labels.classes:
        spellings[folded(name)].append(name)
    for names in spellings.values():
        if len(names) > 1:
            yield Problem(str(labels.path), f"classes differ only in letter case: {', '.join(names)}")


def _with_own_image(records: list[Record], problems: list[Problem]) -> list[Record]:
    """Leaves out the records without an image, and those that only their base name led to another's image."""
    records_of_image = defaultdict(list)
    for record in records:
        records_of_image[record.file].append(record)
    owners_of_image = {file: _owners(file, own) for file, own in records_of_image.items() if file and len(own) > 1}

    def report(record: Record, fault: str, lost_images: tuple[str, ...] = ()) -> None:
        problems.append(Problem(str(record.source), f"the image {record.name} {fault}", lost_images))

    kept, seen = [], set()
    for record in records:
        if record.file is None:
            report(record, "was not found, or several files could be meant; left out")
            continue
        owners = owners_of_image.get(record.file)
        if owners is not None and owners != {_reference(record)}:
            lost_images = () if len(owners) == 1 else (str(record.file),)
            report(record, f"cannot be told from another that leads to {record.file}; left out", lost_images)
            continue
        if record.file in seen:
            report(record, "is listed more than once")
        seen.add(record.file)
        kept.append(record)
    return kept


def _reference(record: Record) -> tuple[Path, str]:
    """Returns the label file, and the path by which it names the image."""
    return record.source, "/".join(parts(record.name))


def _owners(file: Path, records: list[Record]) -> set[tuple[Path, str]]:
    """Returns those of the references to `file` that spell out the end of its path, or else the only one."""
    references = {_reference(record) for record in records}
    if len(references) == 1:
        return references
    return {(source, name) for source, name in references if f"/{file.as_posix()}".endswith(f"/{name}")}


def _sample(record: Record, header: Header, problems: list[Problem]) -> Sample:
    mismatch = None if record.relative else find_mismatch(record, header)
    if mismatch and record.annotations:
        stated_width, stated_height = record.size
        sizes = f"is stated as {stated_width:g} × {stated_height:g} but is {header.width} × {header.height}"
        problems.append(Problem(str(record.source), f"{record.name} {sizes}; {mismatch.value}"))
    return Sample(
        str(record.file),
        header.width,
        header.height,
        _usable_annotations(record, header, problems),
        stated_size=record.size if mismatch is Mismatch.RESIZED else None,
    )


def _usable_annotations(record: Record, header: Header, problems: list[Problem]) -> tuple[Annotation, ...]:
    """Returns the annotations that have an area inside the image, clipped to it."""

    def report(place: str, fault: str) -> None:
        of_image = "" if record.relative else f" of {record.name}"
        problems.append(Problem(str(record.source), f"{place}{of_image} {fault}"))

    width, height = float(header.width), float(header.height)
    kept, repeated_places, seen = [], [], set()
    for (place, _), annotation in zip(record.annotations, upright_annotations(record, header), strict=True):
        x1, y1, x2, y2 = box = annotation.box
        clipped = max(0.0, x1), max(0.0, y1), min(width, x2), min(height, y2)
        if not all(map(math.isfinite, box)):
            report(place, "has a coordinate that is not a number; left out")
        elif x2 <= x1 or y2 <= y1:
            report(place, "has no width or no height; left out")
        elif clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            hint = " (YOLO takes fractions, not pixels)" if record.relative and place.startswith("line") else ""
            report(place, f"lies outside the image{hint}; left out")
        else:
            if annotation.mask and not _mask_fits(annotation.mask, box, header):
                report(place, "has a mask that does not fit its box; the box is kept")
                annotation = replace(annotation, mask=None)
            if max(-x1, -y1, x2 - width, y2 - height) > _EDGE_TOLERANCE:
                report(place, "crosses the edge of the image; clipped")
            if (box, annotation.category) in seen:
                repeated_places.append(place)
            seen.add((box, annotation.category))
            kept.append(annotation if clipped == box else replace(annotation, box=clipped))
    if repeated_places:
        others = f", as do {len(repeated_places) - 1:,} more" if len(repeated_places) > 1 else ""
        report(repeated_places[0], f"repeats an earlier box{others}; kept")
    return tuple(kept)


def _mask_fits(mask: Mask, box: tuple[float, float, float, float], header: Header) -> bool:
    """Tests loosely whether a mask fits its box, which it does not if it is empty, turned or in other units."""
    left, top, right, bottom = mask.bounds(header.height, header.width)
    x1, y1, x2, y2 = box
    return _spans_overlap(left, right, x1, x2) and _spans_overlap(top, bottom, y1, y2)


def _spans_overlap(start: float, end: float, other_start: float, other_end: float) -> bool:
    """Tests whether two intervals have an IoU above a quarter."""
    shared = min(end, other_end) - max(start, other_start)
    covered = max(end, other_end) - min(start, other_start)
    return shared > covered / 4
