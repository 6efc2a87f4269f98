"""A finished or stopped run, ready to detect: the teachers of one training, or the ensemble of `cst-d2 rounds`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, overload

import numpy as np
import torch
from detectron2.structures import Instances, ROIMasks
from PIL import Image

from cst_d2.config.files import load_config
from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.inference.batches import Item, area, batched, read_batches
from cst_d2.inference.limits import crowded_score
from cst_d2.inference.predictor import Predictor, as_instances
from cst_d2.inference.tiles import set_tiles
from cst_d2.media.images import read_image
from cst_d2.modeling.detector import Detector
from cst_d2.runs.folder import FUSED, RunFolder, marked_network, read_rounds
from cst_d2.runs.weight_files import read_weights
from cst_d2.runs.weights import load_teachers
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.utils.console import progress_bar
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import collector_paused, keep_freed_memory

logger = logging.getLogger(__name__)
ImageInput = str | Path | Image.Image | np.ndarray
Device = str | torch.device | None


class Trained(ABC):
    """A detector that gives the detections of `network` whose scores reach `threshold`."""

    folder: RunFolder
    classes: list[str]
    networks: list[str]
    network: str
    threshold: float

    @abstractmethod
    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """The detections in each of a few `images`, which are (H, W, 3) 8-bit RGB."""

    def detect(self, image: np.ndarray) -> Detections:
        return self.detect_batch([image])[0]

    def detect_all(self, samples: Sequence[Sample]) -> list[Detections]:
        """The detections in each sample. An image that cannot be read is named in the log, and has none."""
        return [Detections.empty() if found is None else found for found in _each_sample(samples, self.detect_batch)]

    @overload
    def __call__(self, images: ImageInput) -> Instances: ...

    @overload
    def __call__(self, images: Sequence[ImageInput]) -> list[Instances]: ...

    def __call__(self, images: ImageInput | Sequence[ImageInput]) -> Instances | list[Instances]:
        """`Instances` for one image, or a list of them for a list of images, with boxes in the upright pixels.

        An image is a file, a Pillow image or an (H, W, 3) array of 8-bit RGB.
        """
        if isinstance(images, ImageInput):
            return self([images])[0]
        return [
            _instances(found, pixels)
            for batch in batched(map(_pixels, images), area)
            for found, pixels in zip(self.detect_batch(batch), batch, strict=True)
        ]


def _pixels(image: ImageInput) -> np.ndarray:
    if not isinstance(image, ImageInput):
        raise UserError(f"An image must be a file, a Pillow image or a NumPy array, not a {type(image).__name__}.")
    image = Path(image).expanduser() if isinstance(image, str | Path) else image
    pixels = image if isinstance(image, np.ndarray) else read_image(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise UserError(f"An image array must be (H, W, 3) 8-bit RGB, not {pixels.shape} {pixels.dtype}.")
    return np.ascontiguousarray(pixels)


def _instances(found: Detections, pixels: np.ndarray) -> Instances:
    instances = as_instances(found, pixels.shape[:2])
    if found.masks is not None:
        instances.pred_masks = ROIMasks(torch.from_numpy(found.masks) / 255)
    return instances


def _each_sample(samples: Sequence[Sample], detect: Callable[[list[np.ndarray]], list[Item]]) -> list[Item | None]:
    """What `detect` gives for each sample's image, or None if that cannot be read."""
    found: dict[int, Item] = {}
    with progress_bar() as bar:
        task = bar.add_task("predicting", total=len(samples), status="")
        for images in read_batches([sample.file for sample in samples]):
            found.update(zip(images, detect(list(images.values())), strict=True))
            bar.advance(task, len(images))
    return [found.get(position) for position in range(len(samples))]


class TrainedRun(Trained):
    """The checkpoint that the run's results.json describes; by default, the network that is marked there."""

    def __init__(
        self,
        folder: str | Path,
        network: str | None = None,
        threshold: float | None = None,
        device: Device = None,
        tile: int | None = None,
    ) -> None:
        self.folder = RunFolder(Path(folder))
        if not self.folder.config.is_file():
            raise UserError(f"{folder} is not a run's folder: it has no {self.folder.config.name}.")
        self.folder.require_known_format()
        self.cfg = cfg = load_config(self.folder.config, [] if device is None else ["MODEL.DEVICE", str(device)])
        set_tiles(cfg, self.folder, tile)
        weights = read_weights(str(self.folder.result_checkpoint(cfg.TEST.RESULT)))
        if weights.classes is None:
            raise UserError(f"{weights.source} was not written by cst_d2.")
        self.classes, self.step = weights.classes, weights.step
        results = self.folder.read_results()
        self._validation = {name: own for name, own in results.items() if own.get("step") == self.step}
        cfg.TEST.CROWDED_SCORE = crowded_score(cfg, [own for name, own in self._validation.items() if name != FUSED])
        detectors = load_teachers(cfg, replace(weights, networks=weights.networks + weights.controls))
        self.teachers, self.controls = detectors[: len(weights.networks)], detectors[len(weights.networks) :]
        keep_freed_memory(huge=False)
        self.predictor = Predictor(cfg, self.teachers, self.controls)
        self.networks = list(self.predictor.networks)
        self.choose(network or marked_network(results) or "teacher1", threshold)

    def choose(self, network: str, threshold: float | None = None) -> None:
        """Detect with `network` from now on; by default at its own threshold."""
        if network not in self.networks:
            raise UserError(f"{self.folder.path} has no network {network}. It has {', '.join(self.networks)}.")
        self.network, self.threshold = network, self.threshold_of(network) if threshold is None else threshold

    def threshold_of(self, network: str) -> float:
        """The score threshold with the best F1 in validation."""
        if "threshold" in (figures := self._validation.get(network, {})):
            return figures["threshold"]
        logger.warning(
            "The checkpoint of step %d was never validated, so %s has the threshold 0.5.", self.step, network
        )
        return 0.5

    @property
    def detectors(self) -> list[Detector]:
        """Those of `network`."""
        return self.predictor.networks[self.network]

    @property
    def best_single(self) -> str:
        """Of the networks that are one detector, the one with the highest AP in validation."""
        singles = [name for name, detectors in self.predictor.networks.items() if len(detectors) == 1]
        return max(singles, key=lambda name: self._validation.get(name, {}).get("AP") or 0)

    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        return [found[self.network].above(self.threshold) for found in self.predictor.detect(images, self.network)]

    def detect_by_network(self, samples: Sequence[Sample]) -> dict[str, list[Detections]]:
        """For each network, the detections in each sample before any threshold."""
        found = _each_sample(samples, self.predictor.detect)
        return {name: [each[name] if each else Detections.empty() for each in found] for name in self.networks}


class TrainedEnsemble(Trained):
    """The fusion of the members of the best round."""

    def __init__(
        self, folder: str | Path, threshold: float | None = None, device: Device = None, tile: int | None = None
    ) -> None:
        self.folder = RunFolder(Path(folder))
        summary = read_rounds(self.folder)
        folders = _member_folders(self.folder, summary)
        self.members = {name: cast(TrainedRun, load_member(path, device, tile)) for name, path in folders.items()}
        self.ensemble = Ensemble(**summary["fusion"])
        self.classes, self.networks, self.network = summary["classes"], [FUSED], FUSED
        self.threshold = summary["rounds"][summary["result"]]["threshold"] if threshold is None else threshold

    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        by_member = [member.detect_batch(images) for member in self.members.values()]
        return [self.fuse(found, self.threshold) for found in zip(*by_member, strict=True)]

    def fuse(self, found: Sequence[Detections], threshold: float) -> Detections:
        """Fuse the members' detections in one image, and keep those that reach `threshold`."""
        return replace(self.ensemble, threshold=threshold)(found)


def _member_folders(folder: RunFolder, summary: dict[str, Any]) -> dict[str, Path]:
    if summary["result"] is None:
        raise UserError(f"{folder.path} has no finished round. Run `cst-d2 rounds` on it again.")
    return {member["name"]: folder.member(summary["result"], member["name"]) for member in summary["members"]}


def load_member(folder: Path, device: Device = None, tile: int | None = None) -> Trained:
    """A run as the input of an ensemble: without a threshold, and with its two teachers fused if it has two."""
    run = load_run(folder, threshold=0, device=device, tile=tile)
    run.network = FUSED if FUSED in run.networks else "teacher1"
    return run


@collector_paused()  # a model may import timm
def load_run(
    folder: str | Path,
    network: str | None = None,
    threshold: float | None = None,
    device: Device = None,
    tile: int | None = None,
) -> Trained:
    """The run's default network. For the folder of `cst-d2 rounds` that is the ensemble, unless a member is named."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"The threshold must be between 0 and 1, not {threshold}.")
    if not (run := RunFolder(Path(folder))).rounds.exists():
        return TrainedRun(folder, network, threshold, device, tile)
    if network is None or network == FUSED:
        return TrainedEnsemble(folder, threshold, device, tile)
    if network not in (members := _member_folders(run, read_rounds(run))):
        raise UserError(f"{folder} has no network {network}. It has {', '.join(members)} and {FUSED}.")
    member = cast(TrainedRun, load_member(members[network], device, tile))
    member.choose(member.network, threshold)
    return member
