"""Groups runs into experiments by their settings. Runs are averaged only if they differ in nothing but the seed."""

import json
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

type Settings = dict[str, Any]  # by dotted key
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
_VARIANT_KEYS = tuple(f"SEMISUPNET.{key}" for key in ("PAIRS", "CYCLE", "DCR.ENABLED", "DCR.MEASURE", "DCR.PARTNER"))
# The starts of the keys that have no effect on a supervised run.
_UNLABELED_ONLY = (
    "SEMISUPNET.UNSUP_",
    "SEMISUPNET.BBOX_",
    "SEMISUPNET.UNSURE_",
    "SEMISUPNET.CLASS_",
    "SEMISUPNET.REGRESS_",
    "SEMISUPNET.NORMALIZER",
    "SEMISUPNET.BURN_",
    "SEMISUPNET.DCR.",
    "INPUT.BLEND_PROB",
    "INPUT.PASTED_OBJECTS",
    "SOLVER.IMG_PER_BATCH_UNLABEL",
    "unlabelled images",
)
# The starts of the keys that `cst-d2 train` works out. With --labeled-count or --minutes, each seed may get its own.
_PLANNED = (
    "MODEL.ANCHOR_GENERATOR.",
    "MODEL.RPN.PRE_NMS_",
    "MODEL.RPN.POST_NMS_",
    "MODEL.DENSE.TOPK_",
    "INPUT.MIN_SIZE_",
    "INPUT.MAX_SIZE_",
    "INPUT.CACHE.VIEW",
    "INPUT.CACHE.FIRST_",
    "SOLVER.MAX_ITER",
    "SOLVER.WARMUP_ITERS",
    "SEMISUPNET.BURN_UP_STEP",
    "SEMISUPNET.EMA_KEEP_RATE",
    "TEST.DETECTIONS_PER_IMAGE",
)


@dataclass
class Experiment:
    """Runs that are one experiment, with different seeds."""

    runs: list[Record]
    variant: tuple[Any, ...]  # the pairs, cycle and DCR settings; empty for supervised training
    configs: list[str]  # the paper's configs with the fewest differences; empty on other data
    data: str  # the sizes of the data, if it is not the paper's
    settings: Settings  # those that depart from `configs`; on other data, all


def find_runs(paths: Sequence[Path]) -> list[Record]:
    """Reads the runs at or below each path. A run that was scored on several sets comes once for each."""
    run_paths = []
    for path in paths:
        folders = [RunFolder(folder) for folder, _, _ in Path(path).walk(follow_symlinks=True)]
        runs_below = sorted(folder.path for folder in folders if folder.config.exists() and folder.split.exists())
        run_paths += runs_below or [path]  # reading a path without runs gives the error
    return [record for run in read_records(run_paths) for record in _by_test_set(run)]


def _by_test_set(run: Record) -> Iterator[Record]:
    """Yields a copy of the run for each set that it was scored on, with teacher 1's scores on that set."""

    def with_results(file: Path) -> Record:
        record = copy(run)
        record.results = load_json(file)
        record.scores = record.results.get("teacher1", {})
        return record

    folder = RunFolder(run.path)
    test_sets = run.settings["DATASETS.TEST"]
    scored_apart = [name for name in test_sets if len(test_sets) > 1 and folder.results_of(name).exists()]
    if not scored_apart:
        yield with_results(folder.results)
    for name in scored_apart:
        record = with_results(folder.results_of(name))
        record.name = f"{run.name} on {name}"
        record.settings = run.settings | {"DATASETS.TEST": [name]}
        yield record


def group_into_experiments(runs: Sequence[Record]) -> list[Experiment]:
    """Groups finished runs that differ in nothing but their seeds.

    Raises:
        UserError: If two runs of one experiment have the same seeds.
    """
    experiments: dict[str, Experiment] = {}
    for run in runs:
        placed = _place(run)
        key = json.dumps([placed.variant, placed.configs, placed.data, placed.settings], sort_keys=True, default=str)
        experiment = experiments.setdefault(key, placed)
        for earlier_run in experiment.runs:
            if all(earlier_run.settings[seed] == run.settings[seed] for seed in _SEEDS):
                raise UserError(
                    f"{earlier_run.path} and {run.path} belong in one cell but have the same seed. "
                    "Leave one of them out."
                )
        experiment.runs.append(run)
    return list(experiments.values())


def same_setup(first: Experiment, second: Experiment) -> bool:
    """Says whether two experiments differ only in the method, so that they may share a column."""
    ignored = () if first.variant and second.variant else _UNLABELED_ONLY
    return first.data == second.data and _without(first.settings, ignored) == _without(second.settings, ignored)


def variant_of(config: str) -> tuple[Any, ...]:
    """Returns which method, or ablation of it, one of the paper's configs is."""
    return _variant(_paper_settings(config))


def _without(settings: Settings, prefixes: tuple[str, ...]) -> Settings:
    return {key: value for key, value in settings.items() if not key.startswith(prefixes)}


def _variant(settings: Settings) -> tuple[Any, ...]:
    """Returns the settings that choose a row of the tables, less those that have no effect."""
    if is_supervised(settings):
        return ()
    pairs, cycle, has_dcr, measure, partner = (settings[key] for key in _VARIANT_KEYS)
    has_cycle = cycle and pairs > 1
    return (pairs, has_cycle, measure, partner) if has_dcr else (pairs, has_cycle)


def _data(settings: Settings, config: str) -> tuple[Any, ...]:
    """Returns the data settings that a run must share with `config` to fill its cell."""
    if settings["DATASETS.CROSS_DATASET"]:
        unlabeled = settings["DATASETS.TRAIN_UNLABEL"] if _variant(settings) else None
        return settings["DATASETS.TEST"], settings["DATASETS.TRAIN_LABEL"], unlabeled
    # An ablation may use any share of the labels.
    percent = None if config.startswith("ablations") else settings["DATALOADER.SUP_PERCENT"]
    return settings["DATASETS.TEST"], settings["DATASETS.TRAIN"], percent


@cache
def _paper_settings(config: str) -> Settings:
    """Returns the settings of one of the paper's configs, with the types that a run's stored config gives them."""
    as_stored = dump_config(load_config(CONFIGS / f"{config}.yaml"))
    return _LATER_DEFAULTS | dict(flatten(yaml.safe_load(as_stored)))


def _place(run: Record) -> Experiment:
    """Returns the experiment that a run belongs to, as yet without any runs."""
    all_settings = _paper_settings("coco/base") | run.settings  # a key that the run lacks has the paper's value
    variant = _variant(all_settings)
    settings = {key: value for key, value in all_settings.items() if key not in _SEEDS + NO_EFFECT + _VARIANT_KEYS}

    departures_by_config = {}
    for config in dict.fromkeys(cell.config for table in TABLES.values() for cell in table.cells):
        paper = _paper_settings(config)
        if _variant(paper) == variant and _data(paper, config) == _data(all_settings, config):
            departures = {key: value for key, value in settings.items() if key not in paper or paper[key] != value}
            departures_by_config[config] = departures
    if not departures_by_config:
        return _place_on_own_data(run, variant, settings)

    fewest = min(departures_by_config.values(), key=len)
    nearest_configs = [config for config, departures in departures_by_config.items() if departures == fewest]
    return Experiment([], variant, nearest_configs, "", fewest)


def _place_on_own_data(run: Record, variant: tuple[Any, ...], settings: Settings) -> Experiment:
    """Returns the experiment of a run on other data than the paper's, which its settings and validation set define."""
    test_sets = run.settings["DATASETS.TEST"]
    options = load_json(RunFolder(run.path).request)  # empty unless `cst-d2 train` made the run
    if options:
        varies_by_seed = options.get("labeled_count") or options.get("minutes")
        ignored = ("DATASETS.", *_PLANNED) if varies_by_seed else ("DATASETS.",)
        stated = options.get("settings", ())
        settings = {key: value for key, value in settings.items() if not key.startswith(ignored) or key in stated}
        settings["--minutes"] = options.get("minutes")
    settings["validation"] = run.validation["fingerprint"] if run.validation else test_sets
    settings["unlabelled images"] = run.split["unlabeled_images"] if variant else 0
    data = f"{len(run.split['labeled']):,} labelled and {run.scores['images']:,} validation images"
    return Experiment([], variant, [], data, settings)
