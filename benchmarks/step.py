#!/usr/bin/env python
"""Times a plain Unbiased Teacher step on stock Detectron2, and this project's UT and CST steps."""

import argparse
import json
import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import torch
from workload import plain_step, product_step

from cst_d2.doctor.comparing import stock_kernels
from cst_d2.doctor.workload import Workload, time_steps
from cst_d2.utils.hardware import keep_freed_memory

CUDA = torch.cuda.is_available()


def measure(name: str, workload: Workload, steps: int, use_stock_kernels: bool) -> dict[str, float]:
    """Returns the median seconds and the peak memory of the step `plain`, `ut` or `cst`, in a process of its own."""
    with ExitStack() as stack:
        if use_stock_kernels:
            stack.enter_context(stock_kernels())
        elif name != "plain":
            keep_freed_memory()  # as the commands do
        step = plain_step(workload) if name == "plain" else product_step(workload, pairs=2 if name == "cst" else 1)
        seconds = time_steps(step, steps)
    peak = torch.cuda.max_memory_allocated() if CUDA else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds_per_step": round(statistics.median(seconds), 3), "peak_mb": peak // 2**20}


def workload_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--size", type=int, nargs=2, default=(800, 1067), metavar=("H", "W"))
    parser.add_argument("--batch", type=int, default=4 if CUDA else 1, help="labelled images, and as many unlabelled")
    parser.add_argument("--config", default=Workload.config, help="under configs/, such as custom/small")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE", help="settings, such as SOLVER.COMPILE True")
    return parser


def workload_of(args: argparse.Namespace) -> Workload:
    return Workload(args.size[0], args.size[1], args.batch, args.config, overrides=args.overrides)


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("--steps", type=int, default=20 if CUDA else 3, help="timed steps, after one to warm up")
    parser.add_argument("--stock-kernels", action="store_true", help="leave out our convolutions, ROIAlign and RPN")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    workload = workload_of(args)

    results = {}
    for name in ("plain", "ut", "cst"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = figures = process.submit(measure, name, workload, args.steps, args.stock_kernels).result()
        if not args.json:
            time_ratio, memory_ratio = (figures[key] / results["plain"][key] for key in figures)
            seconds, peak = figures.values()
            print(f"{name:<6}{seconds:8.3f} s  {time_ratio:.2f}×{peak:8} MB  {memory_ratio:.2f}×", flush=True)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
