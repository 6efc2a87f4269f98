#!/usr/bin/env python
"""Lists the COCO train2017 images that show a Pascal VOC class, as the unlabelled set `coco_2017_for_voc20`."""

import json
import os
from pathlib import Path

from cst_d2.utils.errors import exit_on_user_error
from cst_d2.utils.files import write_json

# VOC's twenty classes under their COCO names.
VOC_CLASSES = {
    "airplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "dining table", "dog",
    "horse", "motorcycle", "person", "potted plant", "sheep", "couch", "train", "tv",
}  # fmt: skip


def main() -> None:
    """Write the list beside COCO's annotations."""
    folder = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser() / "coco" / "annotations"
    coco = json.loads((folder / "instances_train2017.json").read_bytes())
    categories = {category["id"] for category in coco["categories"] if category["name"] in VOC_CLASSES}
    wanted = {label["image_id"] for label in coco["annotations"] if label["category_id"] in categories}
    target = folder / "image_info_train2017_voc20.json"
    write_json(target, {"images": [image for image in coco["images"] if image["id"] in wanted]}, indent=None)
    print(f"Listed {len(wanted):,} of {len(coco['images']):,} images in {target}")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
