"""Where the cycle's batches and pseudo-labels come from: the interface, and the paper's recipe."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm

from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.build import build_micro_batches
from cst_d2.data.loader import Batch, load_steps
from cst_d2.data.splits import TrainingData
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.semisup.pseudo_labels import PseudoLabels
from cst_d2.semisup.quota import DEFAULT_DECAY, ClassQuota


class Recipe(ABC):
    """One way to supply the cycle with batches and pseudo-labels. A run has one, and each process its own.

    Args:
        cfg: The run's config.
        model: The cycle. With SEMISUPNET.CLASS_QUOTA, the recipe plugs a quota into its labeler.
        data: The training images.
        quota_decay: The factor by which the quota forgets at each step.

    Attributes:
        quota: The class quota, or None.
        hooks: Those that the trainer must run for this recipe, before all others.
    """

    def __init__(
        self, cfg: CfgNode, model: CycleSelfTraining, data: TrainingData, quota_decay: float = DEFAULT_DECAY
    ) -> None:
        self.cfg = cfg
        self.model = model
        self.data = data
        self.hooks: list[HookBase] = []
        self.quota: ClassQuota | None = None
        if cfg.SEMISUPNET.CLASS_QUOTA:
            self.quota = ClassQuota(
                share=cfg.SEMISUPNET.CLASS_QUOTA,
                teachers=cfg.SEMISUPNET.PAIRS,
                classes=cfg.MODEL.ROI_HEADS.NUM_CLASSES,
                decay=quota_decay,
            ).to(cfg.MODEL.DEVICE)
            model.labeler.class_thresholds = self.quota.thresholds

    @abstractmethod
    def steps(self, start: int) -> Generator[Iterator[Batch]]:
        """Yields this process's micro-batches for each step from `start` on (line 3 of Algorithm 1)."""

    @abstractmethod
    def self_training_cost(self) -> float:
        """Estimates the time that unlabelled images add to a step, in steps of the burn-in, for the progress bar."""

    def pseudo_labels(self, batch: Batch) -> PseudoLabels:
        """Returns each teacher's labels for the unlabelled images of `batch`. By default the teachers make them now."""
        pseudo_labels = self.model.label(batch.weak)
        if self.quota:
            self.quota.observe(pseudo_labels)
        return pseudo_labels

    def finish_step(self, steps_done: int) -> None:
        """Lets the quota follow the pseudo-labels of the step that has just been taken."""
        if self.quota and steps_done > burn_in_steps(self.cfg):
            self.quota.update()


class OnlineRecipe(Recipe):
    """The paper's recipe: every step has new weak and strong views, and the present teachers label the weak ones."""

    def steps(self, start: int) -> Generator[Iterator[Batch]]:
        """Yields this process's micro-batches of images for each step from `start` on."""
        micro_batches = build_micro_batches(self.cfg, self.data, comm.get_world_size())
        return load_steps(self.cfg, micro_batches, start, comm.get_rank(), comm.get_world_size())

    def self_training_cost(self) -> float:
        """Counts passes: a student's view takes three, with the backward pass, and a teacher's takes one."""
        views_per_labeled_image = 2 if self.cfg.INPUT.WEAK_LABELED_VIEW else 1
        labeled_passes = 3 * views_per_labeled_image * self.cfg.SOLVER.IMG_PER_BATCH_LABEL
        return (3 + 1) * self.cfg.SOLVER.IMG_PER_BATCH_UNLABEL / labeled_passes
