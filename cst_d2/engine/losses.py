"""Sums the losses and pseudo-label counts of micro-batches, on the device, until the next log line."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch
from detectron2.structures import Instances
from detectron2.utils import comm
from torch import Tensor, distributed

from cst_d2.semisup.pseudo_labels import PseudoLabels
from cst_d2.semisup.terms import LossTerm


class LossMeter:
    """Gathers the figures of training steps without waiting for a GPU. `classes` are the names of the classes."""

    def __init__(self, classes: list[str]) -> None:
        self._classes = classes
        self._reset()

    def _reset(self) -> None:
        self._steps = 0
        self._losses: dict[tuple[str, ...], Tensor] = {}  # the sums of each term's losses, by their names
        self._label_sums: Tensor | None = None  # the images, the consistencies, and then the boxes of each class
        self._box_counts: dict[str, list[int]] = defaultdict(list)  # by branch, for each of this process's images

    def add(self, term: LossTerm) -> None:
        """Adds a term's losses, without α, under names such as `student1/labeled/loss_cls`."""
        names = tuple(f"{term.name}/{name}" for name in term.losses)
        losses = torch.stack([loss.detach() for loss in term.losses.values()]).float()
        if names not in self._losses:
            self._losses[names] = torch.zeros_like(losses)
        self._losses[names].add_(losses, alpha=term.share)

    def add_labels(self, pseudo_labels: PseudoLabels, true_labels: Sequence[Instances]) -> None:
        """Counts a micro-batch's pseudo-labels, over all teachers, and the boxes of its labelled images beside them."""
        images = [labels for of_teacher in pseudo_labels for labels in of_teacher]
        self._box_counts["labeled"] += map(len, true_labels)
        self._box_counts["unlabeled"] += map(len, images)  # with the unsure ones

        is_sure = (~torch.cat([labels.gt_ignore for labels in images])).float()
        consistencies = torch.cat([labels.gt_weights for labels in images]) * is_sure
        classes = torch.cat([labels.gt_classes for labels in images])
        boxes_by_class = consistencies.new_zeros(len(self._classes)).index_add_(0, classes, is_sure)
        sums = torch.cat([consistencies.new_full((1,), len(images)), consistencies.sum()[None], boxes_by_class])
        self._label_sums = sums if self._label_sums is None else self._label_sums + sums

    def finish_step(self) -> None:
        """Counts one more step for the means."""
        self._steps += 1

    def means(self) -> dict[str, float]:
        """Returns the means since the last call, over all processes, by their names in the log.

        Every process must call this.
        """
        names = [name for of_term in self._losses for name in of_term]
        sums = torch.cat(list(self._losses.values()))
        if self._label_sums is not None:
            sums = torch.cat([sums, self._label_sums])  # so that one all-reduce and one wait serve both
        if comm.get_world_size() > 1:
            distributed.all_reduce(sums)
        values = sums.tolist()
        loss_sums, label_sums = values[: len(names)], values[len(names) :]

        losses: dict[str, float] = defaultdict(float)
        for name, total in zip(names, loss_sums, strict=True):  # a name comes twice if a term had other losses at times
            losses[name] += total / self._steps
        boxes = {f"boxes_per_image/{branch}": fmean(counts) for branch, counts in self._box_counts.items()}
        self._reset()
        return dict(losses) | _branch_totals(losses) | self._label_means(label_sums) | boxes

    def _label_means(self, sums: list[float]) -> dict[str, float]:
        if not sums:
            return {}
        images, consistency, *boxes_by_class = sums
        boxes = sum(boxes_by_class)
        means = {"pseudo/per_image": boxes / images}
        for name, count in zip(self._classes, boxes_by_class, strict=True):
            means[f"pseudo_per_image/{name}"] = count / images
        if boxes:
            means["pseudo/consistency"] = consistency / boxes
        return means


def _branch_totals(losses: dict[str, float]) -> dict[str, float]:
    """Returns the mean student's whole loss in each branch, as `loss/labeled`, `loss/unlabeled` and `loss/control`."""
    student_count = len({name.partition("/")[0] for name in losses if name.startswith("student")})
    totals: dict[str, float] = defaultdict(float)
    for name, loss in losses.items():
        branch = name.split("/")[1]
        totals[f"loss/{branch}"] += loss / student_count
    return dict(totals)
