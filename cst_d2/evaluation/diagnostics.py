"""The paper's Figures 1 and 5: how tightly teachers and students are coupled, and how good the pseudo-labels are."""

from collections.abc import Sequence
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

_PROBED = 8  # unlabelled images
_GROUPS = 10  # of pseudo-labels, by consistency


def pseudo_label(cfg: CfgNode, model: CycleSelfTraining, image: np.ndarray) -> tuple[Detections, np.ndarray]:
    """Teacher 1's N pseudo-labels for an (H, W, 3) RGB image, in its pixels, and their consistencies (N,)."""
    labels = model.label([prepare_image(cfg, image)[0].to(cfg.MODEL.DEVICE)])[0][0].to("cpu")
    labels = labels[~labels.gt_ignore]
    boxes = labels.gt_boxes.tensor.float().numpy() * np.tile(np.divide(image.shape[:2], labels.image_size)[::-1], 2)
    return Detections(boxes, labels.scores.float().numpy(), labels.gt_classes.numpy()), labels.gt_weights.numpy()


@dataclass(frozen=True)
class Audit:
    """Teacher 1's pseudo-labels against true labels. A right one has the class of an object, and IoU 0.5 with it."""

    right: np.ndarray  # for each pseudo-label
    consistency: np.ndarray
    objects: int

    def figures(self) -> dict[str, float]:
        precision = {"pseudo/precision": float(self.right.mean())} if len(self.right) else {}
        return precision | {"pseudo/recall": float(self.right.sum() / max(self.objects, 1))}

    def by_consistency(self) -> list[tuple[float, float, int]]:
        """Mean consistency, share of right ones and count, in groups of equal size from the least consistent up."""
        order = self.consistency.argsort(kind="stable")
        groups = np.array_split(order, int(np.clip(len(order) // 10, 1, _GROUPS)))
        return [(float(self.consistency[at].mean()), float(self.right[at].mean()), len(at)) for at in groups if len(at)]


def audit(cfg: CfgNode, model: CycleSelfTraining, samples: Sequence[Sample]) -> Audit:
    right: list[bool] = []
    consistency: list[float] = []
    objects = 0
    for sample, image in readable(samples):
        found, weights = pseudo_label(cfg, model, image)
        matches = match_objects(found, sample)
        right += (matches[matches != IN_CROWD] >= 0).tolist()
        consistency += weights[matches != IN_CROWD].tolist()
        objects += len(sample.objects)
    return Audit(np.array(right, dtype=bool), np.array(consistency), objects)


def _weight_distance(first: nn.Module, second: nn.Module) -> float:
    norms = [torch.dist(one, other) for one, other in zip(first.parameters(), second.parameters(), strict=True)]
    return float(torch.stack(norms).norm())


@torch.no_grad()
def coupling(cfg: CfgNode, model: CycleSelfTraining, unlabeled: Sequence[Sample]) -> dict[str, float]:
    """Each teacher against each student, under names such as `kl/T1-S2`.

    The Euclidean distance of their weights (Figure 1a); and on the teacher's pseudo-boxes in a few fixed images, the
    mean distance of their features (5a) and the mean KL divergence of the student's classes from the teacher's (5b).
    """
    teachers = {f"T{number}": teacher for number, teacher in enumerate(model.teachers, start=1)}
    students = {f"S{number}": student for number, student in enumerate(model.students, start=1)}
    networks = teachers | students
    values: dict[str, list[Tensor]] = {}
    for _, pixels in readable(spread(unlabeled, _PROBED)):
        images = [prepare_image(cfg, pixels)[0].to(cfg.MODEL.DEVICE)]
        view = model.stem.view(images)
        features = {name: view(network) for name, network in networks.items()}
        for teacher, (labels,) in zip(teachers, model.label(images), strict=True):
            if not len(boxes := labels.gt_boxes[~labels.gt_ignore]):
                continue
            vectors = {name: networks[name].embed(features[name], [boxes]) for name in (teacher, *students)}
            classes = {name: networks[name].classify(features[name], [boxes]) for name in (teacher, *students)}
            for student in students:
                p, q = classes[teacher], classes[student].clamp(min=1e-12)
                distances = (vectors[teacher] - vectors[student]).norm(dim=1)
                values.setdefault(f"feature_distance/{teacher}-{student}", []).append(distances)
                values.setdefault(f"kl/{teacher}-{student}", []).append(torch.xlogy(p, p / q).sum(dim=1))
    weights = {
        f"weight_distance/{one}-{other}": _weight_distance(teacher, student)
        for one, teacher in teachers.items()
        for other, student in students.items()
    }
    return weights | {name: float(torch.cat(parts).mean()) for name, parts in values.items()}
