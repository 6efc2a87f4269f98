"""A whole run on generated images."""

import itertools
import json
import logging
from pathlib import Path

from detectron2.data.datasets import register_coco_instances
from PIL import Image

from cst_d2.config import load_config
from cst_d2.data.demo import write_shapes
from cst_d2.data.images import read_image
from cst_d2.engine.jobs import train
from cst_d2.errors import UserError
from cst_d2.inference.drawing import draw, score_captions
from cst_d2.inference.predictor import FUSED, Predictor
from cst_d2.resources import CONFIGS

logger = logging.getLogger(__name__)
_IMAGES = {"labeled": 20, "unlabeled": 200, "val": 60}
_TILE, _COLUMNS, _ROWS = 320, 4, 2


def run_demo(out: Path | None) -> None:
    if out is None:
        folders = (Path("output", "demo" if number == 1 else f"demo{number}") for number in itertools.count(1))
        out = next(folder for folder in folders if not folder.exists())
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty. Choose another --out.")
    for seed, (name, count) in enumerate(_IMAGES.items()):
        labels = write_shapes(out / "shapes" / name, count, seed)
        register_coco_instances(f"demo_{name}", {}, str(labels), str(labels.parent))
    trainer = train(load_config(CONFIGS / "quick" / "demo.yaml", ["OUTPUT_DIR", out]))

    predictor = Predictor(trainer.cfg, trainer.model.teachers)
    threshold = json.loads(trainer.folder.results.read_text())[FUSED]["threshold"]
    sheet = Image.new("RGB", (_COLUMNS * _TILE, _ROWS * _TILE))
    for index, file in enumerate(sorted((out / "shapes" / "val").iterdir())[: _COLUMNS * _ROWS]):
        found = predictor(image := read_image(file))[FUSED].above(threshold)
        picture = draw(image, found, score_captions(found, trainer.data.classes), long_side=_TILE)
        sheet.paste(picture, (index % _COLUMNS * _TILE, index // _COLUMNS * _TILE))
    sheet.save(out / "detections.png")
    logger.info("The fusion's detections on unseen images: %s", out / "detections.png")
