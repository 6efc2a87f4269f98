"""Label Studio's own JSON: a list of tasks, in full or as JSON-MIN."""

from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from cst_d2.datasets.finder import Finder
from cst_d2.datasets.labels import Files, Labels, Record, flag, looks_like, parsing, read_json, stated_size
from cst_d2.datasets.paths import descend
from cst_d2.datasets.review import Reviewed
from cst_d2.datasets.shapes import Shape, as_objects, ellipse, enclosing, rotated_box
from cst_d2.media.images import IMAGE_SUFFIXES
from cst_d2.utils.output_folders import output_around

SIGN = rb'\A[^\[{]{0,99}\[\s*\{[\s\S]*"(annotations|predictions|data|annotation_id)"\s*:'


def find(path: Path, files: Files) -> list[Path]:
    return [file for file in files[".json"] if looks_like(file, SIGN)]


def read(path: Path, images: Path | None) -> Labels:
    labels = Labels(path)
    tasks: dict[str, list[dict[str, Any]]] = {}  # each image's annotations; JSON-MIN repeats the task for each
    with parsing(path):
        for number, task in enumerate(read_json(path), start=1):
            with labels.skipping(path, f"task {number}"):
                annotations = _annotations(task)
                tasks.setdefault(_image(task.get("data", task)), []).extend(annotations)
    places = [path.parent, *(descend(path.parent, name) for name in ("images", "upload", path.stem))]
    places += (
        [out.parent] if (out := output_around(path)) else []
    )  # our tasks start there, and may be of several folders
    unlabeled = {}
    for (name, annotations), file in zip(tasks.items(), Finder().locate(list(tasks), places, images), strict=True):
        if not annotations:
            unlabeled[name] = file
            continue
        with labels.skipping(path, f"the task of {name}"):
            record = Reviewed(path, name, file, relative=True)
            if len(annotations) > 1:
                record.note(f"{name} has {len(annotations)} annotations; the ground truth, or else the latest, is used")
            chosen = max(annotations[::-1], key=lambda a: (flag(a.get("ground_truth")), str(a.get("updated_at") or "")))
            _add_regions(record, chosen.get("result") or [], labels)
            labels.records.append(record)
    cause = "tasks that were skipped, or have no annotation or only predictions, are left out"
    labels.leave_out((file or Path(name) for name, file in unlabeled.items()), cause)
    labels.reorder(sorted(labels.classes))
    return labels


def _annotations(task: dict[str, Any]) -> list[dict[str, Any]]:
    if "data" in task:
        return [each for each in task.get("annotations") or [] if not flag(each.get("was_cancelled"))]
    lists = (value for value in task.values() if isinstance(value, list))
    regions = [region | {"value": region} for each in lists for region in each if isinstance(region, dict)]
    return [task | {"result": regions}] if regions or task.get("annotation_id") else []


def _image(data: dict[str, Any]) -> str:
    """The path in an upload's, a local file's or a bucket's URL."""
    urls = (urlsplit(value.strip().replace("#", "%23")) for value in data.values() if isinstance(value, str))
    names = [parse_qs(url.query.replace("+", "%2B")).get("d", [unquote(url.path)])[0] for url in urls]
    if not (names := [name for name in names if Path(name).suffix.lower() in IMAGE_SUFFIXES]):
        raise ValueError("its data names no image file")
    if len(set(names)) > 1 and "image" in data and len(data) > 1:
        return _image({"image": data["image"]})
    return names[0]


def _add_regions(record: Record, results: list[dict[str, Any]], labels: Labels) -> None:
    """Coordinates are percentages of the image. A region and its label may be two results with one id."""
    regions: dict[object, dict[str, Any]] = {}
    for number, result in enumerate(results):
        value = (result.get("value") or {}) | {key: result.get(key) for key in ("original_width", "original_height")}
        if value.keys() & {"x", "points", "rle"}:  # and not a choice, a text or a relation
            key = str(result.get("id") or number)
            regions[key] = regions.get(key, {}) | value
    shapes = []
    for number, value in enumerate(regions.values(), start=1):
        with labels.skipping(record.source, f"region {number} of {record.name}", record):
            if "rle" in value or not value.keys() & {"points", "height", "radiusX"}:
                record.note(f"region {number} of {record.name} is a brush mask or a key point, which is not read")
                continue
            names = [name for key, each in value.items() if key.endswith("labels") for name in each]
            if not names:
                raise ValueError("it has no label")
            if len(set(names)) > 1:
                record.note(f"region {number} of {record.name} has several labels; {names[0]} is used")
            box, outline = _geometry(value)
            shapes.append(
                Shape(f"region {number} of {record.name}", labels.category(names[0]), enclosing(box), outline)
            )
    record.annotations = as_objects(shapes)


def _geometry(value: dict[str, Any]) -> tuple[list[float], list[float]]:
    """The box and the outline, in fractions of the image."""
    if "points" in value:
        outline = [float(each) / 100 for x, y in value["points"] for each in (x, y)]
        return outline, outline
    degrees = float(value.get("rotation") or 0)
    size = stated_size(value["original_width"], value["original_height"]) if degrees else (1, 1)
    if not all(size):
        raise ValueError("it is rotated, but has no original_width and original_height")
    keys = ("x", "y", "radiusX", "radiusY") if "radiusX" in value else ("x", "y", "width", "height")
    x, y, across, down = (float(value[key]) / 100 * size[at % 2] for at, key in enumerate(keys))
    if "radiusX" in value:
        box, outline = ellipse(x, y, across, down, degrees)
    else:
        box, outline = rotated_box((x, y, x + across, y + down), degrees, (x, y)), []
    return [v / size[at % 2] for at, v in enumerate(box)], [v / size[at % 2] for at, v in enumerate(outline)]
