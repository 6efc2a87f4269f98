"""Labelled images in memory, whatever file they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np

from cst_d2.structures.masks import Mask

MAY_VANISH = 0.01
"""The share of its images that a run may fail to read. Losing more points to a lost disk, and stops the run."""


@dataclass(frozen=True, slots=True)
class Annotation:
    """One labelled object in an image.

    Attributes:
        box: x1, y1, x2, y2, in pixels of the upright image.
        category: The position of its class in the data set's `classes`.
        crowd: Whether it is a region of many objects, which is not trained on and is no miss or false alarm in COCO AP.
        difficult: Pascal VOC's flag, which only VOC's own AP50 heeds.
        area: The mask's area, where the label file gives it. It decides COCO's size ranges.
        mask: The object's outline, if it has one.
        entry: Its position among the annotations of a COCO file.
    """

    box: tuple[float, float, float, float]
    category: int
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    mask: Mask | None = field(default=None, repr=False)
    entry: int | None = field(default=None, repr=False, compare=False)


class LabelState(Enum):
    """What a label file tells about the work that was done on an image."""

    FINISHED = auto()  # A person has labelled it, so without a box it shows no object.
    UNFINISHED = auto()  # It has no box, and probably nobody has labelled it yet.
    UNKNOWN = auto()  # It has no box, and nothing tells why.
    MODEL_LABELLED = auto()  # Its labels are as a model wrote them.


@dataclass(frozen=True, slots=True)
class Sample:
    """One image file with its labels.

    Attributes:
        file: The image's path.
        width: The upright image's width in pixels.
        height: The upright image's height in pixels.
        annotations: Its objects and crowd regions.
        stated_size: The label file's width and height, if the boxes were scaled from that size to the image's.
        state: Whether a person, a model or nobody has labelled the image.
    """

    file: str
    width: int
    height: int
    annotations: tuple[Annotation, ...] = ()
    stated_size: tuple[float, float] | None = field(default=None, compare=False, repr=False)
    state: LabelState = field(default=LabelState.FINISHED, compare=False, repr=False)

    @property
    def objects(self) -> list[Annotation]:
        """The annotations that are not crowd regions."""
        return [annotation for annotation in self.annotations if not annotation.crowd]

    @property
    def is_model_labelled(self) -> bool:
        """Whether the labels are as a model wrote them."""
        return self.state is LabelState.MODEL_LABELLED

    def without_labels(self) -> Sample:
        """Returns the same image with no annotations."""
        return replace(self, annotations=())


@dataclass(frozen=True, slots=True)
class Problem:
    """Something in the user's files that was left out, was put right or looks wrong.

    Attributes:
        file: The file or folder that has the problem.
        message: What is wrong, and what was done about it.
        images: The image files that are left out because of it.
    """

    file: str
    message: str
    images: tuple[str, ...] = field(default=(), repr=False, compare=False)


@dataclass
class Dataset:
    """Images with their labels and class names.

    Attributes:
        name: What messages call the data set, usually its path.
        classes: The class names, which an annotation's `category` indexes.
        samples: The usable images.
        voc_year: Set for Pascal VOC, whose own AP50 is then reported too.
        problems: What was found wrong while it was read.
        class_ids: From the label file's own class ids to the names, in a format that has ids.
    """

    name: str
    classes: list[str]
    samples: list[Sample] = field(repr=False)
    voc_year: int | None = None
    problems: list[Problem] = field(default_factory=list, repr=False)
    class_ids: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

    def map_annotations(self, change: Callable[[Annotation], Annotation | None]) -> Dataset:
        """Returns a copy in which each annotation is what `change` makes of it, or is left out if that is None."""
        samples = []
        for sample in self.samples:
            changed = map(change, sample.annotations)
            samples.append(replace(sample, annotations=tuple(filter(None, changed))))
        return replace(self, samples=samples)

    def filter(self, keep: Callable[[Sample], object]) -> Dataset:
        """Returns a copy with only the samples for which `keep` is true."""
        return replace(self, samples=[sample for sample in self.samples if keep(sample)])


def as_arrays(annotations: Sequence[Annotation]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (N, 4) float64 corners and the (N,) int64 classes of N annotations."""
    boxes = np.array([annotation.box for annotation in annotations], dtype=np.float64).reshape(-1, 4)
    classes = np.array([annotation.category for annotation in annotations], dtype=np.int64)
    return boxes, classes
