"""`cst-d2 train`: from a user's files to a run that train_net.py could have made."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from cst_d2.config.files import choose_device, load_config
from cst_d2.config.models import MODELS, PRESET_NAMES
from cst_d2.engine.jobs import train
from cst_d2.engine.launch import launch
from cst_d2.planning.budget import as_duration, fit_to_budget, too_short_for_unlabeled
from cst_d2.planning.models import apply_overrides, model_config
from cst_d2.planning.plan import METHODS, describe_plan, is_dense, plan_run, small_object_side
from cst_d2.planning.request import Request, record_start, require_same_request
from cst_d2.planning.selection import Selection
from cst_d2.planning.start import choose_start
from cst_d2.planning.timing import Speed, measure_speed
from cst_d2.runs.folder import RunFolder
from cst_d2.tiling.cutting import as_trained
from cst_d2.tiling.geometry import windows
from cst_d2.tiling.sizes import labeled_sides
from cst_d2.utils.dotted import as_pairs
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json
from cst_d2.utils.locking import locked, visible

logger = logging.getLogger(__name__)
_UNTIMED_STEPS = 40  # a run this short is over before a measurement would pay
_DATASET_KEYS = {"labeled": "TRAIN_LABEL", "unlabeled": "TRAIN_UNLABEL", "val": "TEST"}


def train_on_files(
    request: Request, out: Path, *, resume: bool = False, processes: int = 1, overrides: Sequence[Any] = ()
) -> None:
    for option, known in {"method": [*METHODS], "preset": PRESET_NAMES, "model": [*MODELS]}.items():
        if getattr(request, option) not in (None, *known):
            raise UserError(f"The {option} must be one of {', '.join(known)}, not {getattr(request, option)!r}.")
    if request.minutes is not None and not 0 < request.minutes < 1e6:
        raise UserError(f"--minutes must be above 0 and below a million, not {request.minutes:g}.")
    if request.minutes is not None and "SOLVER.MAX_ITER" in overrides[::2] and not resume:
        raise UserError("--minutes and SOLVER.MAX_ITER both give the length of the run. Keep one.")
    choose_device(processes, overrides)
    if own := [key for key in overrides[::2] if key.startswith(("DATASETS.", "OUTPUT_DIR"))]:
        raise UserError(f"{own[0]} cannot be set here: --labeled, --unlabeled, --val and --out decide it.")
    if "SOLVER.EPOCHS" in overrides[::2]:
        raise UserError("SOLVER.EPOCHS is for train_net.py. Here, give the length in steps, as SOLVER.MAX_ITER.")
    folder = RunFolder(out.resolve())
    if resume and folder.config.exists() and folder.request.exists():
        folder.require_known_format()
        cfg = load_config(folder.config, overrides)
        require_same_request(request, folder)
        logger.info("The images and labels are those read at the start, as listed in %s.", folder.data)
        _launch(cfg, folder, processes)
        return
    if not (request.labeled or (resume and folder.request.exists())):
        nothing = f"{out} holds no run of `cst-d2 train` to resume. " if resume else ""
        raise UserError(f"{nothing}A new run needs --labeled.")
    with locked(out, "start"):
        failed_start = visible(out) == {folder.data.name} and (folder.request.exists() or not visible(folder.data))
        if visible(out) and not failed_start:
            hint = "Go on with --resume, or choose" if folder.request.exists() else "Choose"
            raise UserError(f"{out} is not empty. {hint} another --out.")
        if resume and not request.labeled and (first := load_json(folder.request)):  # it ended before its first step
            earlier = [each for pair in zip(first["settings"], first.get("values", ()), strict=False) for each in pair]
            request, overrides = request.filled_from(first), [*earlier, *overrides]
        start_run(request, out, processes, overrides)


def _launch(cfg: CfgNode, folder: RunFolder, processes: int) -> None:
    cfg.OUTPUT_DIR = str(folder.path)  # the paths are set anew each time, so that a run's folder can be moved
    for role, key in _DATASET_KEYS.items():
        cfg.DATASETS[key] = tuple(map(str, folder.data.glob(f"{role}.json")))
    launch(partial(train, cfg, resume=True), cfg.MODEL.DEVICE, processes)


def _speed(cfg: CfgNode, selection: Selection) -> Speed:
    """On a usual labelled image or tile. A validation image costs as much as all its tiles."""
    samples, val = as_trained(cfg, selection.labeled.samples), selection.val.samples
    by_objects = sorted((each for each in samples if each.objects), key=lambda sample: len(sample.objects))
    speed = measure_speed(cfg, by_objects[len(by_objects) // 2])
    sides = zip(val, labeled_sides(cfg, val), strict=True)
    tiles = max(1, sum(len(windows(each.width, each.height, side)) for each, side in sides)) / max(1, len(val))
    return replace(speed, **{key: tiles * getattr(speed, key) for key in ("encode_test", "detect", "test_megabytes")})


def start_run(request: Request, out: Path, processes: int = 1, overrides: Sequence[Any] = ()) -> None:
    """Select the images, plan the settings and train. The caller has made sure that `out` holds no run."""
    folder = RunFolder(out.resolve())
    request = replace(request, seed=request.seed or 0, empty_is_background=bool(request.empty_is_background))
    began, given = time.monotonic(), dict(zip(overrides[::2], overrides[1::2], strict=False))
    start = choose_start(request, given)
    request = start.continued(request)
    apply_overrides(model_config(start.model, start.preset), overrides)  # a typo stops before any data is read
    given = (
        {"SEED": request.seed} | start.settings | given | ({"MODEL.WEIGHTS": start.weights} if start.weights else {})
    )
    selection = start.ordered(request.select([str(given.get("MODEL.WEIGHTS", ""))]))
    method = request.method or ("cst" if selection.unlabeled.samples else "supervised")
    if method != "supervised" and not selection.unlabeled.samples:
        raise UserError(f"--method {method} needs unlabelled images: give --unlabeled or --labeled-count.")
    cfg = plan_run(selection, start.preset, method, processes, as_pairs(given), start.model)

    duration = "a few steps"
    if request.minutes is not None or cfg.SOLVER.MAX_ITER > _UNTIMED_STEPS:
        speed = _speed(cfg, selection)
        if request.minutes is not None:
            seconds = 60 * request.minutes - (time.monotonic() - began)
            budget = speed, seconds, processes, as_pairs(given)
            if not request.method and method == "cst" and too_short_for_unlabeled(cfg, selection, *budget):
                method = "supervised"
                cfg = plan_run(selection, start.preset, method, processes, as_pairs(given), start.model)
            selection = fit_to_budget(cfg, selection, *budget)
        duration = as_duration(speed.seconds(cfg, len(selection.val.samples), processes)) + " on this machine"
    plan = describe_plan(cfg, selection, duration)
    logger.info("Model %s, method %s, preset %s:\n%s\n", start.model, method, start.preset, plan)
    finest = (cfg.MODEL.DENSE if is_dense(cfg) else cfg.MODEL.RPN).IN_FEATURES[0]  # p2 has the stride 4
    if (side := small_object_side(cfg, selection)) < 1.5 * 2 ** int(finest[-1]):
        logger.warning(
            "At this image size a tenth of the objects measure %.1f pixels or less, too few to be found. "
            "Choose a larger --preset, or raise INPUT.MAX_SIZE_TEST.",
            side,
        )

    settled = replace(request, method=method, model=start.model, preset=start.preset)
    record_start(folder, settled, overrides, selection, masks=cfg.MODEL.MASK_ON, weights=cfg.MODEL.WEIGHTS)
    _launch(cfg, folder, processes)
