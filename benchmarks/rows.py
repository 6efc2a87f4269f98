"""What a row of `commands.py` is, and how one process is measured. For Linux."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tiny import CST_D2

Job = list[str]
"""A command line."""


@dataclass(frozen=True)
class Inputs:
    run: Path  # a finished run of the default model with two teachers; only to be read
    photos: list[Path]
    scratch: Path  # an empty folder for this row at this size
    scale: int  # 1 or 10

    def images(self, count: int) -> Path:
        """A folder of `count` times `scale` links to the photos, which repeat if there are too few."""
        folder = self.scratch / "images"
        folder.mkdir()
        for number in range(count * self.scale):
            photo = self.photos[number % len(self.photos)]
            (folder / f"{number:06}{photo.suffix}").symlink_to(photo)
        return folder


@dataclass(frozen=True)
class Row:
    name: str
    jobs: Callable[[Inputs], tuple[Job, Job | None]]  # writes the input, and gives our job and the peer's
    peer: str = ""  # in words
    grows: bool = True  # unless it has no input to multiply
    size: str = ""  # the smaller input, in words


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float  # of the whole job, with its children
    megabytes: float  # the peak of its largest process


def command(*words: object) -> Job:
    """`cst-d2` with these arguments."""
    return [*CST_D2, *map(str, words)]


def call(function: Callable[..., object], *arguments: object) -> Job:
    """A function of a module in this folder, with its arguments as strings. The module's imports are timed too."""
    file = Path(function.__code__.co_filename)
    start = f"import sys; sys.path.insert(0, {str(file.parent)!r}); import {file.stem} as module"
    return [sys.executable, "-c", f"{start}; module.{function.__name__}(*sys.argv[1:])", *map(str, arguments)]


def measure(job: Job) -> Cost:
    """A small process starts the job, because the system counts a child's peak memory from its parent's."""
    done = subprocess.run([sys.executable, __file__, *job], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(job)} failed:\n{done.stderr[-2000:]}")
    return Cost(*json.loads(done.stdout))


def _run(job: Job) -> Cost:
    start = time.perf_counter()
    subprocess.run(job, stdout=subprocess.DEVNULL, check=True)
    seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print(json.dumps(_run(sys.argv[1:])))
