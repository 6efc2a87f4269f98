"""A score threshold for each teacher and class, so that no class takes over the pseudo-labels."""

import torch
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor, distributed, nn

from cst_d2.structures.dataset import Sample

_BINS = 100
DECAY = 0.98


class ClassQuota(nn.Module):
    """Lets through a teacher's best boxes of a class, up to `share` of that class's boxes per labelled image."""

    allowed: Tensor  # (K,) boxes per image
    counts: Tensor  # (teachers, K, bins) of recent scores
    images: Tensor  # that those counts are from
    _new: Tensor

    def __init__(self, *, share: float, teachers: int, classes: int, decay: float = DECAY) -> None:
        """The counts of recent scores shrink by `decay` at each step."""
        super().__init__()
        self.share, self._decay = share, decay
        self.register_buffer("allowed", torch.zeros(classes))
        self.register_buffer("counts", torch.zeros(teachers, classes, _BINS))
        self.register_buffer("images", torch.zeros(()))
        self.register_buffer("_new", torch.zeros(self.counts.numel() + 1), persistent=False)  # counts, then images

    def set_labeled(self, samples: list[Sample]) -> None:
        classes = torch.tensor([label.category for sample in samples for label in sample.objects], dtype=torch.int64)
        self.allowed.copy_(self.share * classes.bincount(minlength=len(self.allowed)) / len(samples))

    def thresholds(self) -> Tensor:
        """(teachers, K). They are fixed during a step, so they do not depend on the size of its micro-batches."""
        from_here_up = self.counts.flip(2).cumsum(2).flip(2)
        too_low = from_here_up > (self.allowed * self.images)[:, None]
        return too_low.sum(2).clamp(max=_BINS - 1) / _BINS

    def observe(self, labels: list[list[Instances]]) -> None:
        for counts, images in zip(self._new[:-1].view(len(labels), -1), labels, strict=True):
            scores, classes = (torch.cat([image.get(name) for image in images]) for name in ("scores", "gt_classes"))
            counts.index_add_(
                0, classes * _BINS + (scores * _BINS).long().clamp(max=_BINS - 1), torch.ones_like(scores)
            )
        self._new[-1:] += len(labels[0])

    def update(self) -> None:
        """Adds the scores that all processes observed in this step to the decayed counts."""
        if comm.get_world_size() > 1:
            distributed.all_reduce(self._new)
        self.counts.mul_(self._decay).add_(self._new[:-1].view_as(self.counts))
        self.images.mul_(self._decay).add_(self._new[-1])
        self._new.zero_()
