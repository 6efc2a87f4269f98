#!/usr/bin/env python
"""Prints the share of a CST step that each part of the networks takes, and that each kind of operation takes."""

import time
import warnings
from collections import defaultdict
from typing import Any

import torch
from step import CUDA, workload_of, workload_parser
from workload import product_step

from cst_d2.modeling.detector import Detector
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.roi_heads.roi_heads import WeightedROIHeads
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.solver.optimizer import StudentOptimizer
from cst_d2.utils.hardware import keep_freed_memory

# Each row is a part's title, and a class and its method whose time counts towards that part.
PARTS = [
    ("frozen stages", Detector, "stem"),
    ("backbones and necks, forward", Detector, "features"),
    ("RPN, forward", SampledRPN, "forward"),
    ("box heads, forward", WeightedROIHeads, "forward"),
    ("box heads, forward", WeightedROIHeads, "classify"),
    ("backward", StudentOptimizer, "backward"),
    ("optimiser and EMA", StudentOptimizer, "step"),
    ("optimiser and EMA", CycleSelfTraining, "update_teachers"),
]
PRODUCTS = ("convolution", "::mm", "::bmm", "::addmm", "::baddbmm")  # parts of the names of operators


def now() -> float:
    """Returns the time in seconds, once the GPU has finished its work."""
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def time_method(owner: type, name: str, seconds: dict[str, float], part: str) -> None:
    """Replaces a method of the class `owner` by one that also adds its running time to `seconds[part]`."""
    method = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        start = now()
        result = method(*arguments, **options)
        seconds[part] += now() - start
        return result

    setattr(owner, name, timed)


def slowest_operators(profile: torch.profiler.profile) -> dict[str, float]:
    """Returns the seconds of the ten slowest kinds of operator. On a GPU, an operator's time is that of its kernels."""
    seconds: dict[str, float] = defaultdict(float)
    for event in profile.key_averages():
        if event.device_type.name == "CPU":
            kind = "convolutions and matrix products" if any(word in event.key for word in PRODUCTS) else event.key
            seconds[kind] += (event.self_device_time_total if CUDA else event.self_cpu_time_total) / 1e6
    return dict(sorted(seconds.items(), key=lambda item: -item[1])[:10])


def main() -> None:
    """Runs one step to warm up, and profiles the next."""
    keep_freed_memory()  # as the commands do
    step = product_step(workload_of(workload_parser(__doc__).parse_args()), pairs=2)
    step()
    seconds_by_part: dict[str, float] = defaultdict(float)
    for part, owner, name in PARTS:
        time_method(owner, name, seconds_by_part, part)
    warnings.filterwarnings("ignore", message=".*Profiler clears events")
    with torch.profiler.profile() as profile:
        start = now()
        step()
        total = now() - start

    print(f"One step under the profiler: {total:.2f} s")
    for table in (seconds_by_part, slowest_operators(profile)):
        print()
        for name, seconds in table.items():
            print(f"{seconds / total:6.1%}  {name}")


if __name__ == "__main__":
    main()
