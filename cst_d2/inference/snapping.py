"""`--corners`: a run's detections, with their boxes moved towards SAM 2's masks for the classes where that helps."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict

import numpy as np

from cst_d2.data.catalog import load_dataset
from cst_d2.inference.run import Trained, TrainedEnsemble, TrainedRun, load_member, load_run
from cst_d2.pseudo_masks.corners import Corners
from cst_d2.pseudo_masks.margins import fitting_samples
from cst_d2.pseudo_masks.segmenters import DEFAULT_MODEL, Sam2
from cst_d2.runs.folder import read_rounds
from cst_d2.runs.history import read_history
from cst_d2.splitting.identity import find_copies, identify_images
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.utils.digests import digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json

logger = logging.getLogger(__name__)


class Snapped(Trained):
    """A detector whose boxes SAM 2 corrects. Its network is called like the run's, with `+corners` added.

    How far each class is moved is fitted on validation images that the detector never trained on, because it is too
    exact on the others. The run's corners.json keeps the fit for the next time.

    Args:
        run: The detector to correct.

    Raises:
        UserError: If SAM 2 cannot be loaded, or if there is no stored fit and no validation image.
    """

    def __init__(self, run: TrainedRun | TrainedEnsemble) -> None:
        self._run = run
        self.folder = run.folder
        self.classes = run.classes
        self.threshold = run.threshold
        self.thresholds = run.thresholds
        self.network = f"{run.network}+corners"
        self.networks = [self.network]

        self._members = list(run.members.values()) if isinstance(run, TrainedEnsemble) else [run]
        self._cfg = self._members[0].cfg
        self._sam_model = self._cfg.SEMISUPNET.CORNERS.MODEL or DEFAULT_MODEL
        self._sam = Sam2(self._sam_model, self._cfg.SEMISUPNET.CORNERS.SIZE, self._cfg.MODEL.DEVICE)
        self._corners = self._stored_or_new_fit()
        logger.info("%s", self._corners.describe(self.classes))

    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Returns the corrected detections in each (H, W, 3) RGB image."""
        self._run.thresholds = self.thresholds  # which the user may have changed
        return [
            self._corners.snap(detections, image, self._sam.mask_boxes)
            for detections, image in zip(self._run.detect_batch(images), images, strict=True)
        ]

    def snap_all(self, detections: Sequence[Detections], samples: Sequence[Sample]) -> list[Detections]:
        """Corrects the detections that the run had in each sample before its threshold.

        Those under half the lowest threshold stay as they are, since each box costs a mask.
        """
        return self._corners.snap_all(detections, samples, self._sam.mask_boxes, self.thresholds.min() / 2)

    def _stored_or_new_fit(self) -> Corners:
        fits = load_json(self.folder.corners)
        key = self._fit_key()
        if key not in fits:
            try:
                fits[key] = asdict(self._fit())
            except UserError as error:
                message = f"The first use of --corners needs the validation images of {self.folder.path}. {error}"
                raise UserError(message) from error
            with suppress(OSError):  # the folder may be another user's
                write_json(self.folder.corners, fits)
        return Corners(**fits[key])

    def _fit_key(self) -> str:
        """Returns the key in corners.json. It names all that a fit depends on, such as the checkpoint."""
        version = digest([(member.step, member.folder.read_results()) for member in self._members])[:12]
        key = f"{self._run.network} {version}; {self._sam_model} at {self._cfg.SEMISUPNET.CORNERS.SIZE}"
        if self._trained_on_validation():
            return f"{key}; by round 0"
        if not self.folder.image_list("val").exists():
            return f"{key}; on the test set"
        return key

    def _fit(self) -> Corners:
        detect, trained_run = self._detector_to_fit()
        samples = fitting_samples(load_dataset(self._validation_set(), scoring=True).samples)
        images = identify_images(sample.file for sample in samples)
        trained_on = find_copies(read_history(trained_run.folder).labeled, images)
        unseen = [sample for sample in samples if sample.file not in trained_on]
        if not unseen:
            raise UserError("It has none with a box that it was not also trained on.")
        return Corners.fit(unseen, lambda _, image: detect(image), len(self.classes), self._sam.mask_boxes)

    def _validation_set(self) -> str:
        """Returns the file or the name of the labels that the run was validated on."""
        if self.folder.image_list("val").exists():
            return str(self.folder.image_list("val"))
        if not self._cfg.DATASETS.TEST:
            raise UserError("It had none.")
        return self._cfg.DATASETS.TEST[0]

    def _trained_on_validation(self) -> bool:
        """Says whether this is an ensemble whose later rounds added the validation images to their training."""
        if not isinstance(self._run, TrainedEnsemble):
            return False
        summary = read_rounds(self.folder)
        return summary["result"] > 0 and not summary["rounds"][summary["result"]]["scores"]

    def _detector_to_fit(self) -> tuple[Callable[[np.ndarray], Detections], Trained]:
        """Loads the detector anew, with its own threshold and tiles whatever this caller has asked for.

        Returns:
            Its function from an image to detections, and a run that knows which images it was trained on.
        """
        run, device = self._run, self._cfg.MODEL.DEVICE
        if isinstance(run, TrainedRun):
            fresh_run = load_run(self.folder.path, run.network, device=device)
            return fresh_run.detect, fresh_run

        summary = read_rounds(self.folder)
        number = 0 if self._trained_on_validation() else summary["result"]
        members = [load_member(self.folder.member(number, name), device) for name in run.members]
        threshold = summary["rounds"][number]["threshold"]
        return lambda image: run.fuse([member.detect(image) for member in members], threshold), members[0]
