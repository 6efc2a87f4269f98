"""Runs the teachers, and their fusion, on images."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch.utils.data import Dataset

from cst_d2.data.images import read_image, resize, scaled_size
from cst_d2.data.mapper import to_tensor
from cst_d2.data.workers import loading
from cst_d2.ensemble.fusion import fuse
from cst_d2.inference.limits import Crowding
from cst_d2.modeling.detector import Detector, Features
from cst_d2.modeling.sharing import SharedStem
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
FUSED = "fused"
_Input = tuple[torch.Tensor, tuple[int, int]]  # the resized image, and the original's height and width


def prepare_image(cfg: CfgNode, image: np.ndarray) -> _Input:
    """From (H, W, 3) RGB pixels to the (3, h, w) tensor at the test size, and (H, W)."""
    size = image.shape[0], image.shape[1]
    scaled = resize(image, *scaled_size(*size, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST))
    return to_tensor(scaled, cfg.INPUT.FORMAT), size


def as_instances(found: Detections, size: tuple[int, ...]) -> Instances:
    """The boxes, scores and classes in Detectron2's form, for an image whose `size` is (H, W)."""
    boxes, scores, classes = map(torch.tensor, (found.boxes, found.scores, found.classes))
    return Instances(size, pred_boxes=Boxes(boxes), scores=scores.float(), pred_classes=classes)


class _Files(Dataset):
    def __init__(self, cfg: CfgNode, files: Sequence[str | Path]) -> None:
        self._cfg, self._files = cfg, files

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> _Input | UserError:
        try:
            return prepare_image(self._cfg, read_image(self._files[index]))
        except UserError as error:
            return error


class Predictor:
    """Gives `teacher1` and, where there are two teachers, `teacher2` and `fused`, from one reading of an image."""

    def __init__(self, cfg: CfgNode, teachers: Sequence[Detector]) -> None:
        self._cfg = cfg
        self._teachers = {f"teacher{number}": teacher for number, teacher in enumerate(teachers, start=1)}
        self._stem = SharedStem(teachers)
        self._crowding, self._warned = Crowding.of(cfg), False
        self.networks = list(self._teachers) + [FUSED] * (len(teachers) > 1)

    def __call__(self, image: np.ndarray, network: str | None = None) -> dict[str, Detections]:
        """`image` is (H, W, 3) RGB. With `network`, only what that one needs is run."""
        return self._detect(*prepare_image(self._cfg, image), network)

    def stream(self, files: Sequence[str | Path], network: str | None = None) -> Iterator[dict[str, Detections] | None]:
        """One result for each file, in order. An unreadable file is named in the log and gives None."""
        with loading(_Files(self._cfg, files), self._cfg) as items:
            for item in items:
                if isinstance(item, UserError):
                    logger.warning("Left out: %s", item)
                    yield None
                else:
                    yield self._detect(item[0], item[1], network)

    @torch.no_grad()
    def _detect(self, image: torch.Tensor, size: tuple[int, int], network: str | None) -> dict[str, Detections]:
        view = self._stem.view([image.to(self._cfg.MODEL.DEVICE, non_blocking=True)])
        found = {}
        for name, teacher in self._teachers.items():
            if network in (None, FUSED, name):
                result = self._detect_with_room(teacher, features := view(teacher))
                if teacher.has_masks:
                    result.grids = (255 * teacher.segment(features, [result])).round().byte()
                result = detector_postprocess(result, *size).to("cpu")
                boxes, scores, classes = (
                    each.numpy() for each in (result.pred_boxes.tensor, result.scores, result.pred_classes)
                )
                found[name] = Detections(boxes, scores, classes, result.grids.numpy() if teacher.has_masks else None)
        if len(found) > 1:
            fused = fuse(list(found.values()), iou=self._cfg.TEST.FUSION_IOU)
            cap, scores = self._cfg.TEST.DETECTIONS_PER_IMAGE, torch.from_numpy(fused.scores)
            found[FUSED] = fused if self._crowding and self._crowding.finds_more(scores[:cap], scores) else fused[:cap]
        return found

    def _detect_with_room(self, teacher: Detector, features: Features) -> Instances:
        (first,), crowding = teacher.detect(features), self._crowding
        if not (crowding and crowding.is_crowded(teacher, first.scores)):
            return first
        with crowding.raising(teacher):
            (second,) = teacher.detect(features)
        if not self._warned and (second.scores >= crowding.score).sum() > (room := crowding.raised.room(teacher)):
            self._warned = True
            logger.warning("An image seems to hold over %d objects, so some may be missed. Cut it into parts.", room)
        return second if crowding.finds_more(first.scores, second.scores) else first
