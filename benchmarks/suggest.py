#!/usr/bin/env python
"""Whether the images of `cst-d2 suggest` train a better detector than random ones. docs/suggest.md has the protocol.

The runs are short, and share one process. A finished one is kept, so the command goes on after a stop.
"""

import argparse
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cst_d2 import CycleTrainer
from cst_d2.config.models import DEFAULT_MODEL
from cst_d2.data.splits import TrainingData
from cst_d2.datasets.reading import list_splits, read_labels
from cst_d2.evaluation.scores import score
from cst_d2.inference.predictor import Predictor
from cst_d2.media.images import read_image
from cst_d2.planning.plan import plan_run
from cst_d2.planning.selection import Selection
from cst_d2.runs.folder import class_thresholds
from cst_d2.structures.dataset import Sample
from cst_d2.structures.detections import Detections
from cst_d2.structures.features import Features
from cst_d2.suggesting.doubt import Doubts, class_amounts, class_weakness
from cst_d2.suggesting.patches import PatchEncoder, Patches
from cst_d2.suggesting.ranking import rank
from cst_d2.suggesting.vocabulary import describe
from cst_d2.utils.files import load_json, replacing, write_json

SETS = {"blood4": ("blood_cells", 4, 256), "pcb20": ("pcb_defects", 20, 256), "aquarium30": ("aquarium", 30, 384)}
"""The folder, the number of labelled images, and the long side that the detector sees."""
ARMS = ("random", "suggested", "same_boxes", "round_random", "round_run", "round_no_doubt")
_POOL, _DRAWN, _ROUND, _VALIDATED, _SCORED = 450, 300, 150, 30, 130  # images
type Detect = Callable[[list[Sample]], list[Detections]]


def cached[Value](file: Path, make: Callable[[], Value]) -> Value:
    """Return what `file` holds. If it does not exist yet, `make` that and store it."""
    if not file.exists():
        content = pickle.dumps(make())
        with replacing(file) as stream:
            stream.write(content)
    return pickle.loads(file.read_bytes())


def converted(features: Features, dtype: torch.dtype) -> Features:
    """Return the features in another precision."""
    return Features({name: level.to(dtype) for name, level in features.maps.items()}, features.image_sizes)


def shuffled(samples: list[Sample], seed: int) -> list[Sample]:
    """Return the samples in the order that `seed` decides."""
    return [samples[position] for position in np.random.default_rng(seed).permutation(len(samples))]


class Experiment:
    """The runs on one data set. The pool's labels serve only to train on the chosen images, and to count boxes."""

    def __init__(self, data: Path, out: Path, name: str, steps: int) -> None:
        folder, self.count, self.side = SETS[name]
        self.out = out / name
        self.steps = steps
        labels = data / folder / "data.yaml"
        self.out.mkdir(parents=True, exist_ok=True)
        splits = {split: read_labels(labels, split=split, decode=False) for split in list_splits(labels)}
        self.dataset = splits["train"]
        self.pool = shuffled(self.dataset.samples, 0)[:_POOL]
        val = shuffled(splits["val"].samples, 0)
        self.validated = val[:_VALIDATED]
        self.scored = ((splits["test"].samples if "test" in splits else []) + val[_VALIDATED:])[:_SCORED]
        self._stems: dict[str, Features] = {}

    @cached_property
    def patches(self) -> dict[str, Patches]:
        """The encoded images of the pool, by file."""

        def encode() -> dict[str, Patches]:
            encoder = PatchEncoder.pretrained()
            return {sample.file: encoder(read_image(sample.file)) for sample in self.pool}

        return cached(self.out / "patches.pkl", encode)

    def ranked(self, pool: list[Sample], labeled: list[Sample], doubts: Doubts | None = None) -> Iterator[Sample]:
        """Order `pool` as `cst-d2 suggest` does."""
        both = pool + labeled
        contents = describe(self.patches[sample.file] for sample in both)
        return (both[row] for row in rank(contents, np.arange(len(both)) >= len(pool), doubts))

    def choose(self, arm: str, seed: int) -> list[Sample]:
        """Return the images that one of the `ARMS` labels."""
        drawn = shuffled(self.pool, 1 + seed)[:_DRAWN]
        first = drawn[: self.count]
        if arm == "random":
            return first
        if arm == "suggested":
            return list(islice(self.ranked(drawn, []), self.count))
        if arm == "same_boxes":
            order = list(islice(self.ranked(drawn, []), 3 * self.count))
            running_counts = np.cumsum([len(sample.objects) for sample in order])
            return order[: 1 + np.abs(running_counts - count_boxes(first)).argmin()]
        rest = [sample for sample in shuffled(self.pool[:_ROUND], 100 + seed) if sample not in first]
        if arm == "round_random":
            return first + rest[: self.count // 2]
        doubts = None
        if arm == "round_run":
            figures, detections = self.start(seed)
            classes = self.dataset.classes
            thresholds = class_thresholds(figures, classes)
            amounts = [class_amounts(detections[sample.file], thresholds) for sample in rest + first]
            doubts = Doubts(np.stack(amounts), class_weakness(figures, classes))
        return first + list(islice(self.ranked(rest, first, doubts), self.count // 2))

    def start(self, seed: int, detect: Detect | None = None) -> tuple[dict[str, Any], dict[str, Detections]]:
        """The validation figures of the `random` run, and its detections in its own images and in the round's pool."""

        def ask() -> tuple[dict[str, Any], dict[str, Detections]]:
            assert detect, "The round starts from the arm `random`. Run that first."
            samples = self.pool[:_ROUND] + self.choose("random", seed)
            by_file = dict(zip((sample.file for sample in samples), detect(samples), strict=True))
            return score(replace(self.dataset, samples=self.validated), detect(self.validated)), by_file

        return cached(self.out / f"start{seed}.pkl", ask)

    def train(self, samples: list[Sample], seed: int) -> Detect:
        """The default recipe, supervised, without checkpoints or validation. Gives the last step's teacher."""
        labeled = replace(self.dataset, samples=samples)
        none = replace(self.dataset, samples=[])
        settings = [
            *("SEED", seed, "SOLVER.MAX_ITER", self.steps, "INPUT.MAX_SIZE_TEST", self.side),
            *("INPUT.CACHE.VIEWS_PER_STEP", 0.25, "DATALOADER.NUM_WORKERS", 0, "OUTPUT_DIR", self.out / "unused"),
            *("INPUT.TILES.SIZE", 0),
        ]
        cfg = plan_run(Selection(labeled, none, none), "small", "supervised", 1, settings, DEFAULT_MODEL)
        trainer = CycleTrainer(cfg, TrainingData(labeled.classes, samples, []))
        trainer.resume_or_load(resume=False)
        for batches in trainer.build_train_loader(cfg):
            trainer.run_step(batches)
        teacher = trainer.model.teachers[0]

        def detect_one(file: str) -> Detections:
            def stem(encode: Callable[[], Features], _: Tensor) -> Features:  # encoded once for all runs
                if file not in self._stems:
                    self._stems[file] = converted(encode(), torch.bfloat16)
                return converted(self._stems[file], torch.float32)

            teacher.stem_cache = stem
            return predictor(read_image(file))["teacher1"]

        predictor = Predictor(cfg, [teacher])
        return lambda asked: [detect_one(sample.file) for sample in asked]

    def run(self, arm: str, seed: int) -> None:
        """Choose, train and score, unless the result is stored already."""
        file = self.out / f"{arm}{seed}.json"
        if file.exists():
            return
        began, samples = time.process_time(), self.choose(arm, seed)
        files = [sample.file for sample in samples]
        result = load_json(self.out / f"suggested{seed}.json")
        if result.get("files") != files:  # `same_boxes` may be the very same images
            detect = self.train(samples, seed)
            figures = score(replace(self.dataset, samples=self.scored), detect(self.scored))
            result = {key: figures[key] for key in ("AP", "AP_per_class")} | {
                "boxes": count_boxes(samples),
                "files": files,
            }
            if arm == "random":
                self.start(seed, detect)
        write_json(file, result)
        print(f"{file}: AP {result['AP']:.1f} in {time.process_time() - began:.0f} s", file=sys.stderr, flush=True)


def count_boxes(samples: list[Sample]) -> int:
    """Return how many objects the samples hold."""
    return sum(len(sample.objects) for sample in samples)


def table(out: Path) -> Iterator[str]:
    """Yield the lines of a Markdown table of the stored results."""
    yield "| Data | Arm | Images | Boxes | AP |"
    yield "|---" * 5 + "|"
    for name in SETS:
        for arm in ARMS:
            if runs := [load_json(file) for file in sorted((out / name).glob(f"{arm}[0-9]*.json"))]:
                sizes = f"{mean(len(run['files']) for run in runs):.0f} | {mean(run['boxes'] for run in runs):.0f}"
                by_seed = ", ".join(f"{run['AP']:.1f}" for run in runs)
                yield f"| {name} | {arm} | {sizes} | **{mean(run['AP'] for run in runs):.1f}** ({by_seed}) |"


def main() -> None:
    """Make the runs that are missing, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds blood_cells, pcb_defects and aquarium, as YOLO")
    parser.add_argument("--out", type=Path, default=Path("output/suggest"), help="another one for other --steps")
    parser.add_argument("--sets", nargs="*", choices=SETS, default=list(SETS), help="none only prints the table")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=160)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.sets:
        experiment = Experiment(args.data, args.out, name, args.steps)
        for arm in args.arms:
            for seed in args.seeds:
                experiment.run(arm, seed)
    print(*table(args.out), sep="\n")


if __name__ == "__main__":
    main()
