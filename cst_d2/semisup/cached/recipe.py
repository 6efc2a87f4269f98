"""The default detector's recipe, behind the interface that the trainer uses."""

from collections.abc import Generator, Iterator

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.loader import Batch
from cst_d2.data.splits import TrainingData
from cst_d2.semisup.cached.batches import CachedBatches
from cst_d2.semisup.cached.votes import Encode, Voter
from cst_d2.semisup.cached.voting import Autocast, VotingHook
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.semisup.pseudo_labels import PseudoLabels
from cst_d2.semisup.quota import DEFAULT_DECAY
from cst_d2.semisup.recipe import Recipe
from cst_d2.utils.errors import UserError

_QUOTA_IMAGES = 128  # the quota remembers at least so many, since a step labels few new ones
_COST_OF_A_VIEW = 0.2  # what each view of an unlabelled image adds to a step, in steps of the burn-in


class CachedRecipe(Recipe):
    """Trains on mosaics of cached views. The teachers label an image once, by a vote, as it enters the cache.

    Args:
        cfg: The run's config.
        model: The cycle.
        data: The training images.
        encode: Runs the frozen part.
        dtype: That in which the trained part computes.
        autocast: Opens a block in that precision.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: CycleSelfTraining,
        data: TrainingData,
        encode: Encode,
        dtype: torch.dtype,
        autocast: Autocast,
    ) -> None:
        quota_decay = max(DEFAULT_DECAY, 1 - cfg.INPUT.CACHE.VIEWS_PER_STEP / _QUOTA_IMAGES)
        super().__init__(cfg, model, data, quota_decay)
        self._encode = encode
        self._dtype = dtype
        voter = Voter(cfg, model, data.labeled, encode)
        self._voting = VotingHook(cfg, voter, model.labeler, self.quota, autocast)
        if burn_in_steps(cfg) < cfg.SOLVER.MAX_ITER:
            self.hooks.append(self._voting)

    def steps(self, start: int) -> Generator[Iterator[Batch]]:
        """Yields this process's micro-batches of encoded mosaics for each step from `start` on."""
        if not (self.model.stem.is_shared() and self.model.students[0].frozen_modules()):
            raise UserError("INPUT.CACHE.MEGABYTES needs a frozen part that all networks share. Set it to 0.")
        batches = CachedBatches(self.cfg, self.data, self._encode, self._voting, self._dtype, comm.get_world_size())
        return batches.steps(start, comm.get_rank())

    def pseudo_labels(self, batch: Batch) -> PseudoLabels:
        """Returns the voted labels that `batch` carries. A batch from a script's own loader is labelled now."""
        return batch.pseudo_labels or super().pseudo_labels(batch)

    def self_training_cost(self) -> float:
        """Adds the students' passes over the unlabelled mosaics to the teachers' votes."""
        mosaics = self.cfg.SOLVER.IMG_PER_BATCH_UNLABEL / self.cfg.SOLVER.IMG_PER_BATCH_LABEL
        views = len(self.cfg.SEMISUPNET.VOTE_ZOOMS) + self.cfg.INPUT.CACHE.UNLABELED_VIEWS
        return 4 / 3 * mosaics + _COST_OF_A_VIEW * views
