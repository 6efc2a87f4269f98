"""Recognises formats of labels that are not read, so that a message can name them."""

from pathlib import Path

from cst_d2.datasets.parsers import looks_like

CONVERT = "Export or convert the labels to COCO JSON, or to a CSV table of boxes."

_BY_SUFFIX = {
    ".geojson": "GeoJSON",
    ".shp": "a shapefile",
    ".gpkg": "a GeoPackage",
    ".tfrecord": "TFRecord",
    ".record": "TFRecord",
    ".parquet": "Parquet",
    ".xlsx": "an Excel workbook",
    ".xls": "an Excel workbook",
    ".ods": "an OpenDocument spreadsheet",
}
_BY_CONTENT = {
    "VIA (the VGG Image Annotator)": rb'"_via_|shape_attributes',
    "MegaDetector": rb'"detection_categories"\s*:',
    "GeoJSON": rb'"type"\s*:\s*"Feature(Collection)?"',
    "Supervisely": rb'"classTitle"\s*:',
    "Labelbox": rb'"data_row"\s*:|"Labeled Data"\s*:',
    "Datumaro": rb'"label_id"\s*:',
    "Create ML": rb'"coordinates"\s*:\s*\{',
    "Scalabel": rb'"box2d"\s*:',
}
_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv")

SUFFIXES = (*_BY_SUFFIX, *_TEXT_SUFFIXES)


def foreign_format(file: Path) -> str | None:
    """Names the format of a file, such as "GeoJSON", if it is one that may hold labels and is not read."""
    suffix = file.suffix.lower()
    if suffix not in _TEXT_SUFFIXES:
        return _BY_SUFFIX.get(suffix)
    return next((name for name, sign in _BY_CONTENT.items() if looks_like(file, sign)), None)


def refusal(file: Path, format_name: str) -> str:
    """Returns the message that refuses a file in a foreign format, with the way out."""
    return f"{file} is in a format that is not read: {format_name}. {CONVERT}"
