"""The hook that gives cached views their pseudo-labels, and keeps those in checkpoints."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor

from cst_d2.config.schedule import burn_in_steps
from cst_d2.pseudo_masks.corners import Corners
from cst_d2.pseudo_masks.segmenters import Sam2
from cst_d2.semisup.cached.votes import Voter, labels_of_teacher
from cst_d2.semisup.pseudo_labels import PseudoLabeler
from cst_d2.semisup.quota import ClassQuota
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)

type Autocast = Callable[[], AbstractContextManager[object]]
"""Opens a block in which the networks compute in the precision of training."""

_MARGIN_PERIOD = 40  # steps between two fits of the margins


class VotingHook(HookBase):
    """Labels each unlabelled image once, as it enters the cache, and remembers the labels while it is there.

    A resumed run encodes the cached images again, but has later teachers. So checkpoints hold the labels, under the
    name of this class.

    Args:
        cfg: The run's config.
        voter: Makes the labels. The hook keeps its corrections of the corners fitted.
        labeler: The cycle's, which knows the scores that pseudo-labels need.
        quota: Is told of each new image's scores, unless it is None.
        autocast: The precision in which the teachers vote.
    """

    def __init__(
        self, cfg: CfgNode, voter: Voter, labeler: PseudoLabeler, quota: ClassQuota | None, autocast: Autocast
    ) -> None:
        self._cfg = cfg
        self._voter = voter
        self._labeler = labeler
        self._quota = quota
        self._autocast = autocast
        self._teacher_indices = range(cfg.SEMISUPNET.PAIRS)
        self._tables: dict[int, Tensor] = {}  # by the image's number, from all processes
        self._new_tables: dict[int, Tensor] = {}  # those that this process has made in this step

    def label(self, number: int, image: np.ndarray, oldest: int) -> Tensor:
        """Returns the `Voter`'s table for an (H, W, 3) RGB image, and makes it unless it is remembered.

        Args:
            number: The image's number in the unlabelled stream.
            image: Its pixels.
            oldest: The tables of images before this number are forgotten, since no cache holds them any more.
        """
        if number not in self._tables:
            with self._autocast():
                table = self._voter(image)
            self._tables[number] = self._new_tables[number] = table
            if self._quota:
                device = self._cfg.MODEL.DEVICE
                self._quota.observe([[labels_of_teacher(table, index, device)] for index in self._teacher_indices])
        self._tables = {kept: table for kept, table in self._tables.items() if kept >= oldest}
        return self._tables[number]

    def thresholds(self) -> Tensor:
        """Returns the (teachers, K) scores that pseudo-labels need at present, on the CPU."""
        classes = torch.arange(self._cfg.MODEL.ROI_HEADS.NUM_CLASSES, device=self._cfg.MODEL.DEVICE)
        return torch.stack([self._labeler.needed_scores(index, classes) for index in self._teacher_indices]).cpu()

    def before_train(self) -> None:
        """Loads SAM 2 if SEMISUPNET.CORNERS.MODEL names it. That is done now, so that a failure comes early."""
        settings = self._cfg.SEMISUPNET.CORNERS
        corners = self._voter.corners
        has_proved_useless = corners is not None and not any(corners.weights)
        if not settings.MODEL or self.trainer.finished or has_proved_useless:
            return
        try:
            self._voter.mask_boxes = Sam2(settings.MODEL, settings.SIZE, self._cfg.MODEL.DEVICE).mask_boxes
        except UserError as error:
            raise UserError(f'{error} To train without it, add --resume SEMISUPNET.CORNERS.MODEL "".') from error

    def before_step(self) -> None:
        """Fits the corrections of the corners when they are due. All processes take those of the first."""
        steps_since_burn_in = self.trainer.step - burn_in_steps(self._cfg)
        if steps_since_burn_in < 0:
            return
        voter = self._voter
        with self._autocast():
            if steps_since_burn_in % _MARGIN_PERIOD == 0:
                voter.margins = comm.all_gather(voter.fit_margins())[0]
            if voter.mask_boxes and not voter.corners:
                corners = comm.all_gather(voter.fit_corners(voter.mask_boxes))[0]
                voter.corners = corners
                logger.info("%s", corners.describe(self.trainer.data.classes))

    def after_step(self) -> None:
        """Shares this step's new labels with all processes, since only the first writes checkpoints."""
        if self.trainer.self_training:
            for tables in comm.all_gather(self._new_tables):
                self._tables |= tables
            self._new_tables = {}

    def state_dict(self) -> dict[str, Any]:
        """Returns the remembered labels and the fitted corrections."""
        corners = self._voter.corners
        return {
            "labels": dict(sorted(self._tables.items())),
            "margins": self._voter.margins.tolist(),
            "corners": asdict(corners) if corners else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` gave."""
        self._tables = state["labels"]
        self._voter.margins = np.array(state["margins"])
        self._voter.corners = Corners(**state["corners"]) if state["corners"] else None
