"""Reads Label Studio's own JSON: a list of tasks, in full or as JSON-MIN.

A task shows an image. Each of its annotations is one person's labelling, with a list of results, and the results that
share an id make a region. Coordinates are percentages of the upright image.

Of several annotations, the ground truth or else the latest counts. Predictions and cancelled annotations never do. In a
task with several images, a region goes to the image that its `to_name` names.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cst_d2.datasets.formats.finder import Finder, path_in_url
from cst_d2.datasets.labels import Files, Labels, Record
from cst_d2.datasets.parsers import flag, looks_like, parsing, read_json, stated_size
from cst_d2.datasets.paths import descend, suffix_of
from cst_d2.datasets.review import Reviewed
from cst_d2.datasets.shapes import Shape, as_objects, ellipse, enclosing, rotated_box
from cst_d2.media.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from cst_d2.utils.output_folders import output_around

_SIGN = rb'\A[^\[{]{0,99}\[\s*\{[\s\S]*"(annotations|predictions|data|annotation_id)"\s*:'

type _Json = dict[str, Any]


def find(path: Path, files: Files) -> list[Path]:
    """Returns the JSON files that are lists of tasks."""
    candidates = [file for file in files[".json"] if looks_like(file, _SIGN)]
    return [file for file in candidates if not looks_like(file, rb'"coordinates"\s*:\s*\{')]  # Create ML's


def read(path: Path, finder: Finder) -> Labels:
    """Reads one export and finds its images, less those that no person has labelled."""
    labels = Labels(path)
    annotations_by_image: dict[str, list[_Json]] = {}  # JSON-MIN repeats a task for each annotation
    with parsing(path):
        for number, task in enumerate(read_json(path), start=1):
            with labels.skipping(path, f"task {number}"):
                for name, annotations in _annotations_by_image(task).items():
                    annotations_by_image.setdefault(name, []).extend(annotations)

    files = finder.locate(list(annotations_by_image), _places(path))
    unlabeled = []
    for (name, annotations), file in zip(annotations_by_image.items(), files, strict=True):
        if not annotations:
            unlabeled.append(file or Path(name))
            continue
        with labels.skipping(path, f"the task of {name}"):
            record = Reviewed(path, name, file, relative=True)
            if len(annotations) > 1:
                record.note(f"{name} has {len(annotations)} annotations; the ground truth, or else the latest, is used")
            chosen = max(reversed(annotations), key=_authority)
            _add_regions(labels, record, chosen.get("result") or [])
            labels.records.append(record)
    labels.leave_out(unlabeled, "tasks that were skipped, or have no annotation or only predictions, are left out")
    labels.reorder(sorted(labels.classes))
    return labels


def _places(path: Path) -> list[Path]:
    places = [path.parent, *(descend(path.parent, name) for name in ("images", "upload", path.stem))]
    output = output_around(path)
    if output:  # the paths in our own tasks start beside it, and one project may hold those of several outputs
        places.append(output.parent)
    return places


def _authority(annotation: _Json) -> tuple[bool, str]:
    return flag(annotation.get("ground_truth")), str(annotation.get("updated_at") or "")


def _annotations_by_image(task: _Json) -> dict[str, list[_Json]]:
    """Returns a task's finished annotations under the path of each image that they are about."""
    annotations = _finished_annotations(task)
    images = _images(task.get("data", task))
    if len(set(images.values())) == 1:
        return dict.fromkeys(images.values(), annotations)

    # A result's `to_name` is the tag that shows its image. Tags are usually named after the keys of the task's data.
    results = [result for annotation in annotations for result in annotation.get("result") or []]
    tags = {result.get("to_name") for result in results if _is_region(result.get("value") or {})}
    if tags and tags <= images.keys():
        return {images[tag]: [_only_tag(annotation, tag) for annotation in annotations] for tag in sorted(tags)}
    if len(tags) <= 1 and "image" in images:
        return {images["image"]: annotations}
    if not tags:
        return dict.fromkeys(images.values(), annotations)
    raise ValueError(
        f"it shows several images ({', '.join(images)}), and the to_name of its regions does not say which they are "
        "on. Export the full JSON, with each Image tag named after its key in the data"
    )


def _only_tag(annotation: _Json, tag: str) -> _Json:
    return annotation | {
        "result": [result for result in annotation.get("result") or [] if result.get("to_name") == tag]
    }


def _finished_annotations(task: _Json) -> list[_Json]:
    if "data" in task:
        return [annotation for annotation in task.get("annotations") or [] if not flag(annotation.get("was_cancelled"))]
    # In JSON-MIN the task is the annotation, and its lists hold the results' values.
    lists = [value for value in task.values() if isinstance(value, list)]
    results = [value | {"value": value} for values in lists for value in values if isinstance(value, dict)]
    return [task | {"result": results}] if results or task.get("annotation_id") else []


def _images(data: _Json) -> dict[str, str]:
    """Returns the path of each image that a task's data names, by its key."""
    paths = {key: path_in_url(value.strip()) for key, value in data.items() if isinstance(value, str)}
    images = {key: path for key, path in paths.items() if suffix_of(path) in IMAGE_SUFFIXES}
    if images:
        return images
    if any(suffix_of(path) in VIDEO_SUFFIXES for path in paths.values()):
        raise ValueError("it is in Label Studio's video format, which is not read. Label the frames as images")
    raise ValueError("its data names no image file")


def _is_region(value: _Json) -> bool:
    """Tests whether a result is a shape in the image, and not a choice, a text or a relation."""
    return not value.keys().isdisjoint(("x", "points", "rle"))


def _add_regions(labels: Labels, record: Record, results: list[_Json]) -> None:
    regions: dict[str, _Json] = {}
    for number, result in enumerate(results):
        value = result.get("value") or {}
        if _is_region(value):
            size = {key: result.get(key) for key in ("original_width", "original_height")}
            region = regions.setdefault(str(result.get("id") or number), {})
            region |= value | size

    shapes = []
    for number, region in enumerate(regions.values(), start=1):
        place = f"region {number} of {record.name}"
        with labels.skipping(record.source, place, record):
            if "rle" in region or region.keys().isdisjoint(("points", "height", "radiusX")):
                record.note(f"{place} is a brush mask or a key point, which is not read")
                continue
            names = [name for key, listed in region.items() if key.endswith("labels") for name in listed]
            if not names:
                raise ValueError("it has no label")
            if len(set(names)) > 1:
                record.note(f"{place} has several labels; {names[0]} is used")
            points, outline = _geometry(region)
            shapes.append(Shape(place, labels.category(names[0]), enclosing(points), outline))
    record.annotations = as_objects(shapes)


def _geometry(region: _Json) -> tuple[list[float], list[float]]:
    """Returns the points that a region's box encloses, and its outline if it has one, in fractions of the image."""
    if "points" in region:
        outline = [float(value) / 100 for x, y in region["points"] for value in (x, y)]
        return outline, outline

    # A rotation is one in pixels, so it needs the image's shape.
    degrees = float(region.get("rotation") or 0)
    width, height = stated_size(region["original_width"], region["original_height"]) if degrees else (1, 1)
    if not width:
        raise ValueError("it is rotated, but has no original_width and original_height")

    def in_pixels(x_key: str, y_key: str) -> tuple[float, float]:
        return float(region[x_key]) / 100 * width, float(region[y_key]) / 100 * height

    def in_fractions(points: Sequence[float]) -> list[float]:
        return [value / (height if index % 2 else width) for index, value in enumerate(points)]

    x, y = in_pixels("x", "y")
    if "radiusX" in region:
        box, outline = ellipse(x, y, *in_pixels("radiusX", "radiusY"), degrees)
        return in_fractions(box), in_fractions(outline)
    box_width, box_height = in_pixels("width", "height")
    return in_fractions(rotated_box((x, y, x + box_width, y + box_height), degrees, pivot=(x, y))), []
