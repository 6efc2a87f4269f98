"""Labelled images in memory, whatever file they came from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from cst_d2.structures.masks import Mask

MAY_VANISH = 0.01  # the share of its images that a run may lose; more is a lost disk


@dataclass(frozen=True, slots=True)
class Annotation:
    box: tuple[float, float, float, float]  # x1, y1, x2, y2, in pixels of the upright image
    category: int  # position in the data set's `classes`
    crowd: bool = False  # a region of many objects: not trained on, and no miss or false alarm in COCO AP
    difficult: bool = False  # VOC's flag, which only VOC's own AP50 heeds
    area: float | None = None  # of the mask, where the file gives it; decides COCO's size ranges
    mask: Mask | None = field(default=None, repr=False)
    entry: int | None = field(default=None, repr=False, compare=False)  # its position in a COCO file's annotations


@dataclass(frozen=True, slots=True)
class Sample:
    file: str
    width: int
    height: int
    annotations: tuple[Annotation, ...] = ()
    has_label_file: bool = field(default=True, compare=False)  # without, it may be empty or merely not labelled
    # The label file's width and height, if its boxes were scaled from that size to the image's.
    stated_size: tuple[float, float] | None = field(default=None, compare=False, repr=False)

    @property
    def objects(self) -> list[Annotation]:
        return [annotation for annotation in self.annotations if not annotation.crowd]

    def without_labels(self) -> Sample:
        return replace(self, annotations=())


@dataclass(frozen=True, slots=True)
class Problem:
    """Something in the user's files that was left out, put right or looks wrong."""

    file: str
    message: str
    images: tuple[str, ...] = field(default=(), repr=False, compare=False)  # the image files that it leaves out


@dataclass
class Dataset:
    name: str
    classes: list[str]
    samples: list[Sample] = field(repr=False)
    voc_year: int | None = None  # set on Pascal VOC, whose own AP50 is then reported too
    problems: list[Problem] = field(default_factory=list, repr=False)
    class_ids: dict[str, str] = field(default_factory=dict, repr=False, compare=False)  # the file's own, to names

    def map_annotations(self, change: Callable[[Annotation], Annotation | None]) -> Dataset:
        """A copy in which each annotation is what `change` makes of it, or is left out if that is None."""
        samples = [replace(s, annotations=tuple(filter(None, map(change, s.annotations)))) for s in self.samples]
        return replace(self, samples=samples)


def as_arrays(annotations: list[Annotation] | tuple[Annotation, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Boxes (N, 4) and classes (N,)."""
    boxes = np.array([annotation.box for annotation in annotations], dtype=np.float64).reshape(-1, 4)
    return boxes, np.array([annotation.category for annotation in annotations], dtype=np.int64)
