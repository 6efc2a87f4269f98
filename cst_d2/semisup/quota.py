"""A score threshold for each teacher and class, so that no class takes over the pseudo-labels."""

import torch
from detectron2.utils import comm
from torch import Tensor, distributed, nn

from cst_d2.semisup.pseudo_labels import PseudoLabels
from cst_d2.structures.dataset import Sample

DEFAULT_DECAY = 0.98
_BINS = 100  # of the histogram of scores from 0 to 1


class ClassQuota(nn.Module):
    """Lets through a teacher's best boxes of each class, in proportion to that class's boxes in the labelled images.

    It keeps a histogram of recent scores. It is a module so that checkpoints hold it.

    Args:
        share: The pseudo-labels of a class per image, as a share of its true boxes per labelled image.
        teachers: The number of teachers.
        classes: The number of classes, K.
        decay: The factor by which the histogram shrinks at each step.
    """

    allowed: Tensor  # (K,) boxes per image
    counts: Tensor  # (teachers, K, bins), the histogram
    images: Tensor  # the number of images that the histogram is of
    _observed: Tensor  # this step's `counts` and then its `images`, flat, so that one all-reduce sums both

    def __init__(self, *, share: float, teachers: int, classes: int, decay: float = DEFAULT_DECAY) -> None:
        super().__init__()
        self.share = share
        self.decay = decay
        self.register_buffer("allowed", torch.zeros(classes))
        self.register_buffer("counts", torch.zeros(teachers, classes, _BINS))
        self.register_buffer("images", torch.zeros(()))
        self.register_buffer("_observed", torch.zeros(self.counts.numel() + 1), persistent=False)

    def set_labeled(self, samples: list[Sample]) -> None:
        """Sets each class's quota from the labelled `samples`."""
        classes = torch.tensor([label.category for sample in samples for label in sample.objects], dtype=torch.int64)
        self.allowed.copy_(self.share * classes.bincount(minlength=len(self.allowed)) / len(samples))

    def thresholds(self) -> Tensor:
        """Returns the (teachers, K) scores above which each class has kept to its quota in recent steps.

        They are fixed during a step, so they do not depend on how it is cut into micro-batches.
        """
        boxes_from_bin_up = self.counts.flip(2).cumsum(2).flip(2)
        is_over_quota = boxes_from_bin_up > (self.allowed * self.images)[:, None]
        return is_over_quota.sum(2).clamp(max=_BINS - 1) / _BINS

    def observe(self, pseudo_labels: PseudoLabels) -> None:
        """Notes the `scores` and `gt_classes` of new pseudo-labels. They count from the next `update` on."""
        histograms = self._observed[:-1].view(len(pseudo_labels), -1)
        for histogram, images in zip(histograms, pseudo_labels, strict=True):
            scores = torch.cat([image.scores for image in images])
            classes = torch.cat([image.gt_classes for image in images])
            bins = (scores * _BINS).long().clamp(max=_BINS - 1)
            histogram.index_add_(0, classes * _BINS + bins, torch.ones_like(scores))
        self._observed[-1:] += len(pseudo_labels[0])

    def update(self) -> None:
        """Adds what all processes have observed in this step to the decayed histogram. Every process must call it."""
        if comm.get_world_size() > 1:
            distributed.all_reduce(self._observed)
        self.counts.mul_(self.decay).add_(self._observed[:-1].view_as(self.counts))
        self.images.mul_(self.decay).add_(self._observed[-1])
        self._observed.zero_()
