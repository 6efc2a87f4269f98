"""Estimates the GPU hours of the paper's runs, from the measured time of one micro-batch."""

from collections.abc import Mapping

from detectron2.config import CfgNode
from tabulate import tabulate

from cst_d2.config.files import load_config
from cst_d2.utils.resources import CONFIGS

MICRO_BATCH_SECONDS = {1: 0.130, 2: 0.255}
"""By the number of teacher–student pairs: the time of 4 + 4 images on an NVIDIA H200, as docs/speed.md gives it."""

_MICRO_BATCH_IMAGES = 4
_BASIS = (
    "This is an estimate for an NVIDIA H200, and no whole run has been timed. It multiplies a run's micro-batches by "
    f"the measured time of one, at 800×1333 pixels: {MICRO_BATCH_SECONDS[1]:.3f} s with one teacher–student pair, and "
    f"{MICRO_BATCH_SECONDS[2]:.3f} s with two. Loading, validation and the exchange between GPUs come on top. Steps "
    "without unlabelled images are counted in full, though they are quicker."
)


def gpu_hours(cfg: CfgNode) -> float:
    """Returns the estimated hours of one of the paper's configs, summed over all its GPUs."""
    micro_batches = cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMG_PER_BATCH_LABEL / _MICRO_BATCH_IMAGES
    return micro_batches * MICRO_BATCH_SECONDS[cfg.SEMISUPNET.PAIRS] / 3600


def describe_hours(runs_by_config: Mapping[str, int]) -> str:
    """Returns a table of the GPU hours of some runs, with their total and the basis of the estimate.

    Args:
        runs_by_config: The number of runs of each config, which is named by its path in configs/ without the suffix.
    """
    hours = {config: gpu_hours(load_config(CONFIGS / f"{config}.yaml")) for config in runs_by_config}
    rows = [(config, runs, hours[config]) for config, runs in runs_by_config.items()]
    table = tabulate(rows, headers=("config", "runs", "GPU hours of each"), floatfmt=".0f")
    total = sum(runs * hours[config] for config, runs in runs_by_config.items())
    return f"{table}\n\nIn all, about {round(total, -1):,.0f} GPU hours. {_BASIS}"
