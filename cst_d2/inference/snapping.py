"""`--corners`: a run's detections, with their boxes moved towards SAM 2's masks for the classes where that helps."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import cast

import numpy as np
from detectron2.config import CfgNode

from cst_d2.data.catalog import load_dataset
from cst_d2.inference.run import Trained, TrainedEnsemble, TrainedRun, load_run
from cst_d2.pseudo_masks.corners import Corners
from cst_d2.pseudo_masks.segmenters import DEFAULT_MODEL, Sam2
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.utils.digests import digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json

logger = logging.getLogger(__name__)


class Snapped(Trained):
    """The run's validation images decide how far each class is moved. corners.json keeps that for the next time."""

    def __init__(self, run: Trained) -> None:
        self._run, self.folder, self.classes, self.threshold = run, run.folder, run.classes, run.threshold
        self.network = f"{run.network}+corners"
        self.networks = [self.network]
        members = list(run.members.values()) if isinstance(run, TrainedEnsemble) else [cast(TrainedRun, run)]
        cfg = members[0].cfg
        model, side = cfg.SEMISUPNET.CORNERS.MODEL or DEFAULT_MODEL, cfg.SEMISUPNET.CORNERS.SIZE
        self._sam = Sam2(model, side, cfg.MODEL.DEVICE)
        version = digest([(member.step, member.folder.read_results()) for member in members])[:12]
        key = f"{run.network} {version}; {model} at {side}"
        if key not in (fitted := load_json(self.folder.corners)):
            fitted[key] = asdict(self._fit(cfg))
            with suppress(OSError):  # the folder may be another user's
                write_json(self.folder.corners, fitted)
        self._corners = Corners(**fitted[key])
        logger.info("%s", self._corners.describe(self.classes))

    def _fit(self, cfg: CfgNode) -> Corners:
        """With the run's own threshold and tiles, whatever this caller has asked for."""
        names = [*map(str, self.folder.data.glob("val.json")), *cfg.DATASETS.TEST]
        network = None if isinstance(self._run, TrainedEnsemble) else self._run.network
        run = load_run(self.folder.path, network, device=cfg.MODEL.DEVICE)
        try:
            if not names:
                raise UserError("It had none.")
            samples = load_dataset(names[0]).samples
            return Corners.fit(samples, lambda _, image: run.detect(image), len(self.classes), self._sam.mask_boxes)
        except UserError as error:
            raise UserError(
                f"The first use of --corners needs the validation images of {self.folder.path}. {error}"
            ) from error

    def snap_all(self, found: Sequence[Detections], samples: Sequence[Sample]) -> list[Detections]:
        """For detections before the threshold. Those under half of it stay as they are, since each box costs a mask."""
        return self._corners.snap_all(found, samples, self._sam.mask_boxes, self.threshold / 2)

    def detect_batch(self, images: Sequence[np.ndarray]) -> list[Detections]:
        return [
            self._corners.snap(found, image, self._sam.mask_boxes)
            for found, image in zip(self._run.detect_batch(images), images, strict=True)
        ]
