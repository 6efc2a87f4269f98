"""The labelled and unlabelled streams.

An update is cut into micro-batches, which are dealt out to the processes. What one holds, its augmentation included,
follows from the seed, the step and its number. So the step alone is the data position of a checkpoint, and the
number of processes or workers does not change the update.
"""

import logging
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetFromList
from detectron2.structures import Boxes, Instances
from torch.utils.data import Dataset

from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.mapper import WeakStrongMapper
from cst_d2.data.splits import TrainingData
from cst_d2.data.transforms.mixing import Mix, MixUpCopyPaste
from cst_d2.data.transforms.warp import Warp
from cst_d2.data.workers import loading, objects_frozen
from cst_d2.structures.dataset import MAY_VANISH, Sample
from cst_d2.structures.features import Features
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)
Images = list[torch.Tensor] | Features
"""(3, H, W) 8-bit images, or what the frozen part has made of them on the device."""
_Mapped = TypeVar("_Mapped")
_Mapper = Callable[[Sample, np.random.Generator], _Mapped]
LABELED, UNLABELED, _MODEL, MIXING = range(4)  # independent random streams


@dataclass
class Batch:
    """One micro-batch. The unlabelled lists are empty during burn-in."""

    labeled: Images  # the weak views, if any, then the strong ones
    targets: list[Instances]  # one for each of those; views with the same geometry share theirs
    weak: Images = field(default_factory=list)
    strong: Images = field(default_factory=list)
    warps: list[Warp] = field(default_factory=list)  # from each weak view to its strong one, if they differ
    mixes: list[Mix] = field(default_factory=list)  # what each strong view was then made of, if of more
    pseudo_labels: list[list[Instances]] = field(default_factory=list)  # by teacher, on `strong`; in place of `weak`
    labeled_share: float = 1.0  # this micro-batch's part of the update
    unlabeled_share: float = 1.0
    progress: float = 1.0  # the share of the run's steps that are done
    seed: int = 0  # for the model's own sampling

    def _map(self, move: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        def moved_fields(old: Instances) -> Instances:
            fields = {name: move(value) for name, value in old.get_fields().items() if name != "gt_boxes"}
            return Instances(old.image_size, gt_boxes=Boxes(move(old.gt_boxes.tensor)), **fields)

        moved = {id(old): moved_fields(old) for old in self.targets}
        targets = [moved[id(old)] for old in self.targets]
        labeled, weak, strong = (
            views if isinstance(views, Features) else list(map(move, views))
            for views in (self.labeled, self.weak, self.strong)
        )
        mixes = [replace(old, patches=move(old.patches), pasted=moved_fields(old.pasted)) for old in self.mixes]
        pseudo = [list(map(moved_fields, own)) for own in self.pseudo_labels]
        return replace(
            self, labeled=labeled, targets=targets, weak=weak, strong=strong, mixes=mixes, pseudo_labels=pseudo
        )

    def strong_labels(self, labels: list[Instances], *, loose: bool) -> list[Instances]:
        """For the strong views, from a teacher's labels of the weak ones."""
        if self.warps:
            labels = [warp.instances(image) for warp, image in zip(self.warps, labels, strict=True)]
        return [mix.labels(labels, loose=loose) for mix in self.mixes] or labels

    @property
    def has_pasted_objects(self) -> bool:
        return bool(self.mixes)

    def pin_memory(self) -> Batch:
        return self._map(torch.Tensor.pin_memory)

    def to(self, device: torch.device) -> Batch:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))


def map_labels(labels: Instances, function: Callable[[torch.Tensor], torch.Tensor]) -> Instances:
    """Returns a copy of `labels` in which `function` has been applied to the tensor of every field."""
    fields = {name: function(value) for name, value in labels.get_fields().items() if name != "gt_boxes"}
    return Instances(labels.image_size, gt_boxes=Boxes(function(labels.gt_boxes.tensor)), **fields)


class Stream:
    """An endless run of shuffled epochs, `batch` images a step."""

    def __init__(self, samples: list[Sample], batch: int, seed: tuple[int, int]) -> None:
        # Pickled into one buffer: reference counts would otherwise copy the list into every worker, page by page.
        self._samples = DatasetFromList(samples, copy=False) if samples else []
        self._aspect = np.array([sample.width / sample.height for sample in samples])
        self._seed = seed
        self._epoch = (-1, np.empty(0, dtype=np.int64))
        self._unreadable: set[int] = set()
        self.batch = batch

    def _index(self, position: int) -> int:
        epoch, offset = divmod(position, len(self._samples))
        if epoch != self._epoch[0]:
            self._epoch = epoch, np.random.default_rng([*self._seed, 0, epoch]).permutation(len(self._samples))
        return int(self._epoch[1][offset])

    def views(self, step: int, part: int, parts: int, mapper: _Mapper[_Mapped]) -> list[_Mapped]:
        # Images of like shape share a micro-batch, so that little of it is padding.
        indices = [self._index(step * self.batch + slot) for slot in range(self.batch)]
        indices.sort(key=self._aspect.__getitem__)
        return [
            self._read(indices[slot], mapper, np.random.default_rng([*self._seed, 1, step, slot]))
            for slot in np.array_split(np.arange(self.batch), parts)[part].tolist()
        ]

    def _read(self, first: int, mapper: _Mapper[_Mapped], rng: np.random.Generator) -> _Mapped:
        for offset in range(len(self._samples)):
            index = (first + offset) % len(self._samples)
            try:
                return mapper(self._samples[index], rng)
            except UserError as error:
                if index not in self._unreadable:
                    self._unreadable.add(index)
                    logger.warning("Left out: %s", error)
                if len(self._unreadable) > max(10, MAY_VANISH * len(self._samples)):
                    raise UserError(f"Over {MAY_VANISH:.0%} of the training images cannot be read. {error}") from error
        raise UserError(f"No training image can be read any more, for instance {self._samples[first].file}.")


def count_micro_batches(cfg: CfgNode, processes: int) -> int:
    """How many a step is cut into, over all processes."""
    solver = cfg.SOLVER
    sizes = [solver.IMG_PER_BATCH_LABEL] + [solver.IMG_PER_BATCH_UNLABEL] * (burn_in_steps(cfg) < solver.MAX_ITER)
    if processes > min(sizes):
        raise UserError(
            f"{processes} processes cannot share a batch of {min(sizes)} images. "
            "Use fewer, or raise SOLVER.IMG_PER_BATCH_LABEL and SOLVER.IMG_PER_BATCH_UNLABEL."
        )
    return min(max(math.ceil(max(sizes) / solver.IMG_PER_PASS), processes), *sizes)


def model_seed(seed: int, step: int, number: int) -> int:
    """For the random draws that the networks make on one micro-batch."""
    return int(np.random.default_rng([seed, _MODEL, step, number]).integers(2**62))


class MicroBatches(Dataset):
    """`micro_batches[step, number]` is that micro-batch of that step."""

    def __init__(self, cfg: CfgNode, data: TrainingData, processes: int) -> None:
        self._seed, self._burn_in = cfg.SEED, burn_in_steps(cfg)
        self._steps, self._weak_labeled = cfg.SOLVER.MAX_ITER, cfg.INPUT.WEAK_LABELED_VIEW
        self._mapper = WeakStrongMapper.from_config(cfg)
        self._blend, self._paste = cfg.INPUT.BLEND_PROB, cfg.INPUT.PASTED_OBJECTS
        labeled = data.with_labels(cfg.DATALOADER.LABELED_SHARE)
        self._labeled = Stream(labeled, cfg.SOLVER.IMG_PER_BATCH_LABEL, (cfg.SEED, LABELED))
        self._unlabeled = Stream(data.unlabeled, cfg.SOLVER.IMG_PER_BATCH_UNLABEL, (cfg.SEED, UNLABELED))
        self.per_step = count_micro_batches(cfg, processes)
        if self._blend and self._burn_in < self._steps and self._unlabeled.batch < 2 * self.per_step:
            logger.warning("INPUT.BLEND_PROB blends within a micro-batch, but some hold a single unlabelled image.")

    def __getitem__(self, key: tuple[int, int]) -> Batch | UserError:
        step, number = key
        try:
            labeled = self._labeled.views(step, number, self.per_step, self._mapper.labeled)
            unlabeled = []
            if step >= self._burn_in:
                unlabeled = self._unlabeled.views(step - self._burn_in, number, self.per_step, self._mapper.unlabeled)
        except UserError as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback
        twice = labeled if self._weak_labeled else []
        images = [views.weak for views in twice] + [views.strong for views in labeled]
        strong = [views.strong for views in unlabeled]
        batch = Batch(
            labeled=images,
            targets=[views.weak_labels for views in twice] + [views.strong_labels for views in labeled],
            weak=[views.weak for views in unlabeled],
            strong=strong,
            warps=[views.warp for views in unlabeled if views.warp],
            labeled_share=len(labeled) / self._labeled.batch,
            unlabeled_share=len(unlabeled) / self._unlabeled.batch,
            progress=step / self._steps,
            seed=model_seed(self._seed, step, number),
        )
        if unlabeled and (self._blend or self._paste):
            rng = np.random.default_rng([self._seed, MIXING, step, number])
            mix_views = MixUpCopyPaste(images, batch.targets, self._blend, self._paste, rng)
            batch.strong, batch.mixes = mix_views(strong)
        return batch


def load_steps(
    cfg: CfgNode, micro_batches: MicroBatches, start: int, rank: int = 0, processes: int = 1
) -> Generator[Iterator[Batch]]:
    """For each step from `start` on, this process's micro-batches. Each must be used up before the next is taken."""
    steps, numbers = range(start, cfg.SOLVER.MAX_ITER), range(rank, micro_batches.per_step, processes)

    def one_step() -> Iterator[Batch]:
        for _ in numbers:
            if isinstance(batch := next(batches), UserError):
                raise batch
            yield batch

    keys = ((step, number) for step in steps for number in numbers)
    with objects_frozen(), loading(micro_batches, cfg, keys) as batches:
        for _ in steps:
            yield one_step()
