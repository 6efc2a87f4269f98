"""A finished or stopped run, ready to detect: the teachers of one training, or the ensemble of `cst-d2 rounds`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, ROIMasks
from PIL import Image

from cst_d2.checkpoint.weight_files import read_weights
from cst_d2.checkpoint.weights import load_teachers
from cst_d2.config.files import load_config
from cst_d2.data.images import read_image
from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.inference.limits import make_room
from cst_d2.inference.predictor import FUSED, Predictor
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.utils.console import progress_bar
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json
from cst_d2.utils.run_folder import RunFolder, read_rounds

logger = logging.getLogger(__name__)


class Trained(ABC):
    """Call it on an image to get `Instances`."""

    folder: RunFolder
    classes: list[str]
    networks: list[str]
    network: str
    threshold: float

    @abstractmethod
    def detect(self, image: np.ndarray) -> Detections:
        """`image` is (H, W, 3) RGB."""

    @abstractmethod
    def detect_all(self, samples: Sequence[Sample]) -> list[Detections]:
        """An image that cannot be read is named in the log, and has none."""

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


class TrainedRun(Trained):
    """The checkpoint that the run's results.json describes."""

    def __init__(self, folder: str | Path, network: str = "teacher1", threshold: float | None = None) -> None:
        self.folder = RunFolder(Path(folder))
        if not self.folder.config.is_file():
            raise UserError(f"{folder} is not a run's folder: it has no {self.folder.config.name}.")
        self.folder.require_known_format()
        self.cfg = load_config(self.folder.config)
        self.weights = weights = read_weights(str(self.folder.result_checkpoint(self.cfg.TEST.RESULT)))
        if weights.classes is None:
            raise UserError(f"{weights.source} was not written by cst_d2.")
        self.classes = weights.classes
        self.step = weights.step
        self._build()
        self.networks = self.predictor.networks
        if network not in self.networks:
            raise UserError(f"{folder} has no network {network}. It has {', '.join(self.networks)}.")
        self.network = network
        self.threshold = self._validated_threshold() if threshold is None else threshold

    def _build(self) -> None:
        self.teachers = load_teachers(self.cfg, self.weights)
        self.predictor = Predictor(self.cfg, self.teachers)

    def _validated_threshold(self) -> float:
        figures = load_json(self.folder.results).get(self.network, {})
        if figures.get("step") == self.step:
            return figures["threshold"]
        logger.warning("The checkpoint of step %d was never validated, so its score threshold is 0.5.", self.step)
        return 0.5

    def detect(self, image: np.ndarray) -> Detections:
        return self.predictor(image, self.network)[self.network].above(self.threshold)

    def detect_all(self, samples: Sequence[Sample]) -> list[Detections]:
        found = []
        with progress_bar() as bar:
            task = bar.add_task("predicting", total=len(samples), status="")
            for each in self.predictor.stream([sample.file for sample in samples], self.network):
                found.append(each[self.network].above(self.threshold) if each else Detections.empty())
                bar.advance(task)
        return found

    def make_room(self, most_objects: int) -> None:
        """Raise the detection cap, if an image with so many objects would reach it."""
        make_room(self.cfg, most_objects)
        self._build()


class TrainedEnsemble(Trained):
    """The members of the round that is the result."""

    def __init__(self, folder: str | Path, threshold: float | None = None) -> None:
        self.folder = RunFolder(Path(folder))
        summary = read_rounds(self.folder)
        number = _result_round(summary, folder)
        names = (member["name"] for member in summary["members"])
        self.members = {name: cast(TrainedRun, load_member(self.folder.member(number, name))) for name in names}
        self.ensemble = Ensemble(**summary["fusion"])
        self.classes, self.networks, self.network = summary["classes"], [FUSED], FUSED
        self.threshold = summary["rounds"][number]["threshold"] if threshold is None else threshold

    def detect(self, image: np.ndarray) -> Detections:
        return self.answer([member.detect(image) for member in self.members.values()])

    def detect_all(self, samples: Sequence[Sample]) -> list[Detections]:
        by_member = [member.detect_all(samples) for member in self.members.values()]
        return [self.answer(found) for found in zip(*by_member, strict=True)]

    def answer(self, found: Sequence[Detections]) -> Detections:
        return replace(self.ensemble, threshold=self.threshold)(found)


def _result_round(summary: dict[str, Any], folder: str | Path) -> int:
    if summary["result"] is None:
        raise UserError(f"{folder} has no finished round. Run `cst-d2 rounds` on it again.")
    return summary["result"]


def load_member(folder: Path) -> Trained:
    """A run as an ensemble hears it: every box, and of two teachers their fusion."""
    run = load_run(folder, threshold=0)
    run.network = run.networks[-1]
    return run


def load_run(folder: str | Path, network: str | None = None, threshold: float | None = None) -> Trained:
    """By default teacher1, or of `cst-d2 rounds` the ensemble; there, `network` may name a member's teacher1."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"The threshold must be between 0 and 1, not {threshold}.")
    if not (run := RunFolder(Path(folder))).rounds.exists():
        return TrainedRun(folder, network or "teacher1", threshold)
    if network in (None, FUSED):
        return TrainedEnsemble(folder, threshold)
    summary = read_rounds(run)
    if network not in (names := [member["name"] for member in summary["members"]]):
        raise UserError(f"{folder} has no network {network}. It has {', '.join(names)} and {FUSED}.")
    return TrainedRun(run.member(_result_round(summary, folder), str(network)), "teacher1", threshold)
