"""The paper's Figures 1 and 5: how tightly teachers and students are coupled, and how good the pseudo-labels are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from cst_d2.data.samples import readable, spread
from cst_d2.evaluation.matching import IN_CROWD, match_objects
from cst_d2.inference.predictor import prepare_image
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.tiling.cutting import random_tile

_COUPLING_IMAGES = 8  # unlabelled images on which teachers and students are compared
_MOST_GROUPS, _LEAST_GROUP_SIZE = 10, 10  # of pseudo-labels, by consistency


def pseudo_label(cfg: CfgNode, model: CycleSelfTraining, image: np.ndarray) -> tuple[Detections, np.ndarray]:
    """Labels an (H, W, 3) RGB image as teacher 1 does in training.

    Returns:
        The N pseudo-labels, in the image's pixels, and their (N,) consistencies.
    """
    tensor, (height, width) = prepare_image(cfg, image)
    (labels,) = model.label([tensor.to(cfg.MODEL.DEVICE)])[0]
    labels = labels.to("cpu")
    labels = labels[~labels.gt_ignore]
    detections = Detections(
        boxes=labels.gt_boxes.tensor.float().numpy(),
        scores=labels.scores.float().numpy(),
        classes=labels.gt_classes.numpy(),
    )
    seen_height, seen_width = labels.image_size
    return detections.rescaled((seen_width, seen_height), (width, height)), labels.gt_weights.numpy()


@dataclass(frozen=True)
class Audit:
    """Teacher 1's N pseudo-labels against true labels. A right one has the class of an object, and IoU 0.5 with it."""

    right: np.ndarray  # (N,) booleans
    consistency: np.ndarray  # (N,)
    objects: int  # how many the true labels have

    def figures(self) -> dict[str, float]:
        """Returns the recall of the pseudo-labels for the log, and their precision if there are any."""
        precision = {"pseudo/precision": float(self.right.mean())} if len(self.right) else {}
        return precision | {"pseudo/recall": float(self.right.sum() / max(self.objects, 1))}

    def by_consistency(self) -> list[tuple[float, float, int]]:
        """Divides the pseudo-labels into groups of equal size, from the least consistent up.

        Returns:
            For each group its mean consistency, its share of right labels, and its size.
        """
        if not len(self.right):
            return []
        order = self.consistency.argsort(kind="stable")
        group_count = min(max(1, len(order) // _LEAST_GROUP_SIZE), _MOST_GROUPS)
        return [
            (float(self.consistency[group].mean()), float(self.right[group].mean()), len(group))
            for group in np.array_split(order, group_count)
        ]


def audit(cfg: CfgNode, model: CycleSelfTraining, samples: Sequence[Sample]) -> Audit:
    """Checks teacher 1's pseudo-labels on labelled images. Of an image that training would cut, it takes one tile."""
    right: list[bool] = []
    consistency: list[float] = []
    objects = 0
    for whole_sample, whole_image in readable(samples):
        sample, image = random_tile(cfg, whole_sample, whole_image)
        detections, weights = pseudo_label(cfg, model, image)
        matches = match_objects(detections, sample)
        is_counted = matches != IN_CROWD
        right += (matches[is_counted] >= 0).tolist()
        consistency += weights[is_counted].tolist()
        objects += len(sample.objects)
    return Audit(np.array(right, dtype=bool), np.array(consistency), objects)


@torch.no_grad()
def coupling(cfg: CfgNode, model: CycleSelfTraining, unlabeled: Sequence[Sample]) -> dict[str, float]:
    """Compares each teacher with each student.

    Returns:
        Under names such as `kl/T1-S2`: the Euclidean `weight_distance` (Figure 1a); and on the teacher's pseudo-boxes
        in a few fixed images, the mean `feature_distance` (5a) and the mean `kl` divergence of the student's classes
        from the teacher's (5b).
    """
    figures = {}
    for teacher_number, teacher in enumerate(model.teachers, start=1):
        for student_number, student in enumerate(model.students, start=1):
            figures[f"weight_distance/T{teacher_number}-S{student_number}"] = _weight_distance(teacher, student)
    by_name = defaultdict(list)
    for _, image in readable(spread(unlabeled, _COUPLING_IMAGES)):
        tensor, _ = prepare_image(cfg, image)
        for name, by_box in _box_differences(model, tensor.to(cfg.MODEL.DEVICE)):
            by_name[name].append(by_box)
    return figures | {name: float(torch.cat(parts).mean()) for name, parts in by_name.items()}


def _weight_distance(first: nn.Module, second: nn.Module) -> float:
    distances = [torch.dist(one, other) for one, other in zip(first.parameters(), second.parameters(), strict=True)]
    return float(torch.stack(distances).norm())


def _box_differences(model: CycleSelfTraining, image: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yields the name of a figure, and its value on each of a teacher's pseudo-boxes in a (3, H, W) image."""
    features_of = model.stem.view([image])
    features = {network: features_of(network) for network in (*model.teachers, *model.students)}
    teachers_and_labels = zip(model.teachers, model.label([image]), strict=True)
    for teacher_number, (teacher, (labels,)) in enumerate(teachers_and_labels, start=1):
        boxes = labels.gt_boxes[~labels.gt_ignore]
        if not len(boxes):
            continue
        teacher_vectors = teacher.embed(features[teacher], [boxes])
        teacher_classes = teacher.classify(features[teacher], [boxes])
        for student_number, student in enumerate(model.students, start=1):
            student_vectors = student.embed(features[student], [boxes])
            student_classes = student.classify(features[student], [boxes]).clamp(min=1e-12)
            pair = f"T{teacher_number}-S{student_number}"
            yield f"feature_distance/{pair}", (teacher_vectors - student_vectors).norm(dim=1)
            yield f"kl/{pair}", torch.xlogy(teacher_classes, teacher_classes / student_classes).sum(dim=1)
