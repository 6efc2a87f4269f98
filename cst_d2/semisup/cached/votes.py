"""Pseudo-labels that are better than the teacher that makes them: votes over several views, with better corners."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from cst_d2.data.images import to_tensor
from cst_d2.data.samples import readable
from cst_d2.ensemble.voting import EVERYWHERE, vote
from cst_d2.media.images import resize, scaled_size
from cst_d2.modeling.detector import Detector
from cst_d2.pseudo_masks.corners import Corners, MaskBoxes
from cst_d2.pseudo_masks.margins import fit_margins, fitting_samples, grown, matched
from cst_d2.semisup.cached.crops import Crop, move_boxes
from cst_d2.semisup.cached.orientation import Symmetries
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.semisup.pseudo_labels import Judges
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.structures.features import Features

type Encode = Callable[[list[Tensor]], Features]
"""Runs the frozen part, which all networks share, on (3, H, W) images."""

_VOTING_SCORE = 0.05  # that a detection needs to vote
_EDGE_PIXELS = 8  # a box that ends so near the edge of a crop may be of an object that the crop cuts
_TEACHER, _BOX, _SCORE, _CLASS, _CONSISTENCY = 0, slice(1, 5), 5, 6, 7  # the columns of a `Voter`'s table


def labels_of_teacher(table: Tensor, teacher_index: int, device: str = "cpu") -> Instances:
    """Returns one teacher's rows of a `Voter`'s table, on `device`, as labels of an image whose sides are 1."""
    rows = table[table[:, _TEACHER] == teacher_index].to(device)
    return Instances(
        (1, 1),
        gt_boxes=Boxes(rows[:, _BOX]),
        scores=rows[:, _SCORE],
        gt_classes=rows[:, _CLASS].long(),
        gt_weights=rows[:, _CONSISTENCY],
    )


@dataclass(frozen=True)
class _Views:
    """A batch of N encoded views of one image.

    Attributes:
        stem: What the frozen part made of them.
        to_image: For each view, the (2, 3) map from (x, y, 1) in its pixels to (x, y) in those of the image.
        windows: (N, 4), the part of the image in which each view shows whole objects.
    """

    stem: Features
    to_image: list[np.ndarray]
    windows: np.ndarray

    def detect(self, teacher: Detector, features: Features, least_score: float) -> list[Detections]:
        """Returns each view's detections in the pixels of the image. `features` are the teacher's of these views."""
        by_view = []
        for instances, to_image in zip(teacher.detect(features, least_score), self.to_image, strict=True):
            instances = instances.to("cpu")
            boxes = move_boxes(instances.pred_boxes.tensor.numpy(), to_image)
            by_view.append(Detections(boxes, instances.scores.float().numpy(), instances.pred_classes.numpy()))
        return by_view


class Voter:
    """Labels whole images with the model's present teachers, each of which votes over several views.

    Args:
        cfg: The run's config. SEMISUPNET.VOTE_ZOOMS has one zoom for each view of the whole image. With
            SEMISUPNET.CROPS_VOTE, the crops that the students will train on are further views, which cost no encoding.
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
    def __call__(self, crops: Sequence[Crop], encoded_crops: Features) -> Tensor:
        """Labels an unlabelled image.

        Args:
            crops: Its crops, which carry the whole image.
            encoded_crops: What the frozen part made of them.

        Returns:
            An (R, 8) table, which is also the form that checkpoints hold. A row has a box's teacher, its corners as
            fractions of the image's sides, its score, its class and its consistency.
        """
        labeler = self._model.labeler
        image = crops[0].image
        assert image is not None
        batches = [self._whole_view(image, number) for number in range(len(self._cfg.SEMISUPNET.VOTE_ZOOMS))]
        if self._cfg.SEMISUPNET.CROPS_VOTE:
            batches.append(self._crop_views(image, crops, encoded_crops))
        windows = np.concatenate([views.windows for views in batches])

        @cache
        def features(network: Detector, number: int) -> Features:
            return network.features(batches[number].stem)

        least_score = min(_VOTING_SCORE, labeler.lowest_score)
        tables = []
        for index, judges in enumerate(labeler.judges(list(self._model.teachers), list(self._model.students))):
            teacher = judges[0]
            votes = []
            for number, views in enumerate(batches):
                votes += views.detect(teacher, features(teacher, number), least_score)
            voted = vote(votes, windows).above(labeler.lowest_score)
            consistencies = self._consistencies(voted, judges, batches[0], lambda network: features(network, 0))
            teacher_column = np.full(len(voted), index)
            tables.append(np.column_stack([teacher_column, voted.boxes, voted.scores, voted.classes, consistencies]))
        table = np.concatenate(tables)

        # All teachers' boxes are corrected together, so that SAM 2 encodes the image once.
        detections = self._with_margins(Detections(table[:, _BOX], table[:, _SCORE], table[:, _CLASS].astype(int)))
        if self.corners and self.mask_boxes:
            detections = self.corners.snap(detections, image, self.mask_boxes, labeler.threshold)
        table[:, _BOX] = (detections.boxes / np.tile(image.shape[1::-1], 2)).clip(0, 1)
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

    def _whole_view(self, image: np.ndarray, number: int) -> _Views:
        """Returns the whole image, at the zoom and in the orientation of view `number`."""
        height, width = image.shape[:2]
        zoom = self._cfg.SEMISUPNET.VOTE_ZOOMS[number]
        short_side = round(zoom * self._cfg.INPUT.MIN_SIZE_TEST)
        longest_side = round(zoom * self._cfg.INPUT.MAX_SIZE_TEST)
        resized = resize(image, *scaled_size(height, width, short_side, longest_side))
        orientation = self._symmetries.for_vote(number)
        stem = self._encode([to_tensor(orientation.apply(resized), self._cfg.INPUT.FORMAT)])
        to_view = orientation.matrix() * np.array(stem.image_sizes[0][::-1])[:, None]
        return _Views(stem, [_back_to_image(to_view, image)], EVERYWHERE[None])

    def _crop_views(self, image: np.ndarray, crops: Sequence[Crop], stem: Features) -> _Views:
        to_image = [_back_to_image(crop.matrix, image) for crop in crops]
        side = self._cfg.INPUT.CACHE.VIEW_SIZE
        inner_square = np.array([[_EDGE_PIXELS, _EDGE_PIXELS, side - _EDGE_PIXELS, side - _EDGE_PIXELS]])
        windows = np.concatenate([move_boxes(inner_square, matrix) for matrix in to_image])
        return _Views(stem, to_image, windows)

    def _consistencies(
        self, voted: Detections, judges: Judges, view: _Views, features: Callable[[Detector], Features]
    ) -> np.ndarray:
        """Returns the (R,) weights of DCR. Both judges classify the voted boxes in the whole `view`."""
        consistency = self._model.labeler.consistency
        if consistency is None or not len(voted):
            return np.ones(len(voted))
        boxes = torch.from_numpy(move_boxes(voted.boxes, cv2.invertAffineTransform(view.to_image[0])))
        first, second = (judge.classify(features(judge), [Boxes(boxes.to(judge.device))]) for judge in judges)
        return consistency(first, second).float().cpu().numpy()

    def _with_margins(self, detections: Detections) -> Detections:
        return replace(detections, boxes=grown(detections.boxes, self.margins[detections.classes]))

    @cached_property
    def _labeled_views(self) -> dict[Sample, _Views]:
        return {sample: self._whole_view(image, 0) for sample, image in readable(fitting_samples(self._labeled))}

    @torch.no_grad()
    def _detect_labeled(self, sample: Sample) -> Detections:
        view = self._labeled_views[sample]
        teacher = self._model.teachers[0]
        return view.detect(teacher, teacher.features(view.stem), self._model.labeler.threshold)[0]


def _back_to_image(to_view: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Inverts a (2, 3) map from fractions of an image's sides to a view's pixels. The result gives its pixels."""
    height, width = image.shape[:2]
    return cv2.invertAffineTransform(to_view) * [[width], [height]]
