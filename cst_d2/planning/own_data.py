"""`cst-d2 train`: from a user's files to a run that train_net.py could have made."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from cst_d2.checkpoint.weight_files import read_weights
from cst_d2.config.files import load_config, override_config
from cst_d2.data.snapshot import write_coco
from cst_d2.engine.jobs import train
from cst_d2.engine.launch import launch
from cst_d2.planning.models import DENSE, FULL_SIZE, model_config
from cst_d2.planning.plan import PRESETS, default_preset, describe_plan, plan_run, small_object_side
from cst_d2.planning.request import DEFAULT_MODEL, Request, first_request, require_same_request
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import write_json
from cst_d2.utils.locking import locked, visible
from cst_d2.utils.resources import CONFIGS
from cst_d2.utils.run_folder import RunFolder

logger = logging.getLogger(__name__)
_DATASET_KEYS = {"labeled": "TRAIN_LABEL", "unlabeled": "TRAIN_UNLABEL", "val": "TEST"}


def train_on_files(
    request: Request, out: Path, *, resume: bool = False, processes: int = 1, overrides: Sequence[Any] = ()
) -> None:
    override_config(model_config(request.model or DEFAULT_MODEL, "small"), overrides)  # a typo stops at once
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
    with locked(out, "start"):
        failed_start = visible(out) == {folder.data.name} and (folder.request.exists() or not visible(folder.data))
        if visible(out) and not failed_start:
            hint = "Go on with --resume, or choose" if folder.request.exists() else "Choose"
            raise UserError(f"{out} is not empty. {hint} another --out.")
        start_run(request, out, processes, overrides)


def _launch(cfg: CfgNode, folder: RunFolder, processes: int) -> None:
    cfg.OUTPUT_DIR = str(folder.path)  # the paths are set anew each time, so that a run's folder can be moved
    for role, key in _DATASET_KEYS.items():
        cfg.DATASETS[key] = tuple(map(str, folder.data.glob(f"{role}.json")))
    launch(partial(train, cfg, resume=True), cfg.MODEL.DEVICE, processes)


def start_run(request: Request, out: Path, processes: int = 1, overrides: Sequence[Any] = ()) -> None:
    """Select the images, plan the settings and train. The caller has made sure that `out` holds no run."""
    folder = RunFolder(out.resolve())
    init, model, preset = request.init, request.model, request.preset
    if init:
        earlier = RunFolder(Path(init) if Path(init).is_dir() else Path(init).parent)
        if earlier.request.exists():
            model, preset = model or first_request(earlier)["model"], preset or first_request(earlier)["preset"]
        init = str(earlier.result_checkpoint("best")) if Path(init).is_dir() else init
    model = model or DEFAULT_MODEL
    preset = preset or ("paper" if model in FULL_SIZE else _fitting_preset(init))
    start = ["SEED", request.seed, *overrides, *(["MODEL.WEIGHTS", init] if init else [])]

    selection = request.select()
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

    folder.data.mkdir(parents=True, exist_ok=True)
    settled = replace(request, method=method, model=model, preset=preset)
    write_json(folder.request, settled.as_json() | {"settings": overrides[::2]})
    for role in _DATASET_KEYS:
        file, dataset = folder.data / f"{role}.json", getattr(selection, role)
        file.unlink(missing_ok=True)
        if dataset.samples:
            write_coco(dataset, file, masks=cfg.MODEL.MASK_ON, checksums=True)
    _launch(cfg, folder, processes)


def _fitting_preset(init: str | None) -> str:
    """The one whose neck is as wide as that of the starting detector; otherwise the one that suits the device."""
    neck = read_weights(init).networks[0].get("backbone.fpn_lateral2.weight") if init else None
    for name in PRESETS:
        if neck is not None and len(neck) == load_config(CONFIGS / "custom" / f"{name}.yaml").MODEL.FPN.OUT_CHANNELS:
            return name
    return default_preset()
