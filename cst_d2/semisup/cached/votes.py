"""Pseudo-labels that are better than the teacher that makes them: votes over several views, with better corners."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes

from cst_d2.data.mapper import to_tensor
from cst_d2.data.samples import readable
from cst_d2.media.images import resize, scaled_size
from cst_d2.modeling.detector import Detector, Features
from cst_d2.pseudo_masks.corners import Corners, MaskBoxes
from cst_d2.pseudo_masks.margins import fit_margins, fitting_samples, grown, matched
from cst_d2.semisup.cached.view_cache import Encode
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.structures.boxes import box_iou
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections

_VOTING_SCORE = 0.05  # that a detection needs to vote
_SAME_OBJECT = 0.6  # the IoU from which votes are joined


def vote(views: Sequence[Detections]) -> Detections:
    """One box for each object, from the detections in several views of an image.

    The best box that is left takes from each other view the nearest one of its class. Their corners are averaged by
    score, and the new score is the mean of score · IoU over all views. Weighted boxes fusion will not do here: it lets
    a view's weak boxes join its best one and pull the mean score down, most of all around large objects.
    """
    boxes, scores, classes = (
        np.concatenate([getattr(view, name) for view in views]) for name in ("boxes", "scores", "classes")
    )
    source = np.repeat(np.arange(len(views)), list(map(len, views)))
    of_view, free, rows = source == np.arange(len(views))[:, None], np.ones(len(boxes), bool), []
    for best in np.argsort(-scores, kind="stable"):
        if not free[best]:
            continue
        iou = box_iou(boxes[best, None], boxes)[0] * (free & (classes == classes[best]))
        others = iou * of_view[np.arange(len(views)) != source[best]]
        voters = np.append(best, others.argmax(axis=1)[others.max(axis=1) > _SAME_OBJECT])
        free[voters] = False
        corners = np.average(boxes[voters], axis=0, weights=scores[voters])
        rows.append((*corners, scores[voters] @ iou[voters] / len(views), classes[best]))
    table = np.reshape(rows, (-1, 6))
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int64))


@dataclass(frozen=True)
class _View:
    """An image that has been resized, perhaps mirrored and then transposed, and encoded."""

    stem: Features
    mirrored: bool
    transposed: bool
    size: tuple[int, int]  # the width and height of the image itself

    def detect(self, teacher: Detector, features: Features, least_score: float) -> Detections:
        """In the pixels of the image itself. `features` are the teacher's of this view."""
        found = teacher.detect(features, least_score)[0].to("cpu")
        boxes = found.pred_boxes.tensor.numpy() / (found.image_size[::-1] * 2)
        boxes = boxes[:, [1, 0, 3, 2]] if self.transposed else boxes
        if self.mirrored:
            boxes[:, [0, 2]] = 1 - boxes[:, [2, 0]]
        return Detections(boxes * (self.size * 2), found.scores.float().numpy(), found.pred_classes.numpy())


class Voter:
    """Labels whole images with the model's present teachers, which must share one frozen part."""

    def __init__(self, cfg: CfgNode, model: CycleSelfTraining, labeled: Sequence[Sample], encode: Encode) -> None:
        self._cfg, self._model, self._labeled, self._encode = cfg, model, labeled, encode
        self._classes: int = cfg.MODEL.ROI_HEADS.NUM_CLASSES
        self.margins = np.zeros((self._classes, 4))
        self.corners: Corners | None = None
        self.mask_boxes: MaskBoxes | None = None

    def _view(self, image: np.ndarray, number: int) -> _View:
        """It has the `number`-th of SEMISUPNET.VOTE_ZOOMS. All but the first are mirrored, and each fourth is also
        transposed, as far as training does these things.
        """
        inputs, zoom = self._cfg.INPUT, self._cfg.SEMISUPNET.VOTE_ZOOMS[number]
        sides = (round(zoom * side) for side in (inputs.MIN_SIZE_TEST, inputs.MAX_SIZE_TEST))
        pixels = resize(image, *scaled_size(image.shape[0], image.shape[1], *sides))
        mirrored = number > 0 and inputs.RANDOM_FLIP in ("horizontal", "both")
        transposed = number % 4 == 3 and inputs.CACHE.TURN_PROB > 0
        pixels = pixels[:, ::-1] if mirrored else pixels
        tensor = to_tensor(np.ascontiguousarray(pixels.swapaxes(0, 1) if transposed else pixels), inputs.FORMAT)
        return _View(self._encode([tensor]), mirrored, transposed, (image.shape[1], image.shape[0]))

    @cached_property
    def _labeled_views(self) -> dict[Sample, _View]:
        return {sample: self._view(image, 0) for sample, image in readable(fitting_samples(self._labeled))}

    @torch.no_grad()
    def _detect_labeled(self, sample: Sample) -> Detections:
        view, teacher = self._labeled_views[sample], self._model.teachers[0]
        return view.detect(teacher, teacher.features(view.stem), self._model.labeler.threshold)

    def fit_margins(self) -> np.ndarray:
        """(K, 4): what teacher 1's boxes lack on the labelled images.

        Uncorrected, that adds up as each teacher learns from the last.
        """
        rows = [matched(self._detect_labeled(sample), sample) for sample in self._labeled_views]
        truth, own, boxes = map(np.concatenate, zip(*rows, strict=True)) if rows else np.zeros((3, 0))
        return fit_margins(truth, boxes, own, self._classes)

    def fit_corners(self, mask_boxes: MaskBoxes) -> Corners:
        """On unrefined boxes. Refined ones are far more exact on the labelled images than on any other."""

        def detect(sample: Sample, _: np.ndarray) -> Detections:
            return self._with_margins(self._detect_labeled(sample))

        teacher = self._model.teachers[0]
        teacher.refining = False
        try:
            return Corners.fit(list(self._labeled_views), detect, self._classes, mask_boxes)
        finally:
            teacher.refining = True

    def _with_margins(self, found: Detections) -> Detections:
        return replace(found, boxes=grown(found.boxes, self.margins[found.classes]))

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> torch.Tensor:
        """(R, 8), a row for each box: its teacher, its corners as fractions of the image, score, class, consistency."""
        labeler, size = self._model.labeler, np.array(image.shape[1::-1] * 2)
        views = [self._view(image, number) for number in range(len(self._cfg.SEMISUPNET.VOTE_ZOOMS))]
        features = cache(lambda network, number: network.features(views[number].stem))
        rows, least = [], min(labeler.threshold, labeler.unsure_threshold)
        for index, pair in enumerate(labeler.pairs(list(self._model.teachers), list(self._model.students))):
            votes = [
                view.detect(pair[0], features(pair[0], at), min(_VOTING_SCORE, least)) for at, view in enumerate(views)
            ]
            voted = vote(votes).above(least)
            weights = np.ones(len(voted))
            if labeler.consistency and len(voted):
                pixels = torch.from_numpy(voted.boxes / size * (views[0].stem.image_sizes[0][::-1] * 2))
                opinions = (each.classify(features(each, 0), [Boxes(pixels.to(each.device))]) for each in pair)
                weights = labeler.consistency(*opinions).float().cpu().numpy()
            rows.append(
                np.column_stack([np.full(len(voted), index), voted.boxes, voted.scores, voted.classes, weights])
            )
        table = np.concatenate(rows)
        found = self._with_margins(Detections(table[:, 1:5], table[:, 5], table[:, 6].astype(int)))
        if self.corners and self.mask_boxes:
            found = self.corners.snap(found, image, self.mask_boxes, labeler.threshold)
        table[:, 1:5] = (found.boxes / size).clip(0, 1)
        return torch.from_numpy(table).float()
