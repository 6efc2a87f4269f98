"""Sums the losses and pseudo-label counts of micro-batches, on the device, until the next log line."""

from collections import defaultdict
from typing import Any

import torch
from detectron2.utils import comm
from torch import distributed

from cst_d2.semisup.cycle import Outcome


class LossMeter:
    def __init__(self, classes: list[str]) -> None:
        self._classes = classes
        self.steps = 0  # that the sums are of; the trainer counts them
        self._losses: dict[str, Any] = defaultdict(float)
        self._pseudo: Any = 0.0  # images labelled, sum of consistencies, then boxes of each class

    def add(self, outcome: Outcome) -> None:
        for name, loss in outcome.losses.items():
            self._losses[name] += loss
        if images := [image for labels in outcome.pseudo_labels for image in labels]:
            sure = (~torch.cat([image.gt_ignore for image in images])).float()
            weights = torch.cat([image.gt_weights for image in images]) * sure
            classes = torch.cat([image.gt_classes for image in images])
            counts = weights.new_zeros(len(self._classes)).index_add_(0, classes, sure)
            self._pseudo += torch.cat([weights.new_full((1,), len(images)), weights.sum()[None], counts])

    def means(self) -> dict[str, float]:
        """The means over the steps since the last call and over all processes, every one of which must call this."""
        names = list(self._losses)
        sums = torch.stack(list(self._losses.values()))
        if isinstance(self._pseudo, torch.Tensor):
            sums = torch.cat([sums, self._pseudo])
        if comm.get_world_size() > 1:
            distributed.all_reduce(sums)
        values = sums.tolist()
        self._losses.clear()
        steps, self.steps, self._pseudo = self.steps, 0, 0.0

        means = {name: total / steps for name, total in zip(names, values, strict=False)}
        students = len({name.partition("/")[0] for name in names if name.startswith("student")})
        for branch in ("labeled", "unlabeled", "control"):
            if terms := [means[name] for name in names if name.split("/")[1] == branch]:
                means[f"loss/{branch}"] = sum(terms) / students
        if len(values) > len(names):
            images, consistency, *counts = values[len(names) :]
            means["pseudo/per_image"] = sum(counts) / images
            means |= {
                f"pseudo_per_image/{name}": count / images for name, count in zip(self._classes, counts, strict=True)
            }
            if sum(counts):
                means["pseudo/consistency"] = consistency / sum(counts)
        return means
