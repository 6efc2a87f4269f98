"""Groups runs into experiments by their settings. Runs are averaged only if they differ in nothing but the seed."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from cst_d2.config.files import dump_config, load_config
from cst_d2.report.record import Record, is_supervised, read_records
from cst_d2.runs.changes import NO_EFFECT
from cst_d2.runs.folder import RunFolder
from cst_d2.tables.paper import TABLES
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json
from cst_d2.utils.resources import CONFIGS

Settings = dict[str, Any]
_SEEDS = ("SEED", "DATALOADER.RANDOM_DATA_SEED")
# The defaults that Detectron2 has gained since 0.6. Any other key that the paper's configs lack is the user's own.
_LATER_DEFAULTS = {
    "DATALOADER.REPEAT_SQRT": True,
    "FLOAT32_PRECISION": "",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3,
    "SOLVER.RESCALE_INTERVAL": False,
}
_VARIANT = tuple(f"SEMISUPNET.{key}" for key in ("PAIRS", "CYCLE", "DCR.ENABLED", "DCR.MEASURE", "DCR.PARTNER"))
_UNLABELED_ONLY = (  # no effect on a supervised run
    *(
        f"SEMISUPNET.{key}"
        for key in ("UNSUP_", "BBOX_", "UNSURE_", "CLASS_", "REGRESS_", "NORMALIZER", "BURN_", "DCR.")
    ),
    *("INPUT.BLEND_PROB", "INPUT.PASTED_OBJECTS", "SOLVER.IMG_PER_BATCH_UNLABEL", "unlabelled images"),
)
# What `cst-d2 train` works out, and may be another for each seed with --labeled-count or --minutes.
_PLANNED = (
    *("MODEL.ANCHOR_GENERATOR.", "INPUT.MIN_SIZE_", "INPUT.MAX_SIZE_", "TEST.DETECTIONS_PER_IMAGE"),
    *("MODEL.RPN.PRE_NMS_", "MODEL.RPN.POST_NMS_", "MODEL.DENSE.TOPK_", "SOLVER.MAX_ITER", "SOLVER.WARMUP_ITERS"),
    *("SEMISUPNET.BURN_UP_STEP", "SEMISUPNET.EMA_KEEP_RATE", "INPUT.CACHE.VIEW", "INPUT.CACHE.FIRST_"),
)


@dataclass
class Experiment:
    """Runs that are one experiment, with different seeds."""

    runs: list[Record]
    variant: tuple[Any, ...]  # the pairs, cycle and DCR settings; empty for supervised training
    configs: list[str]  # the paper's configs with the fewest differences; empty on other data
    data: str  # the sizes of the data, if it is not the paper's
    settings: Settings  # those that depart from `configs`; on other data, all


def _variant(settings: Settings) -> tuple[Any, ...]:
    pairs, cycle, dcr, *how = (settings[key] for key in _VARIANT)
    return () if is_supervised(settings) else (pairs, cycle and pairs > 1, *(how if dcr else ()))


def _data(settings: Settings, config: str) -> tuple[Any, ...]:
    """The data settings that a run must share with `config` to fill its cell. Ablations may use any label share."""
    if not settings["DATASETS.CROSS_DATASET"]:
        percent = None if config.startswith("ablations") else settings["DATALOADER.SUP_PERCENT"]
        return settings["DATASETS.TEST"], settings["DATASETS.TRAIN"], percent
    unlabeled = settings["DATASETS.TRAIN_UNLABEL"] if _variant(settings) else None
    return settings["DATASETS.TEST"], settings["DATASETS.TRAIN_LABEL"], unlabeled


@cache
def _paper_settings(config: str) -> Settings:
    return _LATER_DEFAULTS | dict(flatten(yaml.safe_load(dump_config(load_config(CONFIGS / f"{config}.yaml")))))


def variant_of(config: str) -> tuple[Any, ...]:
    """Which method, or ablation of it, one of the paper's configs is."""
    return _variant(_paper_settings(config))


def _place(run: Record) -> Experiment:
    whole = _paper_settings("coco/base") | run.settings  # a key that the run's release lacked has the paper's value
    settings = {key: value for key, value in whole.items() if key not in _SEEDS + NO_EFFECT + _VARIANT}
    variant = _variant(whole)
    departures = {
        config: {key: value for key, value in settings.items() if key not in paper or paper[key] != value}
        for config in dict.fromkeys(cell.config for table in TABLES.values() for cell in table.cells)
        if _variant(paper := _paper_settings(config)) == variant and _data(paper, config) == _data(whole, config)
    }
    if departures:
        fewest = min(departures.values(), key=len)
        return Experiment([run], variant, [name for name in departures if departures[name] == fewest], "", fewest)

    if (request := RunFolder(run.path).request).exists():
        asked = load_json(request)
        ignored = ("DATASETS.", *(_PLANNED if asked.get("labeled_count") or asked.get("minutes") else ()))
        settings = {k: v for k, v in settings.items() if not k.startswith(ignored) or k in asked.get("settings", ())}
        settings["--minutes"] = asked.get("minutes")
    settings["validation"] = run.validation["fingerprint"] if run.validation else whole["DATASETS.TEST"]
    settings["unlabelled images"] = run.split["unlabeled_images"] if variant else 0
    data = f"{len(run.split['labeled']):,} labelled and {run.scores['images']:,} validation images"
    return Experiment([run], variant, [], data, settings)


def find_runs(paths: Sequence[Path]) -> list[Record]:
    """Each path is a run's folder, or has some below it."""
    folders = []
    for path in paths:
        below = (RunFolder(Path(folder)) for folder, _, _ in os.walk(path, followlinks=True))
        folders += sorted(run.path for run in below if run.config.exists() and run.split.exists()) or [path]
    return [each for run in read_records(folders) for each in _by_test_set(run)]


def _by_test_set(run: Record) -> Iterator[Record]:
    """The run once for each set that it was scored on, with that set's results."""
    folder, names = RunFolder(run.path), run.settings["DATASETS.TEST"]
    files = {name: file for name in names if len(names) > 1 and (file := folder.results_of(name)).exists()}
    for name, file in (files or {"": folder.results}).items():
        view = copy(run)
        view.results = load_json(file)
        view.scores = view.results.get("teacher1", {})
        if name:
            view.name, view.settings = f"{run.name} on {name}", run.settings | {"DATASETS.TEST": [name]}
        yield view


def group(runs: Sequence[Record]) -> list[Experiment]:
    alike: dict[str, list[Experiment]] = defaultdict(list)
    for each in map(_place, runs):
        key = json.dumps([each.variant, each.configs, each.data, each.settings], sort_keys=True, default=str)
        alike[key].append(each)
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
    ignored = () if first.variant and second.variant else _UNLABELED_ONLY
    one, other = ({k: v for k, v in each.settings.items() if not k.startswith(ignored)} for each in (first, second))
    return (first.data, one) == (second.data, other)
