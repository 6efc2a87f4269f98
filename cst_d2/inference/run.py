"""A finished or stopped run, ready to detect."""

import json
import logging
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, ROIMasks
from PIL import Image

from cst_d2.config import load_config
from cst_d2.data.images import read_image
from cst_d2.errors import UserError
from cst_d2.inference.detections import Detections
from cst_d2.inference.predictor import Predictor
from cst_d2.modeling.weight_files import read_weights
from cst_d2.modeling.weights import load_teachers
from cst_d2.run_folder import RunFolder

logger = logging.getLogger(__name__)


class TrainedRun:
    """The checkpoint that the run's results.json describes. Call it on an image to get `Instances`."""

    def __init__(self, folder: str | Path, network: str = "teacher1", threshold: float | None = None) -> None:
        self.folder = RunFolder(Path(folder))
        if not self.folder.config.is_file():
            raise UserError(f"{folder} is not a run's folder: it has no {self.folder.config.name}.")
        self.cfg = load_config(self.folder.config)
        self.weights = weights = read_weights(str(self.folder.result_checkpoint(self.cfg.TEST.RESULT)))
        if weights.classes is None:
            raise UserError(f"{weights.source} was not written by cst_d2.")
        self.classes: list[str] = weights.classes
        self.step = weights.step
        self.teachers = load_teachers(self.cfg, weights)
        self.predictor = Predictor(self.cfg, self.teachers)
        if network not in self.predictor.networks:
            raise UserError(f"{folder} has no network {network}. It has {', '.join(self.predictor.networks)}.")
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"The threshold must be between 0 and 1, not {threshold}.")
        self.network = network
        self.threshold = self._validated_threshold() if threshold is None else threshold

    def _validated_threshold(self) -> float:
        results = json.loads(self.folder.results.read_text()) if self.folder.results.is_file() else {}
        figures = results.get(self.network, {})
        if figures.get("step") == self.step:
            return figures["threshold"]
        logger.warning("The checkpoint of step %d was never validated, so its score threshold is 0.5.", self.step)
        return 0.5

    def detect(self, image: np.ndarray) -> Detections:
        return self.predictor(image, self.network)[self.network].above(self.threshold)

    def __call__(self, image: str | Path | Image.Image | np.ndarray) -> Instances:
        """`image` is a file, a Pillow image or an (H, W, 3) array of 8-bit RGB. Boxes are in its upright pixels."""
        pixels = image if isinstance(image, np.ndarray) else read_image(image)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise UserError(f"An image array must be (H, W, 3) 8-bit RGB, not {pixels.shape} {pixels.dtype}.")
        found = self.detect(np.ascontiguousarray(pixels))
        instances = Instances(
            pixels.shape[:2],
            pred_boxes=Boxes(torch.from_numpy(found.boxes).float()),
            scores=torch.from_numpy(found.scores).float(),
            pred_classes=torch.from_numpy(found.classes),
        )
        if found.masks is not None:
            instances.pred_masks = ROIMasks(torch.from_numpy(found.masks) / 255)
        return instances
