"""A person's work in CVAT, done with its library datumaro, in that one's own Python: cvat_part.py FOLDER OUT."""

import sys

import datumaro as dm
from person import NEW_BOX, NEW_CLASS, action_on

source = dm.Dataset.import_from(sys.argv[1], "cvat")
labels = source.categories()[dm.AnnotationType.label]
new = labels.add(NEW_CLASS)
items = []
for item in source:
    assert item.media.has_data, f"{item.id} has no image"
    action, shapes = action_on(item.id), list(item.annotations)
    if action == "corrected":  # the tag stays
        shapes[0] = dm.Bbox(*NEW_BOX, label=new)
    elif action == "accepted":
        shapes = [shape for shape in shapes if shape.type == dm.AnnotationType.bbox]
    items.append(item.wrap(annotations=[] if action == "empty" else shapes, subset="default"))
edited = dm.Dataset.from_iterable(items, categories=source.categories())
edited.export(f"{sys.argv[2]}/cvat_XML", "cvat")
edited.export(f"{sys.argv[2]}/cvat_XML_WITH_IMAGES", "cvat", save_media=True)
for name, form in {"COCO": "coco_instances", "YOLO": "yolo", "VOC": "voc_detection"}.items():
    renamed = dm.Dataset.from_iterable([item.wrap(subset="train") for item in items], categories=source.categories())
    (renamed if name == "YOLO" else edited).export(f"{sys.argv[2]}/cvat_{name}_WITH_IMAGES", form, save_media=True)
