"""Builds the mapper and the micro-batches that a config asks for: the paper's own, or those with the extras."""

from detectron2.config import CfgNode

from cst_d2.data.dataset_mapper import WeakStrongMapper
from cst_d2.data.extras import ExtendedMapper, ExtendedMicroBatches
from cst_d2.data.loader import MicroBatches
from cst_d2.data.splits import TrainingData


def build_mapper(cfg: CfgNode) -> WeakStrongMapper:
    """Builds the mapper that makes the weak and the strong view of an image."""
    return ExtendedMapper(cfg) if _uses_extras(cfg) else WeakStrongMapper(cfg)


def build_micro_batches(cfg: CfgNode, data: TrainingData, processes: int) -> MicroBatches:
    """Builds all micro-batches of a run on `data` that so many `processes` share. `load_steps` then loads them."""
    micro_batches_class = ExtendedMicroBatches if _uses_extras(cfg) else MicroBatches
    return micro_batches_class(cfg, data, processes, build_mapper(cfg))


def _uses_extras(cfg: CfgNode) -> bool:
    settings = cfg.INPUT
    return tuple(settings.ZOOM) != (1, 1) or any([settings.AFFINE.PROB, settings.BLEND_PROB, settings.PASTED_OBJECTS])
