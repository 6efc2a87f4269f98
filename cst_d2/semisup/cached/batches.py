"""Training batches of mosaics, made from views that the frozen part has encoded once.

Each micro-batch of a step draws on caches of its own, one labelled and one unlabelled. The images of a stream are
numbered and dealt out to these caches in turn. The views of an image follow from the seed and its number, and the
numbers that a cache holds follow from the step. So a resumed run encodes those views again and goes on exactly, and
the number of processes changes nothing.
"""

import copy
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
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
from cst_d2.semisup.cached.mosaic import Maps, Mosaic, join_features
from cst_d2.semisup.cached.sampling import BoxSampler, inverse_frequencies, repeat_rare
from cst_d2.semisup.cached.view_cache import EncodedView, ViewCache, unlabeled_by, views_by
from cst_d2.semisup.cached.votes import Encode, labels_of_teacher
from cst_d2.structures.dataset import Sample
from cst_d2.structures.features import Features
from cst_d2.utils.errors import UserError


class Teachers(Protocol):
    """What the batches ask of the teachers. In training, `VotingHook` answers."""

    def label(self, number: int, image: np.ndarray, oldest: int) -> Tensor:
        """Returns the `Voter`'s table for the unlabelled image `number`. Images before `oldest` have left the cache."""

    def thresholds(self) -> Tensor:
        """Returns the (teachers, K) scores that pseudo-labels need at present, on the CPU."""


class _NumberedCrops(Dataset):
    """Gives the crops of the image with a given number in an endless, shuffled stream of `samples`."""

    def __init__(
        self, samples: list[Sample], seed: tuple[int, int], mapper: Callable[[Sample, np.random.Generator], list[Crop]]
    ) -> None:
        self._stream = Stream(samples, 1, seed)
        self._mapper = mapper

    def __getitem__(self, number: int) -> list[Crop] | UserError:
        try:
            return self._stream.views(number, 0, 1, self._mapper)[0]
        except UserError as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback


class CachedBatches:
    """Makes the micro-batches of a run that trains on cached views.

    Args:
        cfg: The run's config.
        data: The training images.
        encode: Runs the frozen part.
        teachers: Label the unlabelled images as they enter a cache.
        dtype: That in which the trained part computes.
        processes: The number of processes that share each step.

    Raises:
        UserError: If the frozen part gives no square feature maps, or if the caches have no room.
    """

    def __init__(
        self, cfg: CfgNode, data: TrainingData, encode: Encode, teachers: Teachers, dtype: torch.dtype, processes: int
    ) -> None:
        self._cfg = cfg
        self._encode = encode
        self._teachers = teachers
        self._dtype = dtype
        self._processes = processes
        self._side = cfg.INPUT.CACHE.VIEW_SIZE
        self._slots = count_micro_batches(cfg, processes)  # the micro-batches of a step, over all processes

        mapper = CropMapper.from_config(cfg)
        labeled = repeat_rare(data.with_labels(cfg.DATALOADER.LABELED_SHARE))
        self._class_weights = inverse_frequencies(labeled, cfg.MODEL.ROI_HEADS.NUM_CLASSES)
        self._streams = {LABELED: _NumberedCrops(labeled, (cfg.SEED, LABELED), mapper.labeled)}
        if burn_in_steps(cfg) < cfg.SOLVER.MAX_ITER:
            self._streams[UNLABELED] = _NumberedCrops(data.unlabeled, (cfg.SEED, UNLABELED), mapper.unlabeled)

        example = self._stored_maps(encode([torch.zeros(3, self._side, self._side, dtype=torch.uint8)]), 0)
        self._stride = self._coarsest_stride(example)
        self._views_per_cache = self._count_room(example)

    def steps(self, start: int, rank: int = 0) -> Generator[Iterator[Batch]]:
        """Yields the micro-batches of process `rank` for each step from `start` on."""
        caches: dict[tuple[int, int], ViewCache] = {}

        def views(stream: int, step: int, slot: int) -> list[EncodedView]:
            if (stream, slot) not in caches:
                caches[stream, slot] = self._open_cache(stream, step, slot, loaders)
            caches[stream, slot].advance_to(self._images_entered(stream, step))
            return caches[stream, slot].views

        def micro_batches(step: int) -> Iterator[Batch]:
            for slot in range(rank, self._slots, self._processes):
                rng = np.random.default_rng([self._cfg.SEED, MIXING, step, slot])
                batch = self._labeled_batch(views(LABELED, step, slot), step, slot, rng)
                if step >= burn_in_steps(self._cfg):
                    self._add_unlabeled(batch, views(UNLABELED, step, slot), slot, rng)
                yield batch

        with objects_frozen(), ExitStack() as loaders:
            for step in range(start, self._cfg.SOLVER.MAX_ITER):
                yield micro_batches(step)

    def _labeled_batch(self, views: list[EncodedView], step: int, slot: int, rng: np.random.Generator) -> Batch:
        per_update = self._cfg.SOLVER.IMG_PER_BATCH_LABEL
        count = len(range(slot, per_update, self._slots))
        features, (targets,) = self._draw_mosaics(views, count, None, rng)
        return Batch(
            features,
            targets,
            labeled_share=count / per_update,
            progress=step / self._cfg.SOLVER.MAX_ITER,
            seed=model_seed(self._cfg.SEED, step, slot),
        )

    def _add_unlabeled(self, batch: Batch, views: list[EncodedView], slot: int, rng: np.random.Generator) -> None:
        per_update = self._cfg.SOLVER.IMG_PER_BATCH_UNLABEL
        count = len(range(slot, per_update, self._slots))
        thresholds = self._teachers.thresholds()  # the present ones, though the labels are older
        batch.strong, batch.pseudo_labels = self._draw_mosaics(views, count, thresholds[0].numpy(), rng)
        batch.unlabeled_share = count / per_update
        for needed_scores, mosaics in zip(thresholds, batch.pseudo_labels, strict=True):
            for labels in mosaics:
                labels.gt_ignore = labels.gt_ignore | (labels.scores < needed_scores[labels.gt_classes])

    def _draw_mosaics(
        self, views: list[EncodedView], count: int, needed_scores: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[Features, list[list[Instances]]]:
        """Returns the features of `count` mosaics, and their labels by source: the truth alone, or each teacher."""
        pick_box = BoxSampler(views, self._side, self._class_weights, needed_scores, rng)
        mosaics = [Mosaic.draw(self._side, self._stride, pick_box, rng) for _ in range(count)]
        sources = zip(*(view.labels for view in views), strict=True)
        labels = [[mosaic.labels(labels_by_view) for mosaic in mosaics] for labels_by_view in sources]
        return join_features(mosaics, [view.maps for view in views], self._dtype), labels

    def _open_cache(self, stream: int, step: int, slot: int, loaders: ExitStack) -> ViewCache:
        """Returns an empty cache whose first image is the oldest that it must hold at `step`."""
        views_per_image = self._cfg.INPUT.CACHE.UNLABELED_VIEWS if stream == UNLABELED else 1
        capacity = self._views_per_cache // views_per_image

        def encode(crops: list[Crop], position: int) -> list[EncodedView]:
            encoded = self._encode([crop.pixels for crop in crops])  # other images in a batch could change the rounding
            whole_image = crops[0].image
            if whole_image is not None:
                number = position * self._slots + slot
                table = self._teachers.label(number, whole_image, oldest=(position - capacity) * self._slots)
                labels = [self._pseudo_labels_in(crop, table) for crop in crops]
            else:  # each tensor from a loader worker would hold a file open
                labels = [[copy.deepcopy(crop.labels)] for crop in crops]
            return [EncodedView(self._stored_maps(encoded, index), labels[index]) for index in range(len(crops))]

        first = max(0, self._images_entered(stream, step) - capacity)
        end = self._images_entered(stream, self._cfg.SOLVER.MAX_ITER)
        numbers = range(first * self._slots + slot, end * self._slots, self._slots)
        crops = loaders.enter_context(loading(self._streams[stream], self._cfg, numbers))
        return ViewCache(crops, encode, capacity, first)

    def _images_entered(self, stream: int, step: int) -> int:
        """Returns how many images each cache of `stream` has been given by `step`."""
        in_all_caches = unlabeled_by(self._cfg, step) if stream == UNLABELED else views_by(self._cfg, step)
        return math.ceil(in_all_caches / self._slots)

    def _pseudo_labels_in(self, crop: Crop, table: Tensor) -> list[Instances]:
        """Returns each teacher's labels in a crop, from the `Voter`'s table for its image."""
        by_teacher = [labels_of_teacher(table, index) for index in range(self._cfg.SEMISUPNET.PAIRS)]
        return [
            crop.place(
                labels.gt_boxes.tensor.numpy(),
                scores=labels.scores,
                gt_classes=labels.gt_classes,
                gt_weights=labels.gt_weights,
            )
            for labels in by_teacher
        ]

    def _stored_maps(self, encoded: Features, index: int) -> Maps:
        """Returns the maps of one crop of a batch as the cache holds them, in 16 bits."""
        stored_dtype = torch.float16 if self._dtype is torch.float16 else torch.bfloat16
        return {name: batch[index].movedim(0, -1).to(stored_dtype).contiguous() for name, batch in encoded.maps.items()}

    def _coarsest_stride(self, example: Maps) -> int:
        for grid in example.values():
            if grid.dim() != 3 or grid.shape[0] != grid.shape[1] or self._side % grid.shape[0]:
                raise UserError(
                    "INPUT.CACHE needs a backbone whose frozen part gives feature maps. Set its MEGABYTES 0."
                )
        return self._side // min(len(grid) for grid in example.values())

    def _count_room(self, example: Maps) -> int:
        """Returns how many views of the size of `example` fit into each cache."""
        megabytes = self._cfg.INPUT.CACHE.MEGABYTES
        bytes_per_cache = 1e6 * megabytes / self._slots / len(self._streams)
        views = int(bytes_per_cache / sum(grid.nbytes for grid in example.values()))
        if views < max(2, self._cfg.INPUT.CACHE.UNLABELED_VIEWS):
            raise UserError(f"INPUT.CACHE.MEGABYTES {megabytes} has no room for a view. Raise it.")
        return views
