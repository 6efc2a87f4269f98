"""Runs a run's networks on images. A network is a named list of detectors, which are fused if there are several."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances

from cst_d2.data.mapper import to_tensor
from cst_d2.ensemble.fusion import fuse
from cst_d2.inference.batches import batched, read_batches
from cst_d2.inference.encoding import Encoder
from cst_d2.inference.limits import Crowding
from cst_d2.inference.tiles import Found, Scaled, detect_large
from cst_d2.media.images import resize, scaled_size
from cst_d2.modeling.detector import Detector, Features
from cst_d2.modeling.meta_arch.dense import DenseDetector
from cst_d2.modeling.sharing import SharedStem
from cst_d2.runs.folder import FUSED, SUPERVISED
from cst_d2.structures.detections import Detections

logger = logging.getLogger(__name__)
_BATCH_PIXELS = {"cpu": 600_000, "cuda": 8_000_000}  # in one call of a detector


def prepare_image(cfg: CfgNode, image: np.ndarray) -> Scaled:
    """From (H, W, 3) RGB pixels to the (3, h, w) tensor at the test size, and (H, W)."""
    size = image.shape[0], image.shape[1]
    scaled = resize(image, *scaled_size(*size, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST))
    return to_tensor(scaled, cfg.INPUT.FORMAT), size


def as_instances(found: Detections, size: tuple[int, ...]) -> Instances:
    """The boxes, scores and classes in Detectron2's form, for an image whose `size` is (H, W)."""
    boxes, scores, classes = map(torch.tensor, (found.boxes, found.scores, found.classes))
    return Instances(size, pred_boxes=Boxes(boxes), scores=scores.float(), pred_classes=classes)


class Predictor:
    """Its `networks` are `teacher1`; with two teachers also `teacher2` and `fused`; with controls also `supervised`.

    Each method runs the one `network` that it is given, or else all. The frozen part runs once for all detectors.
    """

    def __init__(self, cfg: CfgNode, teachers: Sequence[Detector], controls: Sequence[Detector] = ()) -> None:
        networks = {f"teacher{number}": [teacher] for number, teacher in enumerate(teachers, start=1)}
        networks |= {FUSED: list(teachers) * (len(teachers) > 1), SUPERVISED: list(controls)}
        self.networks = {name: detectors for name, detectors in networks.items() if detectors}
        self._cfg, self._stem = cfg, SharedStem([*teachers, *controls])
        first = teachers[0]
        self._encoder = Encoder(first.device, amp=cfg.TEST.AMP)
        self._crowding, self._warned = Crowding.of(cfg), False
        # The cache is for single images. On a CPU, a head on regions would round by an image's place in the batch.
        singly = first.stem_cache or (first.device.type == "cpu" and not isinstance(first, DenseDetector))
        self._batch_pixels = 0 if singly else _BATCH_PIXELS[first.device.type]

    def __call__(self, image: np.ndarray, network: str | None = None) -> Found:
        return self.detect([image], network)[0]

    def stream(self, files: Sequence[str | Path], network: str | None = None) -> Iterator[tuple[int, Found]]:
        """The position and the detections of each file, in order. An unreadable file is only named in the log."""
        for images in read_batches(files):
            yield from zip(images, self.detect(list(images.values()), network), strict=True)

    def detect(self, images: Sequence[np.ndarray], network: str | None = None) -> list[Found]:
        """For (H, W, 3) RGB `images`. Validation, `eval`, `predict` and `load` all come through here."""
        detect = partial(self.detect_scaled, network=network)
        wholes = detect([prepare_image(self._cfg, image) for image in images])
        return [detect_large(self._cfg, image, whole, detect) for image, whole in zip(images, wholes, strict=True)]

    def detect_scaled(self, inputs: Sequence[Scaled], network: str | None = None) -> list[Found]:
        """For `inputs` at the size that the detectors are to see. Those of one size run in batches, without padding."""
        networks = {network: self.networks[network]} if network else self.networks
        by_size = defaultdict(list)
        found: dict[int, Found] = {}
        for position, (image, _) in enumerate(inputs):
            by_size[image.shape[1:]].append(position)
        for positions in by_size.values():
            for batch in batched(positions, lambda position: inputs[position][0][0].numel(), self._batch_pixels):
                found.update(zip(batch, self._detect_batch([inputs[each] for each in batch], networks), strict=True))
        return [found[position] for position in range(len(inputs))]

    @torch.no_grad()
    def _detect_batch(self, inputs: list[Scaled], networks: dict[str, list[Detector]]) -> list[Found]:
        images = [image.to(self._cfg.MODEL.DEVICE, non_blocking=True) for image, _ in inputs]
        view = self._stem.view(images, self._encoder)
        detectors = dict.fromkeys(detector for members in networks.values() for detector in members)
        found = {each: self._detections(each, view(each), [size for _, size in inputs]) for each in detectors}
        return [
            {name: self._fuse([found[each][position] for each in members]) for name, members in networks.items()}
            for position in range(len(inputs))
        ]

    def _detections(self, detector: Detector, features: Features, sizes: list[tuple[int, int]]) -> list[Detections]:
        results, found = self._detect_with_room(detector, features), []
        if detector.has_masks:
            grids = (255 * detector.segment(features, results)).round().byte()
            for result, own in zip(results, grids.split([len(each) for each in results]), strict=True):
                result.grids = own
        for result, size in zip(results, sizes, strict=True):
            result = detector_postprocess(result, *size).to("cpu")
            boxes, scores, classes = (
                each.numpy() for each in (result.pred_boxes.tensor, result.scores, result.pred_classes)
            )
            found.append(Detections(boxes, scores, classes, result.grids.numpy() if detector.has_masks else None))
        return found

    def _detect_with_room(self, detector: Detector, features: Features) -> list[Instances]:
        results, crowding = detector.detect(features), self._crowding
        crowded = [at for at, first in enumerate(results) if crowding and crowding.is_crowded(detector, first.scores)]
        if not (crowding and crowded):
            return results
        with crowding.raising(detector):
            second = detector.detect(features)
        room = crowding.raised.room(detector)
        for at in crowded:
            if not self._warned and (second[at].scores >= crowding.score).sum() > room:
                self._warned = True
                logger.warning("An image seems to hold over %d objects, so some may be missed.", room)
            if crowding.finds_more(results[at].scores, second[at].scores):
                results[at] = second[at]
        return results

    def _fuse(self, members: list[Detections]) -> Detections:
        if len(members) == 1:
            return members[0]
        fused = fuse(members, iou=self._cfg.TEST.FUSION_IOU)
        cap, scores = self._cfg.TEST.DETECTIONS_PER_IMAGE, torch.from_numpy(fused.scores)
        return fused if self._crowding and self._crowding.finds_more(scores[:cap], scores) else fused[:cap]
