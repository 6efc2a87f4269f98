"""The training loader: for each step, batches from a labelled and an unlabelled stream of images.

A step is cut into micro-batches, which are dealt out to the processes. What one holds, its augmentation included,
follows from the seed, the step and its number. So the step alone is a checkpoint's position in the data, and the
number of processes or workers does not change the update. Detectron2's own loader can promise neither.
"""

import logging
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetFromList
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.utils.data import Dataset

from cst_d2.config.schedule import burn_in_steps
from cst_d2.data.dataset_mapper import Views, WeakStrongMapper
from cst_d2.data.splits import TrainingData
from cst_d2.data.workers import loading, objects_frozen
from cst_d2.structures.dataset import MAY_VANISH, Sample
from cst_d2.structures.features import Features
from cst_d2.utils.devices import to_device
from cst_d2.utils.errors import UserError

logger = logging.getLogger(__name__)

Images = list[Tensor] | Features
"""Several (3, H, W) 8-bit images, or what a detector's frozen part has made of them on the device."""

type Mapper[Mapped] = Callable[[Sample, np.random.Generator], Mapped]

LABELED, UNLABELED, _MODEL, MIXING = range(4)  # each is part of a seed, which keeps their random draws independent
_SHUFFLING, _AUGMENTING = range(2)  # likewise, within one stream


@dataclass
class Batch:
    """One micro-batch. During the burn-in it has no unlabelled images.

    Attributes:
        labeled: The weak views of the labelled images, if those are used, and then their strong views.
        targets: The labels of each of those views. Views with the same geometry share one `Instances`.
        weak: The weak views of the unlabelled images, which the teachers label.
        strong: Their strong views, which the students learn from.
        pseudo_labels: By teacher and then by strong view, if the loader brings them along in place of `weak`.
        labeled_share: This micro-batch's share of the step's labelled images.
        unlabeled_share: Its share of the step's unlabelled images.
        progress: The share of the run's steps that are done.
        seed: For the random draws that the networks make on it.
    """

    labeled: Images
    targets: list[Instances]
    weak: Images = field(default_factory=list)
    strong: Images = field(default_factory=list)
    pseudo_labels: list[list[Instances]] = field(default_factory=list)
    labeled_share: float = 1.0
    unlabeled_share: float = 1.0
    progress: float = 1.0
    seed: int = 0

    @property
    def has_pasted_objects(self) -> bool:
        """Whether the strong views also show labelled objects, whose boxes are exact enough to be regressed."""
        return False

    def strong_labels(self, labels: list[Instances], *, loose: bool) -> list[Instances]:
        """Turns a teacher's labels of the weak views into labels of the strong views. In the paper they are the same.

        Args:
            labels: The pseudo-labels of each weak view.
            loose: Whether those must be marked as not to be regressed, if the batch `has_pasted_objects`.
        """
        return labels

    def to(self, device: torch.device) -> Self:
        """Returns a copy on `device`, without waiting for the transfer if that is a CUDA device."""
        batch = self
        if isinstance(self.labeled, Features) and device.type != "cpu":  # mosaics have many small labels
            pseudo_labels = [_moved_together(labels, device) for labels in self.pseudo_labels]
            batch = replace(self, targets=_moved_together(self.targets, device), pseudo_labels=pseudo_labels)
        return batch.map_tensors(lambda tensor: to_device(tensor, device))

    def pin_memory(self) -> Self:
        """Returns a copy in pinned memory. PyTorch's `DataLoader` calls this."""
        return self.map_tensors(Tensor.pin_memory)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Returns a copy in which `function` has been applied to every image and every field of the labels."""

        def map_images(images: Images) -> Images:
            return images if isinstance(images, Features) else [function(image) for image in images]

        distinct_targets = {id(labels): labels for labels in self.targets}
        mapped_targets = {key: map_labels(labels, function) for key, labels in distinct_targets.items()}
        return replace(
            self,
            labeled=map_images(self.labeled),
            targets=[mapped_targets[id(labels)] for labels in self.targets],
            weak=map_images(self.weak),
            strong=map_images(self.strong),
            pseudo_labels=[[map_labels(labels, function) for labels in teacher] for teacher in self.pseudo_labels],
        )


def map_labels(labels: Instances, function: Callable[[Tensor], Tensor]) -> Instances:
    """Returns a copy of `labels` in which `function` has been applied to the tensor of every field."""
    fields = {name: function(value) for name, value in labels.get_fields().items() if name != "gt_boxes"}
    return Instances(labels.image_size, gt_boxes=Boxes(function(labels.gt_boxes.tensor)), **fields)


def _moved_together(images: list[Instances], device: torch.device) -> list[Instances]:
    """Returns the labels of images of one size on `device`, with one copy for each field."""
    joined = map_labels(Instances.cat(images), lambda tensor: to_device(tensor, device))
    bounds = accumulate(map(len, images), initial=0)
    return [joined[start:end] for start, end in pairwise(bounds)]


class Stream:
    """An endless run of shuffled epochs, in which any step can be read without reading those before it.

    Args:
        samples: The images of one epoch.
        batch: How many images a step has.
        seed: The run's seed, and `LABELED` or `UNLABELED`.
    """

    def __init__(self, samples: list[Sample], batch: int, seed: tuple[int, int]) -> None:
        self.batch = batch
        # Pickled into one buffer. Reference counts would otherwise copy the list into every worker, page by page.
        self._samples = DatasetFromList(samples, copy=False) if samples else []
        self._aspect_ratios = np.array([sample.width / sample.height for sample in samples])
        self._seed = seed
        self._epoch = -1
        self._epoch_order = np.empty(0, dtype=np.int64)
        self._unreadable: set[int] = set()

    def views[Mapped](self, step: int, part: int, parts: int, mapper: Mapper[Mapped]) -> list[Mapped]:
        """Returns what `mapper` makes of each image in one of the `parts` into which a step is cut."""
        indices = [self._sample_index(step * self.batch + slot) for slot in range(self.batch)]
        indices.sort(key=self._aspect_ratios.__getitem__)  # images of like shape go together, to need little padding
        slots = np.array_split(np.arange(self.batch), parts)[part].tolist()
        return [
            self._read(indices[slot], mapper, np.random.default_rng([*self._seed, _AUGMENTING, step, slot]))
            for slot in slots
        ]

    def _sample_index(self, position: int) -> int:
        """Returns the index of the sample at a position of the stream."""
        epoch, offset = divmod(position, len(self._samples))
        if epoch != self._epoch:
            self._epoch = epoch
            self._epoch_order = np.random.default_rng([*self._seed, _SHUFFLING, epoch]).permutation(len(self._samples))
        return int(self._epoch_order[offset])

    def _read[Mapped](self, first: int, mapper: Mapper[Mapped], rng: np.random.Generator) -> Mapped:
        """Maps the sample at the index `first` or, if its file has broken, the next one that can be read."""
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


class MicroBatches(Dataset):
    """All micro-batches of a run: `micro_batches[step, number]` is that `Batch` of that step.

    These have the paper's augmentations alone. `build.build_micro_batches` also heeds the config's further ones.

    Args:
        cfg: Gives the seed, the batch sizes and the schedule.
        data: The labelled and unlabelled images.
        processes: How many processes share each step.
        mapper: Makes the views of each image. By default it is the paper's.

    Attributes:
        per_step: How many micro-batches a step has, over all processes.
    """

    def __init__(
        self, cfg: CfgNode, data: TrainingData, processes: int, mapper: WeakStrongMapper | None = None
    ) -> None:
        self.per_step = count_micro_batches(cfg, processes)
        self._mapper = mapper or WeakStrongMapper(cfg)
        self._seed: int = cfg.SEED
        self._steps: int = cfg.SOLVER.MAX_ITER
        self._burn_in = burn_in_steps(cfg)
        self._uses_weak_labeled_view: bool = cfg.INPUT.WEAK_LABELED_VIEW
        labeled = data.with_labels(cfg.DATALOADER.LABELED_SHARE)
        self._labeled = Stream(labeled, cfg.SOLVER.IMG_PER_BATCH_LABEL, (cfg.SEED, LABELED))
        self._unlabeled = Stream(data.unlabeled, cfg.SOLVER.IMG_PER_BATCH_UNLABEL, (cfg.SEED, UNLABELED))

    def __getitem__(self, key: tuple[int, int]) -> Batch | UserError:
        """Returns a micro-batch, or the error that prevents it. Raised in a worker, that would get a traceback."""
        step, number = key
        try:
            labeled = self._labeled.views(step, number, self.per_step, self._mapper.labeled)
            unlabeled = []
            if step >= self._burn_in:
                unlabeled = self._unlabeled.views(step - self._burn_in, number, self.per_step, self._mapper.unlabeled)
        except UserError as error:
            return error
        return self.collate(step, number, labeled, unlabeled)

    def collate(self, step: int, number: int, labeled: list[Views], unlabeled: list[Views]) -> Batch:
        """Puts the views of the labelled and unlabelled images into micro-batch `number` of `step`."""
        images = [views.strong for views in labeled]
        targets = [views.strong_labels for views in labeled]
        if self._uses_weak_labeled_view:
            images = [views.weak for views in labeled] + images
            targets = [views.weak_labels for views in labeled] + targets
        return Batch(
            labeled=images,
            targets=targets,
            weak=[views.weak for views in unlabeled],
            strong=[views.strong for views in unlabeled],
            labeled_share=len(labeled) / self._labeled.batch,
            unlabeled_share=len(unlabeled) / self._unlabeled.batch,
            progress=step / self._steps,
            seed=model_seed(self._seed, step, number),
        )


def count_micro_batches(cfg: CfgNode, processes: int) -> int:
    """Returns how many micro-batches a step is cut into, over all `processes`.

    That is enough to keep each within SOLVER.IMG_PER_PASS and to give every process one, but leaves none empty.
    """
    solver = cfg.SOLVER
    batch_sizes = [solver.IMG_PER_BATCH_LABEL]
    if burn_in_steps(cfg) < solver.MAX_ITER:
        batch_sizes.append(solver.IMG_PER_BATCH_UNLABEL)
    if processes > min(batch_sizes):
        raise UserError(
            f"{processes} processes cannot share a batch of {min(batch_sizes)} images. "
            "Use fewer, or raise SOLVER.IMG_PER_BATCH_LABEL and SOLVER.IMG_PER_BATCH_UNLABEL."
        )
    passes = math.ceil(max(batch_sizes) / solver.IMG_PER_PASS)
    return min(max(passes, processes), min(batch_sizes))


def model_seed(seed: int, step: int, number: int) -> int:
    """Returns the seed for the random draws that the networks make on micro-batch `number` of `step`."""
    return int(np.random.default_rng([seed, _MODEL, step, number]).integers(2**62))


def load_steps(
    cfg: CfgNode, micro_batches: MicroBatches, start: int, rank: int = 0, processes: int = 1
) -> Generator[Iterator[Batch]]:
    """Yields, for each step from `start` on, the micro-batches of the process `rank`, which worker processes make.

    A step's micro-batches must be used up before the next step is taken. Closing the generator ends the workers.
    """
    steps = range(start, cfg.SOLVER.MAX_ITER)
    numbers = range(rank, micro_batches.per_step, processes)

    def one_step(batches: Iterator[Batch | UserError]) -> Iterator[Batch]:
        for _ in numbers:
            batch = next(batches)
            if isinstance(batch, UserError):
                raise batch
            yield batch

    keys = ((step, number) for step in steps for number in numbers)
    with objects_frozen(), loading(micro_batches, cfg, keys) as batches:
        for _ in steps:
            yield one_step(batches)
