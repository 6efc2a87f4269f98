"""What a user would write in place of `score`, `fuse` and `check`. Each imports only what it needs."""

import json
from collections import defaultdict
from pathlib import Path


def score(results: str, labels: str) -> None:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truth = COCO(labels)
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()


def fuse(out: str, *inputs: str) -> None:
    from ensemble_boxes import weighted_boxes_fusion

    side = 2**14  # the library needs corners between 0 and 1
    images: dict[int, list[list[list]]] = defaultdict(lambda: [[[] for _ in inputs] for _ in range(3)])
    for model, file in enumerate(inputs):
        for entry in json.loads(Path(file).read_bytes()):
            (x, y, width, height), (boxes, scores, classes) = entry["bbox"], images[entry["image_id"]]
            boxes[model].append([x / side, y / side, (x + width) / side, (y + height) / side])
            scores[model].append(entry["score"])
            classes[model].append(entry["category_id"])
    fused = []
    for image, lists in images.items():
        corners, values, labels = weighted_boxes_fusion(*lists, iou_thr=0.6)
        for (x1, y1, x2, y2), value, label in zip((corners * side).tolist(), values.tolist(), labels, strict=True):
            fused.append(
                {"image_id": image, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1], "score": value}
            )
    Path(out).write_text(json.dumps(fused))


def check(labels: str, folder: str) -> None:
    from PIL import Image

    for entry in json.loads(Path(labels).read_bytes())["images"]:
        with Image.open(Path(folder, entry["file_name"])) as image:
            image.load()
