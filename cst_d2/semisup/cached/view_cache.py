"""The cache of encoded views, and the schedule by which new images enter it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import Instances

from cst_d2.config.schedule import burn_in_steps
from cst_d2.semisup.cached.crops import Crop
from cst_d2.semisup.cached.mosaic import Maps
from cst_d2.utils.errors import UserError

_MOST_SPARED_IMAGES = 256  # at the end of a run, so that a long run does not dwell on one cache


def views_by(cfg: CfgNode, step: int) -> int:
    """Returns how many labelled images have entered the caches by `step`, counted from 0."""
    return cfg.INPUT.CACHE.FIRST_VIEWS + int(step * cfg.INPUT.CACHE.VIEWS_PER_STEP)


def unlabeled_by(cfg: CfgNode, step: int) -> int:
    """Returns how many unlabelled images have entered the caches by `step`, counted from 0.

    They begin to enter after the burn-in. None enters in the last quarter of the steps, whose learning rate is too
    small to be worth the labelling.
    """
    images_per_step = cfg.INPUT.CACHE.VIEWS_PER_STEP or 1
    spared_steps = int(min(cfg.SOLVER.MAX_ITER / 4, _MOST_SPARED_IMAGES / images_per_step))
    last_step = cfg.SOLVER.MAX_ITER - spared_steps - 1
    return views_by(cfg, max(0, min(step, last_step) - burn_in_steps(cfg)))


@dataclass
class EncodedView:
    """A crop after the frozen part.

    Attributes:
        maps: Its feature maps.
        labels: A list of its true labels alone, or of each teacher's pseudo-labels.
    """

    maps: Maps
    labels: list[Instances]

    @cached_property
    def classes(self) -> np.ndarray:
        """The (N,) classes of the true labels, or of teacher 1's."""
        return self.labels[0].gt_classes.numpy()

    @cached_property
    def scores(self) -> np.ndarray:
        """The (N,) scores of teacher 1's pseudo-labels. A true label scores 1."""
        labels = self.labels[0]
        return labels.scores.numpy() if labels.has("scores") else np.ones(len(labels))


class ViewCache:
    """Holds the encoded views of the newest images of one stream.

    Args:
        crops: Gives the crops of each image in turn, or the error that a loader worker met.
        encode: Turns an image's crops, and its position in this cache's stream, into views.
        capacity: The number of images whose views fit.
        position: The position of the image that `crops` gives first.

    Attributes:
        views: From the oldest to the newest.
    """

    def __init__(
        self,
        crops: Iterator[list[Crop] | UserError],
        encode: Callable[[list[Crop], int], list[EncodedView]],
        capacity: int,
        position: int,
    ) -> None:
        self._crops = crops
        self._encode = encode
        self._capacity = capacity
        self._position = position
        self.views: list[EncodedView] = []

    def advance_to(self, position: int) -> None:
        """Encodes the images before `position` that have not entered yet. In a full cache they replace the oldest."""
        while self._position < position:
            crops = next(self._crops)
            if isinstance(crops, UserError):
                raise crops
            kept_views = (self._capacity - 1) * len(crops)
            del self.views[: max(0, len(self.views) - kept_views)]
            self.views += self._encode(crops, self._position)
            self._position += 1
