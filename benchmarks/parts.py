#!/usr/bin/env python
"""The share of a CST step that each part of the networks takes, and each kind of operation."""

import time
import warnings
from collections import Counter
from typing import Any

import torch
from step import CUDA, workload_of, workload_parser
from workload import product_step

from cst_d2.modeling.detector import Detector
from cst_d2.modeling.proposal_generator.rpn import SampledRPN
from cst_d2.modeling.roi_heads.roi_heads import WeightedROIHeads
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.solver.optimizer import StudentOptimizer

PARTS = [
    ("frozen stages", Detector, "stem"),
    ("backbones and necks, forward", Detector, "features"),
    ("RPN, forward", SampledRPN, "forward"),
    *(("box heads, forward", WeightedROIHeads, method) for method in ("losses", "detect", "classify")),
    ("backward", StudentOptimizer, "backward"),
    ("optimiser and EMA", StudentOptimizer, "step"),
    ("optimiser and EMA", CycleSelfTraining, "update_teachers"),
]
PRODUCTS = ("convolution", "::mm", "::bmm", "::addmm", "::baddbmm")


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def clock(seconds: Any, part: str, owner: type, name: str) -> None:
    method = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        start = now()
        result = method(*arguments)
        seconds[part] += now() - start
        return result

    setattr(owner, name, timed)


def main() -> None:
    args = workload_parser(__doc__).parse_args()
    step = product_step(workload_of(args), pairs=2)
    step()
    parts: Any = Counter()
    for part in PARTS:
        clock(parts, *part)
    warnings.filterwarnings("ignore", message=".*Profiler clears events")
    with torch.profiler.profile() as profile:
        start = now()
        step()
        total = now() - start

    kinds: Any = Counter()
    for event in profile.key_averages():
        kind = "convolutions and matrix products" if any(word in event.key for word in PRODUCTS) else event.key
        if event.device_type.name == "CPU":  # an operator, whose time on a GPU is that of its kernels
            kinds[kind] += (event.self_device_time_total if CUDA else event.self_cpu_time_total) / 1e6
    print(f"One step under the profiler: {total:.2f} s")
    for rows in (parts.items(), kinds.most_common(10)):
        print(*(f"\n{seconds / total:6.1%}  {name}" for name, seconds in rows), sep="")


if __name__ == "__main__":
    main()
