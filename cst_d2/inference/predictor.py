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
from torch import Tensor

from cst_d2.data.images import to_tensor
from cst_d2.ensemble.fusion import fuse
from cst_d2.ensemble.pairing import fuse_detections_in_pairs
from cst_d2.inference.batches import batched, read_batches
from cst_d2.inference.encoding import Encoder
from cst_d2.inference.limits import Caps, Crowding, asks_for_box_count
from cst_d2.media.images import scaled_size
from cst_d2.modeling.detector import Detector, Features
from cst_d2.modeling.meta_arch.dense import DenseDetector
from cst_d2.modeling.sharing import SharedStem
from cst_d2.runs.folder import FUSED, SUPERVISED
from cst_d2.structures.detections import Detections
from cst_d2.tiling.detecting import ByNetwork, DetectorInput, detect_images
from cst_d2.tiling.geometry import Tiling
from cst_d2.utils.devices import to_device

logger = logging.getLogger(__name__)
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 600_000, 8_000_000  # in one call of a detector


def prepare_image(cfg: CfgNode, image: np.ndarray) -> tuple[Tensor, tuple[int, int]]:
    """Turns (H, W, 3) RGB pixels into a detector's input.

    Returns:
        The (3, h, w) tensor at the config's test size, and the original (H, W).
    """
    height, width = image.shape[:2]
    test_size = scaled_size(height, width, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    return _as_tensor(cfg, DetectorInput(image, test_size)), (height, width)


def _as_tensor(cfg: CfgNode, detector_input: DetectorInput) -> Tensor:
    return to_tensor(np.ascontiguousarray(detector_input.scaled()), cfg.INPUT.FORMAT)


def as_instances(detections: Detections, size: tuple[int, ...]) -> Instances:
    """Returns the boxes, scores and classes in Detectron2's form, for an image whose `size` is (H, W)."""
    return Instances(
        size,
        pred_boxes=Boxes(torch.tensor(detections.boxes)),
        scores=torch.tensor(detections.scores).float(),
        pred_classes=torch.tensor(detections.classes),
    )


class Predictor:
    """Detects objects with the networks of one run. Validation, `eval`, `predict` and `load` all go through it.

    Each method runs the one `network` that it is given, or else all. The frozen part runs once for all detectors.

    Args:
        cfg: The run's config.
        teachers: One or two detectors.
        controls: The detectors that were trained on the labelled images alone, if any.
        threshold: The score from which a box counts as an object. With it, an image that seems to hold more objects
            than fixed caps have room for gets a warning.

    Attributes:
        networks: The detectors of `teacher1`; with two teachers also of `teacher2` and `fused`; with controls also of
            `supervised`.
    """

    def __init__(
        self,
        cfg: CfgNode,
        teachers: Sequence[Detector],
        controls: Sequence[Detector] = (),
        threshold: float | None = None,
    ) -> None:
        self.networks = {f"teacher{number}": [teacher] for number, teacher in enumerate(teachers, start=1)}
        if len(teachers) > 1:
            self.networks[FUSED] = list(teachers)
        if controls:
            self.networks[SUPERVISED] = list(controls)
        self._cfg = cfg
        self._stem = SharedStem([*teachers, *controls])
        self._encoder = Encoder(teachers[0].device, amp=cfg.TEST.AMP, eight_bits=cfg.MODEL.BACKBONE.EIGHT_BITS)
        self._batch_pixels = _batch_pixels(teachers[0])
        self._crowding = Crowding.from_config(cfg)
        self._threshold = None if asks_for_box_count(cfg) else threshold
        self._has_warned = False

    def __call__(self, image: np.ndarray, network: str | None = None) -> ByNetwork:
        """Returns each network's detections in one (H, W, 3) RGB image."""
        return self.detect([image], network)[0]

    def detect(self, images: Sequence[np.ndarray], network: str | None = None) -> list[ByNetwork]:
        """Returns each network's detections in each (H, W, 3) RGB image. A large image may be searched in tiles."""
        networks = {network: self.networks[network]} if network else self.networks
        return detect_images(images, Tiling.from_config(self._cfg), partial(self._detect_inputs, networks=networks))

    def stream(self, files: Sequence[str | Path], network: str | None = None) -> Iterator[tuple[int, ByNetwork]]:
        """Yields the position and the detections of each file, in order. An unreadable one is only named in the log."""
        for images in read_batches(files):
            yield from zip(images, self.detect(list(images.values()), network), strict=True)

    def _detect_inputs(self, inputs: Sequence[DetectorInput], networks: dict[str, list[Detector]]) -> list[ByNetwork]:
        """Detects in each input. Only inputs of one size share a batch, so that none is padded to another's size."""
        positions_by_size = defaultdict(list)
        for position, detector_input in enumerate(inputs):
            positions_by_size[detector_input.size].append(position)
        results: dict[int, ByNetwork] = {}
        for positions in positions_by_size.values():
            for batch in batched(positions, lambda position: inputs[position].area, self._batch_pixels):
                batch_results = self._detect_batch([inputs[position] for position in batch], networks)
                results.update(zip(batch, batch_results, strict=True))
        return [results[position] for position in range(len(inputs))]

    @torch.no_grad()
    def _detect_batch(self, inputs: list[DetectorInput], networks: dict[str, list[Detector]]) -> list[ByNetwork]:
        tensors = [_as_tensor(self._cfg, detector_input) for detector_input in inputs]
        tensors = [to_device(tensor, self._cfg.MODEL.DEVICE) for tensor in tensors]
        features_of = self._stem.view(tensors, self._encoder)
        original_sizes = [detector_input.pixels.shape[:2] for detector_input in inputs]

        by_detector: dict[Detector, list[Detections]] = {}
        results: list[ByNetwork] = [{} for _ in inputs]
        for name, detectors in networks.items():
            for detector in detectors:
                if detector not in by_detector:
                    by_detector[detector] = self._run_detector(detector, features_of(detector), original_sizes)
            for position, result in enumerate(results):
                result[name] = self._fuse([by_detector[detector][position] for detector in detectors])
        return results

    def _run_detector(
        self, detector: Detector, features: Features, original_sizes: list[tuple[int, int]]
    ) -> list[Detections]:
        """Returns one detector's detections in each image of a batch, in the pixels of the original."""
        batch = self._detect_with_room(detector, features)
        if detector.has_masks:
            mask_grids = (255 * detector.segment(features, batch)).round().byte()
            counts = [len(instances) for instances in batch]
            for instances, own_grids in zip(batch, mask_grids.split(counts), strict=True):
                instances.mask_grids = own_grids
        results = []
        for instances, (height, width) in zip(batch, original_sizes, strict=True):
            instances = detector_postprocess(instances, height, width).to("cpu")
            detections = Detections(
                boxes=instances.pred_boxes.tensor.numpy(),
                scores=instances.scores.numpy(),
                classes=instances.pred_classes.numpy(),
                masks=instances.mask_grids.numpy() if detector.has_masks else None,
            )
            self._warn_if_caps_are_full(detector, detections)
            results.append(detections)
        return results

    def _detect_with_room(self, detector: Detector, features: Features) -> list[Instances]:
        """Detects, and for crowded images detects again with the raised caps."""
        batch = detector.detect(features)
        crowding = self._crowding
        if crowding is None:
            return batch
        crowded = [index for index, instances in enumerate(batch) if crowding.is_crowded(detector, instances.scores)]
        if not crowded:
            return batch
        with crowding.raising(detector):
            second_batch = detector.detect(features)
        for index in crowded:
            if crowding.finds_more(batch[index].scores, second_batch[index].scores):
                batch[index] = second_batch[index]
        return batch

    def _warn_if_caps_are_full(self, detector: Detector, detections: Detections) -> None:
        """Warns, once, of an image with more confident detections than its highest caps have room for."""
        if self._crowding:
            caps, least_score, advice = self._crowding.raised, self._crowding.score, ""
        elif self._threshold is not None:
            caps, least_score = Caps.from_config(self._cfg), self._threshold
            advice = " To raise the caps for such images, set TEST.CROWDED_SCORE to 0.3 in the run's config.yaml."
        else:
            return
        room = caps.room(detector)
        if not self._has_warned and (detections.scores >= least_score).sum() > room:
            self._has_warned = True
            logger.warning("An image seems to hold over %d objects, so some may be missed.%s", room, advice)

    def _fuse(self, members: list[Detections]) -> Detections:
        """Fuses the members' detections in one image, within the cap unless that would cut off confident ones."""
        if len(members) == 1:
            return members[0]
        if self._cfg.MODEL.FUSE_IN_PAIRS:
            first, second = members
            fused = fuse_detections_in_pairs(first, second, self._cfg.TEST.FUSION_IOU)
        else:
            fused = fuse(members, iou=self._cfg.TEST.FUSION_IOU)
        cap = self._cfg.TEST.DETECTIONS_PER_IMAGE
        scores = torch.from_numpy(fused.scores)
        if self._crowding and self._crowding.finds_more(scores[:cap], scores):
            return fused
        return fused[:cap]


def _batch_pixels(detector: Detector) -> int:
    """Returns the most pixels to give a detector at once. With 0 it takes one image at a time."""
    if detector.stem_cache:  # which holds single images
        return 0
    if detector.device.type != "cpu":
        return _GPU_BATCH_PIXELS
    # On a CPU, a head on regions would round differently by an image's place in the batch.
    return _CPU_BATCH_PIXELS if isinstance(detector, DenseDetector) else 0
