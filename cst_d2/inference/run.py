"""A finished or stopped run, ready to detect: the teachers of one training, or the ensemble of `cst-d2 rounds`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch

from cst_d2.config.files import load_config, override_config
from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.inference.batches import area, batched, read_batches
from cst_d2.inference.default_network import best_of_rounds
from cst_d2.inference.inputs import ImageInput, as_pixels
from cst_d2.inference.limits import DEFAULT_CROWDED_SCORE
from cst_d2.inference.predictor import Predictor
from cst_d2.inference.result import Result, as_result
from cst_d2.inference.run_tiles import learn_scale_from_labels
from cst_d2.inference.thresholds import Thresholded
from cst_d2.modeling.detector import Detector
from cst_d2.runs.folder import FUSED, RunFolder, class_thresholds, marked_network, read_rounds, shown_name
from cst_d2.runs.weight_files import read_weights
from cst_d2.runs.weights import load_teachers
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError
from cst_d2.utils.hardware import collector_paused
from cst_d2.utils.progress import tracked

logger = logging.getLogger(__name__)
type Device = str | torch.device | None
_UNVALIDATED_THRESHOLD = 0.5


class Trained(Thresholded, ABC):
    """A trained detector, as `cst_d2.load` returns it. Call it on an image, or on a list of images.

    Attributes:
        folder: Where it was loaded from.
        classes: The names that class numbers stand for.
        networks: The names of the networks that it holds.
        network: The one that detects.
        thresholds: (K,) the score that a detection of each class must reach.
    """

    folder: RunFolder
    networks: list[str]
    network: str

    @abstractmethod
    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Returns the detections in each of a few images, which are (H, W, 3) 8-bit RGB."""

    def detect(self, image: np.ndarray) -> Detections:
        """Returns the detections in one (H, W, 3) 8-bit RGB image."""
        return self.detect_batch([image])[0]

    def detect_all(self, samples: Sequence[Sample]) -> list[Detections]:
        """Returns the detections in each sample. An image that cannot be read is named in the log, and has none."""
        return _detect_in_samples(samples, self.detect_batch, unreadable=Detections.empty())

    @overload
    def __call__(self, images: ImageInput) -> Result: ...

    @overload
    def __call__(self, images: Sequence[ImageInput]) -> list[Result]: ...

    def __call__(self, images: ImageInput | Sequence[ImageInput]) -> Result | list[Result]:
        """Detects objects in an image, or in each of a list.

        Args:
            images: A file, a Pillow image or an (H, W, 3) array of 8-bit RGB; or a list of those.

        Returns:
            A `Result` for one image, or a list of them for a list. Boxes are in the pixels of the upright image.
        """
        if isinstance(images, ImageInput):
            return self([images])[0]
        images = list(images)
        results: list[Result] = []
        for batch in batched(map(as_pixels, images), area):
            for pixels, detections in zip(batch, self.detect_batch(batch), strict=True):
                results.append(as_result(detections, images[len(results)], pixels, self.classes))
        return results


def _detect_in_samples[Output](
    samples: Sequence[Sample], detect: Callable[[list[np.ndarray]], list[Output]], unreadable: Output
) -> list[Output]:
    """Returns what `detect` gives for each sample's image, or `unreadable`, and shows the progress."""

    def detected() -> Iterator[tuple[int, Output]]:
        for images in read_batches([sample.file for sample in samples]):
            yield from zip(images, detect(list(images.values())), strict=True)

    by_position = dict(tracked(detected(), "Predicting", len(samples)))
    return [by_position.get(position, unreadable) for position in range(len(samples))]


class TrainedRun(Trained):
    """The networks of one training, from the checkpoint that its results.json describes.

    They detect exactly as they did in validation, so the figures in that file hold.

    Args:
        folder: The run's folder.
        network: By default the one that results.json marks, or else `teacher1`.
        threshold: One score for all classes. By default each class has its own, from results.json.
        device: By default a GPU if there is one.
        tile: The side of a large image's tiles; 0 sees every image whole. By default the run's setting.
    """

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
        self.cfg = load_config(self.folder.config, [] if device is None else ["MODEL.DEVICE", str(device)])
        if tile is not None:
            override_config(self.cfg, ["INPUT.TILES.SIZE", tile])
        learn_scale_from_labels(self.cfg, self.folder)

        weights = read_weights(str(self.folder.result_checkpoint(self.cfg.TEST.RESULT)))
        if weights.classes is None:
            raise UserError(f"{weights.source} was not written by cst_d2.")
        self.classes = weights.classes
        self.step = weights.step
        detectors = load_teachers(self.cfg, replace(weights, networks=weights.networks + weights.controls))
        self.teachers = detectors[: len(weights.networks)]
        self.controls = detectors[len(weights.networks) :]

        results = self.folder.read_results()
        self._validation = {name: figures for name, figures in results.items() if figures.get("step") == self.step}
        if not self._validation:  # no figures depend on its caps, so they may be raised
            self.cfg.TEST.CROWDED_SCORE = self.cfg.TEST.CROWDED_SCORE or DEFAULT_CROWDED_SCORE
        teacher_threshold = self._validation.get("teacher1", {}).get("threshold")
        self.predictor = Predictor(self.cfg, self.teachers, self.controls, teacher_threshold)
        self.networks = list(self.predictor.networks)
        self.choose(network or marked_network(results) or "teacher1", threshold)

    def choose(self, network: str, threshold: float | None = None) -> None:
        """Detects with `network` from now on; by default at its own thresholds."""
        if network not in self.networks:
            raise UserError(f"{self.folder.path} has no network {network}. It has {', '.join(self.networks)}.")
        self.network = network
        self.threshold = self.threshold_of(network) if threshold is None else threshold
        if threshold is None and "thresholds" in self._validation.get(network, {}):
            self.thresholds = self.thresholds_of(network)

    def threshold_of(self, network: str) -> float:
        """Returns the one score threshold that validation chose for `network`, for all classes together."""
        figures = self._validation.get(network, {})
        if "threshold" in figures:
            return figures["threshold"]
        message = "The checkpoint of step %d was never validated, so %s has the threshold %.1f."
        logger.warning(message, self.step, shown_name(network, self.networks), _UNVALIDATED_THRESHOLD)
        return _UNVALIDATED_THRESHOLD

    def thresholds_of(self, network: str) -> np.ndarray:
        """Returns (K,): the score threshold that validation chose for each class of `network`."""
        figures = self._validation.get(network, {}) | {"threshold": self.threshold_of(network)}
        return class_thresholds(figures, self.classes)

    @property
    def detectors(self) -> list[Detector]:
        """The detectors of the chosen network: two for a fusion, and otherwise one."""
        return self.predictor.networks[self.network]

    @property
    def best_single(self) -> str:
        """The name of the network with the highest validation AP, among those that are one detector."""
        singles = [name for name, detectors in self.predictor.networks.items() if len(detectors) == 1]
        return max(singles, key=lambda name: self._validation.get(name, {}).get("AP") or 0)

    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Returns the chosen network's detections that reach their thresholds, in each (H, W, 3) RGB image."""
        results = self.predictor.detect(images, self.network)
        by_image = [result[self.network] for result in results]
        return [detections.above(self.thresholds[detections.classes]) for detections in by_image]

    def detect_by_network(self, samples: Sequence[Sample]) -> dict[str, list[Detections]]:
        """Returns, for each network, the detections in each sample before any threshold."""
        nothing = dict.fromkeys(self.predictor.networks, Detections.empty())
        results = _detect_in_samples(samples, self.predictor.detect, unreadable=nothing)
        return {name: [result[name] for result in results] for name in self.networks}


class TrainedEnsemble(Trained):
    """The fusion of the members of `cst-d2 rounds`, in the round that is its result.

    It takes the folder of the rounds, and otherwise the arguments of `TrainedRun`.

    Attributes:
        members: The members by name, as `load_member` gives them.
    """

    def __init__(
        self, folder: str | Path, threshold: float | None = None, device: Device = None, tile: int | None = None
    ) -> None:
        self.folder = RunFolder(Path(folder))
        summary = read_rounds(self.folder)
        member_folders = _member_folders(self.folder, summary)
        self.members = {name: _load_training_as_member(path, device, tile) for name, path in member_folders.items()}
        self.ensemble = Ensemble(**summary["fusion"])
        self.classes = summary["classes"]
        self.networks = [FUSED]
        self.network = FUSED
        self.threshold = summary["rounds"][summary["result"]]["threshold"] if threshold is None else threshold

    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Returns the fused detections that reach their thresholds, in each (H, W, 3) RGB image."""
        by_member = [member.detect_batch(images) for member in self.members.values()]
        lowest = float(self.thresholds.min())
        by_image = [self.fuse(in_one_image, lowest) for in_one_image in zip(*by_member, strict=True)]
        # A box under the lowest threshold is one with which the ensemble has filled an empty image.
        return [fused.above(np.where(fused.scores < lowest, 0, self.thresholds[fused.classes])) for fused in by_image]

    def fuse(self, by_member: Sequence[Detections], threshold: float) -> Detections:
        """Fuses the members' detections in one image, and keeps those that reach `threshold`."""
        return replace(self.ensemble, threshold=threshold)(by_member)


def _member_folders(folder: RunFolder, summary: dict[str, Any]) -> dict[str, Path]:
    if summary["result"] is None:
        raise UserError(f"{folder.path} has no finished round. Run `cst-d2 rounds` on it again.")
    return {member["name"]: folder.member(summary["result"], member["name"]) for member in summary["members"]}


def load_member(folder: Path, device: Device = None, tile: int | None = None) -> Trained:
    """Loads a run as the input of an ensemble: without a threshold, and with its two teachers fused if it has two.

    A folder of `cst-d2 rounds` gives its ensemble.
    """
    if RunFolder(folder).rounds.exists():
        return TrainedEnsemble(folder, 0, device, tile)
    return _load_training_as_member(folder, device, tile)


@collector_paused()  # a model may import timm
def _load_training_as_member(folder: Path, device: Device, tile: int | None) -> TrainedRun:
    run = TrainedRun(folder, "teacher1", 0, device, tile)
    if FUSED in run.networks:
        run.choose(FUSED, 0)
    return run


@collector_paused()
def load_run(
    folder: str | Path,
    network: str | None = None,
    threshold: float | None = None,
    device: Device = None,
    tile: int | None = None,
) -> TrainedRun | TrainedEnsemble:
    """Loads the folder of a training or of `cst-d2 rounds`, by default with the network that was best in validation.

    The arguments are those of `TrainedRun`. For rounds, `network` is a member's name or `fused`, and a member is
    returned as the `TrainedRun` that it is.
    """
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"The threshold must be between 0 and 1, not {threshold}.")
    run_folder = RunFolder(Path(folder))
    if not run_folder.rounds.exists():
        return TrainedRun(folder, network, threshold, device, tile)

    summary = read_rounds(run_folder)
    if not network:
        network = best_of_rounds(summary)
        if network != FUSED:
            logger.info("The member %s was better in validation than the ensemble, so it is the default.", network)
    if network == FUSED:
        return TrainedEnsemble(folder, threshold, device, tile)
    member_folders = _member_folders(run_folder, summary)
    if network not in member_folders:
        raise UserError(f"{folder} has no network {network}. It has {', '.join(member_folders)} and {FUSED}.")
    member = _load_training_as_member(member_folders[network], device, tile)
    member.choose(member.network, threshold)
    return member
