"""Times the paper's step, and works out the hours and the memory of its COCO run."""

import statistics
from dataclasses import replace
from functools import partial

import torch

from cst_d2.config.files import load_config
from cst_d2.doctor.checks import Verdict
from cst_d2.doctor.workload import Workload, build_trainer, take_step, time_steps
from cst_d2.utils.resources import CONFIGS

_HEIGHT, _USUAL_WIDTH, _LARGEST_WIDTH = 800, 1067, 1333  # of COCO's images, as the paper resizes them at most
_STEPS_ON_GPU = 10


def check_paper_run(device: torch.device, gpus: int) -> Verdict:
    """Times a pass of the paper's CST on one device, and scales that to the whole run on so many `gpus`.

    A CPU takes one image of each kind and one timed step, since a pass takes it many seconds.
    """
    cfg = load_config(CONFIGS / f"{Workload.config}.yaml")
    on_cpu = device.type == "cpu"
    images = 1 if on_cpu else cfg.SOLVER.IMG_PER_PASS
    workload = Workload(_HEIGHT, _USUAL_WIDTH, images, overrides=["MODEL.DEVICE", str(device)])
    trainer = build_trainer(workload, pairs=2)
    step = partial(take_step, trainer, workload.draw())
    seconds = statistics.median(time_steps(step, 1 if on_cpu else _STEPS_ON_GPU))

    passes = cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMG_PER_BATCH_LABEL / images
    hours = passes * seconds / gpus / 3600
    hardware = "this CPU" if on_cpu else f"{gpus} × this GPU"
    detail = (
        f"{seconds:.2f} s for {images} + {images} images of {_HEIGHT}×{_USUAL_WIDTH}, so about {hours:,.0f} hours for "
        f"the {cfg.SOLVER.MAX_ITER:,} steps of {Workload.config} on {hardware}, without loading and evaluation."
    )
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        take_step(trainer, replace(workload, width=_LARGEST_WIDTH).draw())
        gibibytes = torch.cuda.max_memory_allocated(device) / 2**30
        detail += f" Its tensors take up to {gibibytes:.1f} GiB on each GPU, at {_HEIGHT}×{_LARGEST_WIDTH}."
    return True, detail
