"""Training batches made of views that the frozen part has encoded once, and that are then used many times.

Each micro-batch of a step draws on a cache of its own. The images in it are numbered, the views of image n follow from
the seed and n, and which numbers it holds follows from the step. So a resumed run encodes those views again, and goes
on exactly.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor
from torch.utils.data import Dataset

from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.loader import LABELED, MIXING, UNLABELED, Batch, Stream, count_micro_batches, model_seed
from cst_d2.data.splits import TrainingData
from cst_d2.data.workers import loading, objects_frozen
from cst_d2.semisup.cached.crops import Crop, CropMapper
from cst_d2.semisup.cached.mosaic import Maps, Mosaic, join
from cst_d2.structures.dataset import Sample
from cst_d2.structures.features import Features
from cst_d2.utils.errors import UserError

Encode = Callable[[list[Tensor]], Features]
_MOST_SPARED = 256  # unlabelled images at the end; a long run must not dwell on one cache
_RARE = 0.2  # an image is repeated if one of its classes is in a smaller share of the images


class Teachers(Protocol):
    """See `VotingHook`."""

    def label(self, number: int, image: np.ndarray, oldest: int) -> Tensor: ...

    def thresholds(self) -> Tensor: ...


def views_by(cfg: CfgNode, step: int) -> int:
    """Of how many images of a stream views have been encoded by the time of its `step`-th step, counted from 0."""
    return cfg.INPUT.CACHE.FIRST_VIEWS + int(step * cfg.INPUT.CACHE.VIEWS_PER_STEP)


def unlabeled_by(cfg: CfgNode, step: int) -> int:
    """The same for the unlabelled images, by the run's `step`.

    None is added in the last steps, whose learning rate is too small to be worth the labelling.
    """
    total, rate = cfg.SOLVER.MAX_ITER, cfg.INPUT.CACHE.VIEWS_PER_STEP
    last = total - int(min(total / 4, _MOST_SPARED / (rate or 1)))
    return views_by(cfg, max(0, min(step, last - 1) - burn_in_steps(cfg)))


def repeat_rare(samples: list[Sample]) -> list[Sample]:
    """Repeat factor sampling (Gupta et al., 2019): an image comes √(_RARE / share of its rarest class) times."""
    shown = [{label.category for label in sample.objects} for sample in samples]
    images = Counter(category for categories in shown for category in categories)
    rarest = (min(map(images.__getitem__, categories), default=len(samples)) for categories in shown)
    factors = (max(1, round(math.sqrt(_RARE * len(samples) / count))) for count in rarest)
    return [sample for sample, factor in zip(samples, factors, strict=True) for _ in range(factor)]


def _targets(crop: Crop, rows: Tensor) -> Instances:
    """One teacher's `rows` of an image's pseudo-labels, as targets in its crop."""
    return crop.place(rows[:, 1:5].numpy(), scores=rows[:, 5], gt_classes=rows[:, 6].long(), gt_weights=rows[:, 7])


class _Crops(Dataset):
    def __init__(self, stream: Stream, mapper: Callable[[Sample, np.random.Generator], list[Crop]]) -> None:
        self._stream, self._mapper = stream, mapper

    def __getitem__(self, number: int) -> list[Crop] | UserError:
        try:
            return self._stream.views(number, 0, 1, self._mapper)[0]
        except UserError as error:
            return error


@dataclass
class _Encoded:
    maps: Maps
    labels: list[Instances]  # the true ones, or those of each teacher
    classes: np.ndarray  # of the first of those
    scores: np.ndarray  # 1 for a true label


@dataclass
class _Cache:
    """The views of the newest `capacity` images of one stream."""

    crops: Iterator[list[Crop] | UserError]
    encode: Callable[[Crop, int], _Encoded]
    capacity: int
    made: int  # the number of the image that `crops` gives next
    views: list[_Encoded]

    def advance(self, made: int) -> None:
        while self.made < made:
            if isinstance(crops := next(self.crops), UserError):
                raise crops
            del self.views[: max(0, len(self.views) - (self.capacity - 1) * len(crops))]
            self.views.extend(self.encode(crop, self.made) for crop in crops)
            self.made += 1


class CachedBatches:
    """`encode` runs the frozen part on (3, H, W) images, and `dtype` is the one that the trained part computes in."""

    def __init__(
        self, cfg: CfgNode, data: TrainingData, encode: Encode, teachers: Teachers, dtype: torch.dtype, processes: int
    ) -> None:
        self._cfg, self._encode, self._teachers, self._dtype = cfg, encode, teachers, dtype
        self._side, self._burn_in = cfg.INPUT.CACHE.VIEW_SIZE, burn_in_steps(cfg)
        self._per_step = count_micro_batches(cfg, processes)
        labeled, mapper = repeat_rare(data.with_labels(cfg.DATALOADER.LABELED_SHARE)), CropMapper.from_config(cfg)
        self._crops = {LABELED: _Crops(Stream(labeled, 1, (cfg.SEED, LABELED)), mapper.labeled)}
        if self._burn_in < cfg.SOLVER.MAX_ITER:
            self._crops[UNLABELED] = _Crops(Stream(data.unlabeled, 1, (cfg.SEED, UNLABELED)), mapper.unlabeled)
        counts = np.bincount(
            [label.category for sample in labeled for label in sample.objects],
            minlength=cfg.MODEL.ROI_HEADS.NUM_CLASSES,
        )
        self._class_weights = 1 / counts.clip(min=1)

        example = self._maps(torch.zeros(3, self._side, self._side, dtype=torch.uint8))
        if any(each.dim() != 3 or self._side % len(each) or len(each) != each.shape[1] for each in example.values()):
            raise UserError("INPUT.CACHE needs a backbone whose frozen part gives feature maps. Set its MEGABYTES 0.")
        self._stride = self._side // min(map(len, example.values()))
        share = 1e6 * cfg.INPUT.CACHE.MEGABYTES / self._per_step / len(self._crops)  # of one cache
        self._places = int(share / sum(each.nbytes for each in example.values()))
        if self._places < max(2, cfg.INPUT.CACHE.UNLABELED_VIEWS):
            raise UserError(f"INPUT.CACHE.MEGABYTES {cfg.INPUT.CACHE.MEGABYTES} has no room for a view. Raise it.")

    def _maps(self, image: Tensor) -> Maps:
        """One image at a time, since a batch's other images could change the rounding."""
        stored = torch.float16 if self._dtype is torch.float16 else torch.bfloat16
        maps = self._encode([image]).maps
        return {name: each[0].movedim(0, -1).to(stored).contiguous() for name, each in maps.items()}

    def _made_by(self, stream: int, step: int) -> int:
        """How many images each cache of `stream` has been given when `step` is drawn."""
        return math.ceil((unlabeled_by if stream == UNLABELED else views_by)(self._cfg, step) / self._per_step)

    def _open(self, stack: ExitStack, stream: int, number: int, start: int) -> _Cache:
        capacity = self._places // (self._cfg.INPUT.CACHE.UNLABELED_VIEWS if stream == UNLABELED else 1)

        def encode(crop: Crop, made: int) -> _Encoded:
            if crop.image is None:
                labels = [copy.deepcopy(crop.labels)]  # each tensor from a loader worker holds a file open
                scores = np.ones(len(labels[0]))
            else:
                oldest = (made - capacity) * self._per_step
                rows = self._teachers.label(made * self._per_step + number, crop.image, oldest)
                labels = [_targets(crop, rows[rows[:, 0] == each]) for each in range(self._cfg.SEMISUPNET.PAIRS)]
                scores = labels[0].scores.numpy()
            return _Encoded(self._maps(crop.pixels), labels, labels[0].gt_classes.numpy(), scores)

        first, end = max(0, self._made_by(stream, start) - capacity), self._made_by(stream, self._cfg.SOLVER.MAX_ITER)
        keys = range(first * self._per_step + number, end * self._per_step, self._per_step)
        return _Cache(stack.enter_context(loading(self._crops[stream], self._cfg, keys)), encode, capacity, first, [])

    def steps(self, start: int, rank: int = 0, processes: int = 1) -> Generator[Iterator[Batch]]:
        """For each step from `start` on, this process's micro-batches."""
        numbers = range(rank, self._per_step, processes)
        caches: dict[tuple[int, int], _Cache] = {}

        def views(stream: int, step: int, number: int) -> list[_Encoded]:
            if (stream, number) not in caches:
                caches[stream, number] = self._open(stack, stream, number, step)
            caches[stream, number].advance(self._made_by(stream, step))
            return caches[stream, number].views

        def batch(step: int, number: int) -> Batch:
            rng, solver = np.random.default_rng([self._cfg.SEED, MIXING, step, number]), self._cfg.SOLVER

            def draw(stream: int, total: int) -> tuple[Features, list[list[Instances]], float]:
                own, count = views(stream, step, number), len(range(number, total, self._per_step))
                needed = self._teachers.thresholds() if stream == UNLABELED else None
                mosaics = self._mosaics(own, count, rng, None if needed is None else needed[0].numpy())
                by_teacher = zip(*(view.labels for view in own), strict=True)
                labels = [[mosaic.labels(by_view) for mosaic in mosaics] for by_view in by_teacher]
                for by_class, images in zip(needed, labels, strict=True) if needed is not None else ():
                    for image in images:
                        image.gt_ignore = image.gt_ignore | (image.scores < by_class[image.gt_classes])
                return join(mosaics, [view.maps for view in own], self._dtype), labels, count / total

            features, (truth,), share = draw(LABELED, solver.IMG_PER_BATCH_LABEL)
            seed = model_seed(self._cfg.SEED, step, number)
            made = Batch(features, truth, labeled_share=share, progress=step / solver.MAX_ITER, seed=seed)
            if step >= self._burn_in:
                made.strong, made.pseudo_labels, made.unlabeled_share = draw(UNLABELED, solver.IMG_PER_BATCH_UNLABEL)
            return made

        with objects_frozen(), ExitStack() as stack:
            for step in range(start, self._cfg.SOLVER.MAX_ITER):
                yield (batch(step, number) for number in numbers)

    def _mosaics(
        self, views: list[_Encoded], count: int, rng: np.random.Generator, needed: np.ndarray | None
    ) -> list[Mosaic]:
        """Each tile shows an object, and each class is drawn about as often as any other.

        For unlabelled views, `needed` is the score of an object, by class. Their chance grows with their number: late
        views have better labels, and less time to be used.
        """
        least = np.zeros(len(self._class_weights)) if needed is None else needed
        weights = [self._class_weights[view.classes] * (view.scores >= least[view.classes]) for view in views]
        chances = np.array([own.sum() / math.sqrt(np.count_nonzero(own) or 1) for own in weights])
        chances[chances == 0] = np.median(chances[chances > 0]) if chances.any() else 1  # background views
        if needed is not None:
            chances *= np.arange(1, len(views) + 1)
        chances /= chances.sum()

        def pick() -> tuple[int, list[float]]:
            index = int(rng.choice(len(views), p=chances))
            if not (own := weights[index]).any():
                return index, (self._side * rng.random(2)).tolist() * 2
            return index, views[index].labels[0].gt_boxes.tensor[rng.choice(len(own), p=own / own.sum())].tolist()

        return [Mosaic.draw(self._side, self._stride, pick, rng) for _ in range(count)]
