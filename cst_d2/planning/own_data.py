"""`cst-d2 train`: from a user's files to a run that train_net.py could have made."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from cst_d2.checkpoint.weight_files import read_weights
from cst_d2.config.files import choose_device, load_config, override_config
from cst_d2.engine.jobs import train
from cst_d2.engine.launch import launch
from cst_d2.planning.models import DENSE, FULL_SIZE, HEADS, model_config
from cst_d2.planning.plan import METHODS, PRESETS, default_preset, describe_plan, plan_run, small_object_side
from cst_d2.planning.request import DEFAULT_MODEL, Request, first_request, record_start, require_same_request
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json
from cst_d2.utils.locking import locked, visible
from cst_d2.utils.resources import CONFIGS
from cst_d2.utils.run_folder import RunFolder

logger = logging.getLogger(__name__)
_DATASET_KEYS = {"labeled": "TRAIN_LABEL", "unlabeled": "TRAIN_UNLABEL", "val": "TEST"}


def train_on_files(
    request: Request, out: Path, *, resume: bool = False, processes: int = 1, overrides: Sequence[Any] = ()
) -> None:
    for option, known in {"method": [*METHODS], "preset": [*PRESETS], "model": [*HEADS, *FULL_SIZE]}.items():
        if getattr(request, option) not in (None, *known):
            raise UserError(f"The {option} must be one of {', '.join(known)}, not {getattr(request, option)!r}.")
    override_config(model_config(request.model or DEFAULT_MODEL, "small"), overrides)  # a typo stops at once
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


def start_run(request: Request, out: Path, processes: int = 1, overrides: Sequence[Any] = ()) -> None:
    """Select the images, plan the settings and train. The caller has made sure that `out` holds no run."""
    folder = RunFolder(out.resolve())
    request = replace(request, seed=request.seed or 0, empty_is_background=bool(request.empty_is_background))
    init, model, preset = str(request.init or ""), request.model, request.preset
    if init:
        earlier = RunFolder(Path(init) if Path(init).is_dir() else Path(init).resolve().parent)
        if earlier.request.exists():
            model, preset = model or first_request(earlier)["model"], preset or first_request(earlier)["preset"]
        elif not earlier.split.exists():
            logger.warning("%s lies in no run's folder, so images that it was trained on may be held out.", init)
        init = str(earlier.result_checkpoint("best")) if Path(init).is_dir() else init
    model = model or DEFAULT_MODEL
    preset = preset or ("paper" if model in FULL_SIZE else _fitting_preset(init))
    start: list[Any] = ["SEED", request.seed, *overrides, *(["MODEL.WEIGHTS", init] if init else [])]

    selection = request.select([dict(zip(start[::2], start[1::2], strict=True)).get("MODEL.WEIGHTS", "")])
    method = request.method or ("cst" if selection.unlabeled.samples else "supervised")
    if method != "supervised" and not selection.unlabeled.samples:
        raise UserError(f"--method {method} needs unlabelled images: give --unlabeled or --labeled-count.")
    cfg = plan_run(selection, preset, method, processes, start, model)
    logger.info("Model %s, method %s, preset %s:\n%s\n", model, method, preset, describe_plan(cfg, selection))
    finest = (cfg.MODEL.DENSE if cfg.MODEL.DETECTOR in DENSE else cfg.MODEL.RPN).IN_FEATURES[0]  # p2 has the stride 4
    if (side := small_object_side(cfg, selection)) < 1.5 * 2 ** int(finest[-1]):
        logger.warning(
            "At this image size a tenth of the objects measure %.1f pixels or less, too few to be found. "
            "Choose a larger --preset, or raise INPUT.MAX_SIZE_TEST.",
            side,
        )

    settled = replace(request, method=method, model=model, preset=preset)
    record_start(folder, settled, overrides, selection, masks=cfg.MODEL.MASK_ON, weights=cfg.MODEL.WEIGHTS)
    _launch(cfg, folder, processes)


def _fitting_preset(init: str | None) -> str:
    """The one whose neck is as wide as that of the starting detector; otherwise the one that suits the device."""
    neck = read_weights(init).networks[0].get("backbone.fpn_lateral2.weight") if init else None
    for name in PRESETS:
        if neck is not None and len(neck) == load_config(CONFIGS / "custom" / f"{name}.yaml").MODEL.FPN.OUT_CHANNELS:
            return name
    return default_preset()
