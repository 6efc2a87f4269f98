"""Pseudo-labels that are better than the teacher that makes them: votes over several views, with better corners."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.data.images import to_tensor
from cst_d2.data.samples import readable
from cst_d2.ensemble.voting import vote
from cst_d2.media.images import resize, scaled_size
from cst_d2.modeling.detector import Detector
from cst_d2.pseudo_masks.corners import Corners, MaskBoxes
from cst_d2.pseudo_masks.margins import fit_margins, fitting_samples, grown, matched
from cst_d2.semisup.cached.orientation import Orientation, Symmetries
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.semisup.pseudo_labels import Judges
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.structures.features import Features
from cst_d2.utils.devices import to_device

type Encode = Callable[[list[Tensor]], Features]
"""Runs the frozen part, which all networks share, on (3, H, W) images."""

_VOTING_SCORE = 0.05  # that a detection needs to vote
_TEACHER, _BOX, _SCORE, _CLASS, _CONSISTENCY = 0, slice(1, 5), 5, 6, 7  # the columns of a `Voter`'s table


def labels_of_teacher(table: Tensor, teacher_index: int, device: str = "cpu") -> Instances:
    """Returns one teacher's rows of a `Voter`'s table, on `device`, as labels of an image whose sides are 1."""
    rows = to_device(table[table[:, _TEACHER] == teacher_index], device)
    return Instances(
        (1, 1),
        gt_boxes=Boxes(rows[:, _BOX]),
        scores=rows[:, _SCORE],
        gt_classes=rows[:, _CLASS].long(),
        gt_weights=rows[:, _CONSISTENCY],
    )


@dataclass(frozen=True)
class _VotingView:
    """An image that has been resized, flipped or turned, and encoded."""

    stem: Features
    orientation: Orientation
    image_sides: tuple[int, ...]  # the width, height, width and height of the image itself

    def detect(self, teacher: Detector, features: Features, least_score: float) -> Detections:
        """Returns the detections in the pixels of the image itself. `features` are the teacher's of this view."""
        (instances,) = teacher.detect(features, least_score)
        columns = [instances.pred_boxes.tensor, instances.scores, instances.pred_classes]
        rows = torch.column_stack(columns).cpu().numpy()  # so that a GPU is waited for once
        height, width = instances.image_size
        fractions = rows[:, :4] / (width, height, width, height)
        boxes = self.orientation.restore_boxes(fractions) * self.image_sides
        return Detections(boxes, rows[:, 4], rows[:, 5].astype(np.int64))


class Voter:
    """Labels whole images with the model's present teachers, each of which votes over several views.

    Args:
        cfg: The run's config. SEMISUPNET.VOTE_ZOOMS has one zoom for each view.
        model: The cycle, whose networks must share one frozen part.
        labeled: The labelled images, on which the corrections of the corners are fitted.
        encode: Runs the frozen part.

    Attributes:
        margins: (K, 4), by which the voted boxes of each class are grown. See `fit_margins`.
        corners: How far boxes are moved towards their SAM 2 masks, or None. See `fit_corners`.
        mask_boxes: Prompts SAM 2, or None.
    """

    def __init__(self, cfg: CfgNode, model: CycleSelfTraining, labeled: Sequence[Sample], encode: Encode) -> None:
        self._cfg = cfg
        self._model = model
        self._labeled = labeled
        self._encode = encode
        self._symmetries = Symmetries.from_config(cfg)
        self._class_count: int = cfg.MODEL.ROI_HEADS.NUM_CLASSES
        self.margins = np.zeros((self._class_count, 4))
        self.corners: Corners | None = None
        self.mask_boxes: MaskBoxes | None = None

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> Tensor:
        """Labels an (H, W, 3) RGB image.

        Returns:
            An (R, 8) table, which is also the form that checkpoints hold. A row has a box's teacher, its corners as
            fractions of the image's sides, its score, its class and its consistency.
        """
        labeler = self._model.labeler
        zooms = self._cfg.SEMISUPNET.VOTE_ZOOMS
        views = [self._view(image, zoom, self._symmetries.for_vote(number)) for number, zoom in enumerate(zooms)]

        @cache
        def features(network: Detector, number: int) -> Features:
            return network.features(views[number].stem)

        least_score = min(_VOTING_SCORE, labeler.lowest_score)
        tables = []
        for index, judges in enumerate(labeler.judges(list(self._model.teachers), list(self._model.students))):
            teacher = judges[0]
            votes = [view.detect(teacher, features(teacher, number), least_score) for number, view in enumerate(views)]
            voted = vote(votes).above(labeler.lowest_score)
            consistencies = self._consistencies(voted, judges, views[0], lambda network: features(network, 0))
            teacher_column = np.full(len(voted), index)
            tables.append(np.column_stack([teacher_column, voted.boxes, voted.scores, voted.classes, consistencies]))
        table = np.concatenate(tables)

        # All teachers' boxes are corrected together, so that SAM 2 encodes the image once.
        detections = self._with_margins(Detections(table[:, _BOX], table[:, _SCORE], table[:, _CLASS].astype(int)))
        if self.corners and self.mask_boxes:
            detections = self.corners.snap(detections, image, self.mask_boxes, labeler.threshold)
        table[:, _BOX] = (detections.boxes / views[0].image_sides).clip(0, 1)
        return torch.from_numpy(table).float()

    def fit_margins(self) -> np.ndarray:
        """Measures what teacher 1's boxes lack on the labelled images.

        Uncorrected, that error adds up as each teacher learns from the last.

        Returns:
            (K, 4): for each class the left, top, right and bottom margin, as shares of a box's width or height.
        """
        matches = [matched(self._detect_labeled(sample), sample) for sample in self._labeled_views]
        if not matches:
            return np.zeros((self._class_count, 4))
        true_boxes, classes, detected_boxes = (np.concatenate(column) for column in zip(*matches, strict=True))
        return fit_margins(true_boxes, detected_boxes, classes, self._class_count)

    def fit_corners(self, mask_boxes: MaskBoxes) -> Corners:
        """Measures on the labelled images how far the boxes of each class should move towards their SAM 2 masks."""

        def detect(sample: Sample, _image: np.ndarray) -> Detections:
            return self._with_margins(self._detect_labeled(sample))

        teacher = self._model.teachers[0]
        teacher.refining = False  # refined boxes are far more exact on the labelled images than on any other
        try:
            return Corners.fit(list(self._labeled_views), detect, self._class_count, mask_boxes)
        finally:
            teacher.refining = True

    def _view(self, image: np.ndarray, zoom: float, orientation: Orientation) -> _VotingView:
        height, width = image.shape[:2]
        short_side = round(zoom * self._cfg.INPUT.MIN_SIZE_TEST)
        longest_side = round(zoom * self._cfg.INPUT.MAX_SIZE_TEST)
        resized = resize(image, *scaled_size(height, width, short_side, longest_side))
        stem = self._encode([to_tensor(orientation.apply(resized), self._cfg.INPUT.FORMAT)])
        return _VotingView(stem, orientation, (width, height, width, height))

    def _consistencies(
        self, voted: Detections, judges: Judges, view: _VotingView, features: Callable[[Detector], Features]
    ) -> np.ndarray:
        """Returns the (R,) weights of DCR. Both judges classify the voted boxes in `view`, which is not flipped."""
        consistency = self._model.labeler.consistency
        if consistency is None or not len(voted):
            return np.ones(len(voted))
        height, width = view.stem.image_sizes[0]
        boxes = torch.from_numpy(voted.boxes / view.image_sides * (width, height, width, height))
        on_device = Boxes(to_device(boxes.float(), judges[0].device))
        first, second = (judge.classify(features(judge), [on_device]) for judge in judges)
        return consistency(first, second).float().cpu().numpy()

    def _with_margins(self, detections: Detections) -> Detections:
        return replace(detections, boxes=grown(detections.boxes, self.margins[detections.classes]))

    @cached_property
    def _labeled_views(self) -> dict[Sample, _VotingView]:
        images = readable(fitting_samples(self._labeled))
        return {sample: self._view(image, 1.0, Orientation()) for sample, image in images}

    @torch.no_grad()
    def _detect_labeled(self, sample: Sample) -> Detections:
        view = self._labeled_views[sample]
        teacher = self._model.teachers[0]
        return view.detect(teacher, teacher.features(view.stem), self._model.labeler.threshold)
