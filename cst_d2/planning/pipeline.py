"""`cst-d2 train`: reads a user's files, splits them, plans a config, and trains a run that train_net.py could make."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from cst_d2.config.files import choose_device, load_config, stated_settings
from cst_d2.engine.launch import launch
from cst_d2.planning.budget import Budget
from cst_d2.planning.description import describe_plan, warn_of_small_objects
from cst_d2.planning.models import apply_overrides, model_config
from cst_d2.planning.options import TrainOptions, stored_options
from cst_d2.planning.plan import plan_run
from cst_d2.planning.recording import record_start, require_same_options, stored_overrides
from cst_d2.planning.selection import Selection
from cst_d2.planning.start import Start, choose_start
from cst_d2.planning.timing import measure_speed
from cst_d2.report.trainer import train_and_report
from cst_d2.runs.folder import RunFolder
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.errors import UserError
from cst_d2.utils.locking import locked, visible

logger = logging.getLogger(__name__)
_MOST_UNTIMED_STEPS = 40  # a run this short is over before a measurement would pay
_DATASET_KEYS = {"labeled": "TRAIN_LABEL", "unlabeled": "TRAIN_UNLABEL", "val": "TEST"}


@dataclass(frozen=True)
class _Plan:
    """A run's config, with the method and the images that --minutes have left it."""

    cfg: CfgNode
    method: str
    selection: Selection
    seconds: float | None = None  # how long it is expected to take, if that was measured


def train_on_files(
    options: TrainOptions, out: Path, *, resume: bool = False, processes: int = 1, overrides: Sequence[Any] = ()
) -> None:
    """Starts or resumes a run of `cst-d2 train`, and trains it to its end.

    Args:
        options: The command's options.
        out: The run's folder.
        resume: Whether to go on with the run in `out`, if it holds one.
        processes: The number of GPUs, or of CPU processes.
        overrides: Config keys and their values in turn, which win over the planned ones.
    """
    options.check()
    if processes < 1:
        raise UserError(f"--num-gpus must be at least 1, not {processes}. Without a GPU, it trains on the CPU.")
    _check_overrides(overrides, length_is_given=options.minutes is not None and not resume)
    choose_device(processes, overrides)

    folder = RunFolder(out.resolve())
    is_resumed = resume and folder.request.exists()
    if is_resumed and folder.config.exists():
        folder.require_known_format()
        cfg = load_config(folder.config, overrides)
        require_same_options(options, folder)
        logger.info("The images and labels are those read at the start, as listed in %s.", folder.data)
        _train(cfg, folder, processes)
        return

    if not (options.labeled or is_resumed):
        nothing_to_resume = f"{out} holds no run of `cst-d2 train` to resume. " if resume else ""
        raise UserError(f"{nothing_to_resume}A new run needs --labeled.")
    with locked(out, "start"):
        _require_no_run(out)
        if not options.labeled:  # the run ended before its first step, and starts again as it did then
            options = options.filled_from(stored_options(folder))
            overrides = [*stored_overrides(folder), *overrides]
        start_run(options, out, processes, overrides)


def start_run(options: TrainOptions, out: Path, processes: int = 1, overrides: Sequence[Any] = ()) -> None:
    """Trains a new run in a folder that holds none. The arguments are those of `train_on_files`."""
    began = time.monotonic()
    folder = RunFolder(out.resolve())

    stated = stated_settings(overrides)
    start = choose_start(options, stated)
    apply_overrides(model_config(start.model, start.preset), overrides)  # a typo stops before any data is read
    options = start.with_earlier_validation(replace(options, seed=options.seed or 0))
    settings = {"SEED": options.seed} | start.settings | stated
    if start.weights:
        settings["MODEL.WEIGHTS"] = start.weights

    selection = options.select([str(settings.get("MODEL.WEIGHTS", ""))])
    selection = start.in_earlier_class_order(selection)

    plan = _make_plan(options, start, selection, processes, as_pairs(settings), began)
    description = describe_plan(plan.cfg, plan.selection, plan.seconds)
    logger.info("Model %s, method %s, preset %s:\n%s\n", start.model, plan.method, start.preset, description)
    warn_of_small_objects(plan.cfg, plan.selection)

    options = replace(options, method=plan.method, model=start.model, preset=start.preset)
    model = plan.cfg.MODEL
    record_start(folder, options, overrides, plan.selection, masks=model.MASK_ON, weights=model.WEIGHTS)
    _train(plan.cfg, folder, processes)


def _check_overrides(overrides: Sequence[Any], *, length_is_given: bool) -> None:
    """Refuses the config keys that the options of `cst-d2 train` decide."""
    for key in overrides[::2]:
        if key.startswith(("DATASETS.", "OUTPUT_DIR")):
            raise UserError(f"{key} cannot be set here: --labeled, --unlabeled, --val and --out decide it.")
        if key == "SOLVER.EPOCHS":
            raise UserError("SOLVER.EPOCHS is for train_net.py. Here, give the length in steps, as SOLVER.MAX_ITER.")
        if key == "SOLVER.MAX_ITER" and length_is_given:
            raise UserError("--minutes and SOLVER.MAX_ITER both give the length of the run. Keep one.")


def _require_no_run(out: Path) -> None:
    """Refuses a folder that holds anything but what a start which failed before its first step has left."""
    folder = RunFolder(out)
    names = visible(out)
    is_failed_start = names == {folder.data.name} and (folder.request.exists() or not visible(folder.data))
    if names and not is_failed_start:
        advice = "Go on with --resume, or choose" if folder.request.exists() else "Choose"
        raise UserError(f"{out} is not empty. {advice} another --out.")


def _make_plan(
    options: TrainOptions, start: Start, selection: Selection, processes: int, overrides: Sequence[Any], began: float
) -> _Plan:
    """Chooses the method, plans the config, and fits both to --minutes, which count from the time `began`."""
    has_unlabeled = bool(selection.unlabeled.samples)
    method = options.method or ("cst" if has_unlabeled else "supervised")
    if method != "supervised" and not has_unlabeled:
        raise UserError(f"--method {method} needs unlabelled images: give --unlabeled or --labeled-count.")
    cfg = plan_run(selection, start.preset, method, processes, overrides, start.model)
    if options.minutes is None and cfg.SOLVER.MAX_ITER <= _MOST_UNTIMED_STEPS:
        return _Plan(cfg, method, selection)

    speed = measure_speed(cfg, selection, processes)
    if options.minutes is not None:
        spent_seconds = time.monotonic() - began
        budget = Budget(60 * options.minutes - spent_seconds, speed, processes, overrides)
        if not options.method and method == "cst" and budget.is_too_short_for_unlabeled(cfg, selection):
            method = "supervised"
            cfg = plan_run(selection, start.preset, method, processes, overrides, start.model)
        selection = budget.thin_validation(cfg, selection)
        budget.fit_schedule(cfg, selection)
    seconds = speed.run_seconds(cfg, len(selection.val.samples), processes)
    return _Plan(cfg, method, selection, seconds)


def _train(cfg: CfgNode, folder: RunFolder, processes: int) -> None:
    """Trains on the image lists in a run's folder. The paths are set anew each time, so that it can be moved."""
    cfg.OUTPUT_DIR = str(folder.path)
    for role, key in _DATASET_KEYS.items():
        image_list = folder.image_list(role)
        cfg.DATASETS[key] = (str(image_list),) if image_list.exists() else ()
    launch(partial(train_and_report, cfg, resume=True), cfg.MODEL.DEVICE, processes)
