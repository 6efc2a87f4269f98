"""Training batches made of views that the frozen part has encoded once, and that are then used many times.

Each micro-batch of a step draws on a cache of its own. The views in it are numbered, view n follows from the seed and
n, and which numbers it holds follows from the step. So a resumed run encodes those views again, and goes on exactly.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor
from torch.utils.data import Dataset

from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.crops import CropMapper
from cst_d2.data.loader import LABELED, MIXING, UNLABELED, Batch, Stream, count_micro_batches, model_seed
from cst_d2.data.mapper import Views
from cst_d2.data.splits import TrainingData
from cst_d2.data.transforms.mosaic import Maps, Mosaic, join
from cst_d2.data.workers import loading, objects_frozen
from cst_d2.structures.dataset import Sample
from cst_d2.structures.features import Features
from cst_d2.utils.errors import UserError

Encode = Callable[[list[Tensor]], Features]
_RARE = 0.2  # an image is repeated if one of its classes is in a smaller share of the images


def views_by(cfg: CfgNode, step: int) -> int:
    """How many views of a stream have been encoded by the time of its `step`-th step, counted from 0."""
    return cfg.INPUT.CACHE.FIRST_VIEWS + int(step * cfg.INPUT.CACHE.VIEWS_PER_STEP)


def repeat_rare(samples: list[Sample]) -> list[Sample]:
    """Repeat factor sampling (Gupta et al., 2019): an image comes √(_RARE / share of its rarest class) times."""
    shown = [{label.category for label in sample.objects} for sample in samples]
    images = Counter(category for categories in shown for category in categories)
    rarest = (min(map(images.__getitem__, categories), default=len(samples)) for categories in shown)
    factors = (max(1, round(math.sqrt(_RARE * len(samples) / count))) for count in rarest)
    return [sample for sample, factor in zip(samples, factors, strict=True) for _ in range(factor)]


class _Crops(Dataset):
    def __init__(self, stream: Stream, mapper: CropMapper) -> None:
        self._stream, self._mapper = stream, mapper

    def __getitem__(self, number: int) -> Views | UserError:
        try:
            return self._stream.views(number, 0, 1, self._mapper)[0]
        except UserError as error:
            return error


@dataclass
class _Encoded:
    strong: Maps
    weak: Maps  # empty for a labelled view
    labels: Instances


@dataclass
class _Cache:
    """The newest `capacity` views of one stream."""

    crops: Iterator[Views | UserError]
    encode: Callable[[Views], _Encoded]
    capacity: int
    made: int  # the number of the view that `crops` gives next
    views: list[_Encoded]

    def advance(self, made: int) -> None:
        while self.made < made:
            self.made += 1
            if isinstance(crop := next(self.crops), UserError):
                raise crop
            del self.views[: max(0, len(self.views) + 1 - self.capacity)]
            self.views.append(self.encode(crop))


class CachedBatches:
    """`encode` runs the frozen part on (3, H, W) images, and `dtype` is the one that the trained part computes in."""

    def __init__(self, cfg: CfgNode, data: TrainingData, encode: Encode, dtype: torch.dtype, processes: int) -> None:
        self._cfg, self._encode, self._dtype = cfg, encode, dtype
        self._side, self._burn_in = cfg.INPUT.CACHE.VIEW_SIZE, burn_in_steps(cfg)
        self._per_step = count_micro_batches(cfg, processes)
        labeled, mapper = repeat_rare(data.with_labels(cfg.DATALOADER.LABELED_SHARE)), CropMapper.from_config(cfg)
        self._crops = {LABELED: _Crops(Stream(labeled, 1, (cfg.SEED, LABELED)), mapper)}
        if self._burn_in < cfg.SOLVER.MAX_ITER:
            self._crops[UNLABELED] = _Crops(Stream(data.unlabeled, 1, (cfg.SEED, UNLABELED)), mapper)
        counts = np.bincount([label.category for sample in labeled for label in sample.objects])
        self._class_weights = 1 / counts.clip(min=1)

        example = self._maps(torch.zeros(3, self._side, self._side, dtype=torch.uint8))
        if any(each.dim() != 3 or self._side % len(each) or len(each) != each.shape[1] for each in example.values()):
            raise UserError("INPUT.CACHE needs a backbone whose frozen part gives feature maps. Set its MEGABYTES 0.")
        self._stride = self._side // min(map(len, example.values()))
        # The streams get equal shares of the memory, in which an unlabelled view takes two places.
        share = 1e6 * cfg.INPUT.CACHE.MEGABYTES / self._per_step / len(self._crops)
        self._places = int(share / sum(each.nbytes for each in example.values()))
        if self._places < 2:
            raise UserError(f"INPUT.CACHE.MEGABYTES {cfg.INPUT.CACHE.MEGABYTES} has no room for a view. Raise it.")

    def _maps(self, image: Tensor) -> Maps:
        """One image at a time, since a batch's other images could change the rounding."""
        stored = torch.float16 if self._dtype is torch.float16 else torch.bfloat16
        maps = self._encode([image]).maps
        return {name: each[0].movedim(0, -1).to(stored).contiguous() for name, each in maps.items()}

    def _made_by(self, stream: int, step: int) -> int:
        """How many views each cache of `stream` has been given when `step` is drawn."""
        return math.ceil(views_by(self._cfg, step - self._burn_in * (stream == UNLABELED)) / self._per_step)

    def _open(self, stack: ExitStack, stream: int, number: int, start: int) -> _Cache:
        def encode(crop: Views) -> _Encoded:
            weak = self._maps(crop.weak) if stream == UNLABELED else {}
            labels = copy.deepcopy(crop.strong_labels)  # each tensor from a loader worker holds a file open
            return _Encoded(self._maps(crop.strong), weak, labels)

        capacity = self._places // (2 if stream == UNLABELED else 1)
        first, end = max(0, self._made_by(stream, start) - capacity), self._made_by(stream, self._cfg.SOLVER.MAX_ITER)
        keys = range(first * self._per_step + number, end * self._per_step, self._per_step)
        return _Cache(stack.enter_context(loading(self._crops[stream], self._cfg, keys)), encode, capacity, first, [])

    def steps(self, start: int, rank: int = 0, processes: int = 1) -> Generator[Iterator[Batch], None, None]:
        """For each step from `start` on, this process's micro-batches."""
        numbers = range(rank, self._per_step, processes)
        caches: dict[tuple[int, int], _Cache] = {}

        def views(stream: int, step: int, number: int) -> list[_Encoded]:
            if (stream, number) not in caches:
                caches[stream, number] = self._open(stack, stream, number, step)
            caches[stream, number].advance(self._made_by(stream, step))
            return caches[stream, number].views

        def batch(step: int, number: int) -> Batch:
            rng = np.random.default_rng([self._cfg.SEED, MIXING, step, number])
            made = self._labeled(views(LABELED, step, number), number, rng)
            if step >= self._burn_in:
                made = self._with_unlabeled(made, views(UNLABELED, step, number), number, rng)
            return replace(
                made, progress=step / self._cfg.SOLVER.MAX_ITER, seed=model_seed(self._cfg.SEED, step, number)
            )

        with objects_frozen(), ExitStack() as stack:
            for step in range(start, self._cfg.SOLVER.MAX_ITER):
                yield (batch(step, number) for number in numbers)

    def _count(self, total: int, number: int) -> int:
        return len(range(number, total, self._per_step))

    def _anywhere(self, rng: np.random.Generator) -> list[float]:
        return (self._side * rng.random(2)).tolist() * 2

    def _labeled(self, views: list[_Encoded], number: int, rng: np.random.Generator) -> Batch:
        """Each tile shows an object. Each class is drawn about as often as any other."""
        weights = [self._class_weights[view.labels.gt_classes.numpy()] for view in views]
        chances = np.array([own.sum() / math.sqrt(len(own)) if len(own) else 0.0 for own in weights])
        chances[chances == 0] = np.median(chances[chances > 0]) if chances.any() else 1  # background views
        chances /= chances.sum()

        def pick() -> tuple[int, list[float]]:
            index = int(rng.choice(len(views), p=chances))
            if not len(own := weights[index]):
                return index, self._anywhere(rng)
            return index, views[index].labels.gt_boxes.tensor[rng.choice(len(own), p=own / own.sum())].tolist()

        total = self._cfg.SOLVER.IMG_PER_BATCH_LABEL
        mosaics = [Mosaic.draw(self._side, self._stride, pick, rng) for _ in range(self._count(total, number))]
        features, labels = join(mosaics, [view.strong for view in views], self._dtype), [view.labels for view in views]
        return Batch(features, [mosaic.labels(labels) for mosaic in mosaics], labeled_share=len(mosaics) / total)

    def _with_unlabeled(self, batch: Batch, views: list[_Encoded], number: int, rng: np.random.Generator) -> Batch:
        """The teachers label whole weak views, and the students learn on mosaics of their strong views."""
        total = self._cfg.SOLVER.IMG_PER_BATCH_UNLABEL
        drawn = [views[index] for index in rng.integers(len(views), size=self._count(total, number))]

        def pick() -> tuple[int, list[float]]:
            return int(rng.integers(len(drawn))), self._anywhere(rng)

        mosaics = [Mosaic.draw(self._side, self._stride, pick, rng) for _ in drawn]
        whole = [Mosaic.whole(self._side, index) for index in range(len(drawn))]
        weak = join(whole, [view.weak for view in drawn], self._dtype)
        strong = join(mosaics, [view.strong for view in drawn], self._dtype)
        return replace(batch, weak=weak, strong=strong, mosaics=mosaics, unlabeled_share=len(drawn) / total)
