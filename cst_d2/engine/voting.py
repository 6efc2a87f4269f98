"""The hook that gives cached views their pseudo-labels, and keeps those in checkpoints."""

import logging
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from detectron2.engine import HookBase
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor

from cst_d2.config.schedule import burn_in_steps
from cst_d2.pseudo_masks.corners import Corners
from cst_d2.pseudo_masks.segmenters import Sam2
from cst_d2.semisup.cached.votes import Voter
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
_MARGIN_PERIOD = 40  # steps


class VotingHook(HookBase):
    """An unlabelled image is labelled once, as its views enter the cache. A resumed run has other teachers, and so
    it must find the labels of the images that it encodes again.
    """

    def __init__(self, voter: Voter) -> None:
        self._voter = voter
        self._labels: dict[int, Tensor] = {}  # by the image's number, of all processes
        self._new: dict[int, Tensor] = {}  # of this process, in this step

    def before_train(self) -> None:
        cfg, voter = self.trainer.cfg, self._voter
        model, side = cfg.SEMISUPNET.CORNERS.MODEL, cfg.SEMISUPNET.CORNERS.SIZE
        if model and not self.trainer.finished and (not voter.corners or any(voter.corners.weights)):
            try:  # now, so that a failure comes early
                voter.mask_boxes = Sam2(model, side, cfg.MODEL.DEVICE).mask_boxes
            except UserError as error:
                raise UserError(f'{error} To train without it, add --resume SEMISUPNET.CORNERS.MODEL "".') from error

    def before_step(self) -> None:
        trainer, voter = self.trainer, self._voter
        if (steps := trainer.step - burn_in_steps(trainer.cfg)) < 0:
            return
        with trainer.student_optimizer.autocast():
            if steps % _MARGIN_PERIOD == 0:
                voter.margins = comm.all_gather(voter.fit_margins())[0]
            if voter.mask_boxes and not voter.corners:
                voter.corners = corners = comm.all_gather(voter.fit_corners(voter.mask_boxes))[0]
                logger.info("%s", corners.describe(trainer.data.classes))

    def label(self, number: int, image: np.ndarray, oldest: int) -> Tensor:
        """What `Voter` gives for the image `number` of the stream. Those before `oldest` are in no cache any more."""
        if number not in self._labels:
            with self.trainer.student_optimizer.autocast():
                self._labels[number] = self._new[number] = rows = self._voter(image)
            if quota := self.trainer.model.quota:
                by_teacher = (rows[rows[:, 0] == each].to(self.trainer.device) for each in range(len(quota.counts)))
                quota.observe(
                    [[Instances((1, 1), scores=own[:, 5], gt_classes=own[:, 6].long())] for own in by_teacher]
                )
        self._labels = {each: rows for each, rows in self._labels.items() if each >= oldest}
        return self._labels[number]

    def thresholds(self) -> Tensor:
        """(teachers, K): the scores that pseudo-labels need at present."""
        model, classes = self.trainer.model, torch.arange(len(self.trainer.data.classes), device=self.trainer.device)
        return torch.stack([model.labeler.needed_scores(each, classes) for each in range(len(model.teachers))]).cpu()

    def after_step(self) -> None:
        if self.trainer.self_training:
            for shard in comm.all_gather(self._new):
                self._labels |= shard
            self._new = {}

    def state_dict(self) -> dict[str, Any]:
        corners = self._voter.corners and asdict(self._voter.corners)
        return {
            "labels": dict(sorted(self._labels.items())),
            "margins": self._voter.margins.tolist(),
            "corners": corners,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._labels, self._voter.margins = state["labels"], np.array(state["margins"])
        self._voter.corners = Corners(**state["corners"]) if state["corners"] else None
