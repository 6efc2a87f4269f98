"""Which experiment a run is, told from its settings. Runs are averaged only if they differ in nothing but the seed."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from cst_d2.config import dump_config, load_config
from cst_d2.errors import UserError
from cst_d2.evaluation.report.record import Record, flatten, read_records
from cst_d2.evaluation.tables.paper import TABLES
from cst_d2.resources import CONFIGS
from cst_d2.run_folder import RunFolder

Settings = dict[str, Any]
_SEEDS = ("SEED", "DATALOADER.RANDOM_DATA_SEED")
_NO_EFFECT = (
    *("OUTPUT_DIR", "DATALOADER.NUM_WORKERS", "MODEL.ROI_HEADS.NUM_CLASSES", "SOLVER.IMG_PER_PASS"),
    *("SOLVER.LOG_PERIOD", "SOLVER.CHECKPOINT_PERIOD", "SOLVER.PROBE_PERIOD", "TEST.EVAL_PERIOD"),
)
_VARIANT = tuple(f"SEMISUPNET.{key}" for key in ("PAIRS", "CYCLE", "DCR.ENABLED", "DCR.MEASURE", "DCR.PARTNER"))
_ALPHA = "SEMISUPNET.UNSUP_LOSS_WEIGHT"
# What `cst-d2 train` works out from the labelled images, which with --labeled-count are others for each seed.
_PLANNED = (
    *("MODEL.ANCHOR_GENERATOR.", "INPUT.MIN_SIZE_", "INPUT.MAX_SIZE_", "TEST.DETECTIONS_PER_IMAGE"),
    *("MODEL.RPN.PRE_NMS_", "MODEL.RPN.POST_NMS_", "SOLVER.MAX_ITER", "SOLVER.WARMUP_ITERS"),
    *("SEMISUPNET.BURN_UP_STEP", "SEMISUPNET.EMA_KEEP_RATE"),
)


@dataclass
class Experiment:
    """Runs that are one experiment, with different seeds."""

    runs: list[Record]
    variant: tuple[Any, ...]
    config: str | None  # the paper's config that is nearest; None on other data
    data: str  # tells apart the sets of other data
    settings: Settings  # those that depart from `config`; on other data, all


def _variant(settings: Settings) -> tuple[Any, ...]:
    pairs, cycle, dcr, *how = (settings[key] for key in _VARIANT)
    return () if settings[_ALPHA] == 0 else (pairs, cycle and pairs > 1, *(how if dcr else ()))


def _data(settings: Settings) -> tuple[Any, ...]:
    if not settings["DATASETS.CROSS_DATASET"]:
        return settings["DATASETS.TEST"], settings["DATASETS.TRAIN"], settings["DATALOADER.SUP_PERCENT"]
    unlabeled = settings["DATASETS.TRAIN_UNLABEL"] if settings[_ALPHA] else None
    return settings["DATASETS.TEST"], settings["DATASETS.TRAIN_LABEL"], unlabeled


@cache
def _paper_settings(config: str) -> Settings:
    return dict(flatten(yaml.safe_load(dump_config(load_config(CONFIGS / f"{config}.yaml")))))


def variant_of(config: str) -> tuple[Any, ...]:
    """Which method, or ablation of it, one of the paper's configs is."""
    return _variant(_paper_settings(config))


def _place(run: Record) -> Experiment:
    settings = {key: value for key, value in run.settings.items() if key not in _SEEDS + _NO_EFFECT + _VARIANT}
    variant = _variant(run.settings)
    departures = {
        config: {key: value for key, value in settings.items() if paper.get(key, value) != value}
        for config in dict.fromkeys(cell.config for table in TABLES.values() for cell in table.cells)
        if _variant(paper := _paper_settings(config)) == variant and _data(paper) == _data(run.settings)
    }
    if departures:
        config = min(departures, key=lambda name: len(departures[name]))
        return Experiment([run], variant, config, "", departures[config])
    data = f"{len(run.split['labeled']):,} labelled and {run.scores['images']:,} validation images"
    settings["validation"] = run.validation["fingerprint"] if run.validation else run.settings["DATASETS.TEST"]
    own_paths = ("DATASETS.", *_PLANNED) if RunFolder(run.path).request.exists() else ()
    return Experiment([run], variant, None, data, {k: v for k, v in settings.items() if not k.startswith(own_paths)})


def find_runs(paths: Sequence[Path]) -> list[Record]:
    """Each path is a run's folder, or has some below it."""
    folders = []
    for path in paths:
        below = sorted(file.parent for file in path.rglob("config.yaml") if RunFolder(file.parent).split.exists())
        folders += below or [path]
    return read_records(folders)


def group(runs: Sequence[Record]) -> list[Experiment]:
    alike: dict[str, list[Experiment]] = defaultdict(list)
    for each in map(_place, runs):
        alike[json.dumps([each.variant, each.config, each.data, each.settings], sort_keys=True)].append(each)
    for first, *others in alike.values():
        for (run,) in (other.runs for other in others):
            for known in first.runs:
                if all(known.settings[key] == run.settings[key] for key in _SEEDS):
                    raise UserError(
                        f"{known.path} and {run.path} belong in one cell but have the same seed. Leave one of them out."
                    )
            first.runs.append(run)
    return [first for first, *_ in alike.values()]


def same_setup(first: Experiment, second: Experiment) -> bool:
    """Whether two experiments differ only in the method, so that they may share a column."""
    ignored = (_ALPHA,) if not (first.variant and second.variant) else ()
    one, other = ({k: v for k, v in each.settings.items() if k not in ignored} for each in (first, second))
    return (first.config is None, first.data, one) == (second.config is None, second.data, other)
