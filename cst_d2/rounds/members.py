"""One member of the ensemble: its config for a round, and its training."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from cst_d2.config.files import choose_device, load_config, override_config, read_config_file
from cst_d2.config.recipe import uses_cached_views
from cst_d2.config.schedule import epochs_to_steps
from cst_d2.datasets.snapshot import write_coco
from cst_d2.engine.launch import launch
from cst_d2.inference.limits import make_room
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.cost import gflops, trainable_parameters
from cst_d2.planning.plan import METHODS, plan_run
from cst_d2.planning.selection import Selection
from cst_d2.report.trainer import train_and_report
from cst_d2.rounds.settings import Member, Settings
from cst_d2.runs.changes import MACHINE
from cst_d2.runs.folder import RunFolder
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.digests import file_digest
from cst_d2.utils.dotted import as_pairs, flatten
from cst_d2.utils.errors import UserError

_SET_BY_ROUNDS = ("DATASETS.", "OUTPUT_DIR")  # the starts of keys that a user cannot set for a member


@dataclass(frozen=True)
class MemberPlan:
    """How one member is trained. Where a method takes `tuning`, that chooses the later rounds over round 0.

    Attributes:
        name: The member's name.
        settings: The config of the rounds.
        selection: The labelled, unlabelled and validation images.
        processes: The number of processes that train it.
    """

    name: str
    settings: Settings
    selection: Selection
    processes: int

    @property
    def _member(self) -> Member:
        return self.settings.members[self.name]

    def config(self, *, tuning: bool) -> CfgNode:
        """Returns the member's config. That of the later rounds is FINE_TUNE.LENGTH times as long as round 0's."""
        first_round = self._build_config(self._stated_settings(tuning=False))
        if not tuning:
            return first_round
        schedule = self._fine_tuning_schedule(first_round)
        planned: dict[str, Any] = {}
        if uses_cached_views(first_round) and not self._member.config:
            planned["INPUT.CACHE.VIEWS_PER_STEP"] = self._views_per_step(first_round, schedule["SOLVER.MAX_ITER"])
        stated = self._stated_settings(tuning=True)
        return self._build_config(planned | stated | schedule | self.settings.fine_tune.settings)

    def inputs(self, *, tuning: bool) -> dict[str, Any]:
        """Returns the settings that the member's stage depends on.

        These are the ones that the user stated. Planned ones follow the devices, which may change without a retraining.
        """
        member = self._member
        fine_tune = self.settings.fine_tune
        stated = dict(flatten(read_config_file(Path(member.config)))) if member.config else {}
        stated |= self._stated_settings(tuning=tuning)
        start: Any = [fine_tune.length, fine_tune.labeled_share]
        if not tuning:
            weights = Path(self.config(tuning=False).MODEL.WEIGHTS)
            start = weights.is_file() and file_digest(weights)
        return {
            "kind": [member.model, member.preset, member.method],
            "settings": {
                key: str(value) for key, value in stated.items() if not key.startswith(MACHINE + _SET_BY_ROUNDS)
            },
            "start": start,
        }

    def describe(self) -> dict[str, Any]:
        """Returns the member's `name`, `method`, `masks`, `parameters` and `gflops`, for the egg paper's Table I.

        Raises:
            UserError: If the member cannot be trained with these settings, images and devices.
        """
        cfg = self.config(tuning=False)
        choose_device(self.processes, as_pairs(self._stated_settings(tuning=False)), self._member.config)
        method = "supervised"
        if cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT:
            method = "cst" if cfg.SEMISUPNET.PAIRS > 1 else "ut"
            steps = self._steps(cfg)
            if steps <= cfg.SEMISUPNET.BURN_UP_STEP:
                raise UserError(f"SEMISUPNET.BURN_UP_STEP of the member {self.name} fills its {steps} steps.")
            if not self.selection.unlabeled.samples:
                raise UserError(f"The member {self.name} self-trains, but there are no unlabelled images.")
        detector = build_detector(cfg, fast=False)
        return {
            "name": self.name,
            "method": method,
            "masks": detector.has_masks,
            "parameters": trainable_parameters(detector),
            "gflops": round(gflops(detector), 2),
        }

    def train(self, out: Path, datasets: dict[str, Dataset | None], start: Path | None) -> None:
        """Trains the member for one round, or resumes that training.

        Args:
            out: The folder of the run.
            datasets: The data sets, by their key in DATASETS.
            start: The checkpoint to fine-tune, or None in round 0.
        """
        folder = RunFolder(out.resolve())
        cfg = self.config(tuning=start is not None)
        if folder.config.exists():  # it goes on as it was planned at its start, but on today's devices
            machine_settings = {key: value for key, value in flatten(cfg) if key in MACHINE}
            cfg = load_config(folder.config, as_pairs(machine_settings))
        cfg.OUTPUT_DIR = str(folder.path)
        cfg.DATASETS.CROSS_DATASET = True
        if not datasets["TEST"]:
            cfg.TEST.RESULT = "last"
        if start:
            cfg.MODEL.WEIGHTS = str(start.resolve())

        folder.data.mkdir(exist_ok=True)
        for key, dataset in datasets.items():
            cfg.DATASETS[key] = ()
            if dataset and dataset.samples:
                label_file = folder.data / f"{key.lower()}.json"
                write_coco(dataset, label_file, masks=cfg.MODEL.MASK_ON)
                cfg.DATASETS[key] = (str(label_file),)
        launch(partial(train_and_report, cfg, resume=True), cfg.MODEL.DEVICE, self.processes)

    def _stated_settings(self, *, tuning: bool) -> dict[str, Any]:
        """Returns the config keys that the user has set for this member, the more specific over the more general."""
        stated = {"SEED": self.settings.seed} | self.settings.settings | self._member.settings
        if tuning:
            stated |= self.settings.fine_tune.settings
        refused = _SET_BY_ROUNDS if self._member.config else (*_SET_BY_ROUNDS, "SOLVER.EPOCHS")
        for key in stated:
            if key.startswith(refused):
                raise UserError(f"{key} cannot be set for the member {self.name}.")
        return stated

    def _fine_tuning_schedule(self, first_round: CfgNode) -> dict[str, Any]:
        """Returns the settings that shorten round 0's schedule for the later rounds."""
        length = self.settings.fine_tune.length
        solver = first_round.SOLVER
        schedule: dict[str, Any] = {
            "SOLVER.MAX_ITER": math.ceil(solver.MAX_ITER * length),
            "SEMISUPNET.BURN_UP_STEP": int(first_round.SEMISUPNET.BURN_UP_STEP * length),
            "DATALOADER.LABELED_SHARE": self.settings.fine_tune.labeled_share,
        }
        if self._member.config:  # its cuts of the learning rate are stated, not planned from the length
            for key in ("STEPS", "EPOCH_STEPS"):
                cuts = {int(cut * length) for cut in solver[key]} - {0}
                schedule[f"SOLVER.{key}"] = tuple(sorted(cuts))
            schedule["SOLVER.EPOCHS"] = math.ceil(solver.EPOCHS * length)
        return schedule

    def _views_per_step(self, first_round: CfgNode, steps: int) -> float:
        """Returns a rate that encodes an epoch of labelled and model-labelled images, but at most a batch a step."""
        pool_share = 1 - self.settings.fine_tune.labeled_share
        epoch_images = len(self.selection.labeled.samples) + len(self.selection.unlabeled.samples) / pool_share
        needed = min(round(epoch_images / steps, 3), first_round.SOLVER.IMG_PER_BATCH_LABEL)
        return max(first_round.INPUT.CACHE.VIEWS_PER_STEP, needed)

    def _build_config(self, overrides: dict[str, Any]) -> CfgNode:
        """Returns a config that is planned as `cst-d2 train` does, or else read from the member's CONFIG."""
        member = self._member
        labeled = self.selection.labeled
        if not member.config:
            pairs = as_pairs({"SEMISUPNET.CONTROL": False} | overrides)  # the ensemble takes the teachers alone
            return plan_run(self.selection, member.preset, member.method, self.processes, pairs, member.model)

        cfg = load_config(member.config)
        most_objects = max(len(sample.objects) for sample in labeled.samples + self.selection.val.samples)
        make_room(cfg, most_objects)
        if self.settings.data.empty_is_background:
            cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS = False
        if member.method:
            override_config(cfg, as_pairs(overrides))  # the burn-in follows the length, which they may change
            cycle = {
                "SEMISUPNET.PAIRS": 2,
                "SEMISUPNET.DCR.ENABLED": True,
                "SEMISUPNET.UNSUP_LOSS_WEIGHT": cfg.SEMISUPNET.UNSUP_LOSS_WEIGHT or 1.0,
                "SEMISUPNET.BURN_UP_STEP": min(cfg.SEMISUPNET.BURN_UP_STEP, self._steps(cfg) // 3),
            }
            overrides = cycle | METHODS[member.method] | overrides
        override_config(cfg, as_pairs(overrides))
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(labeled.classes)
        return cfg

    def _steps(self, cfg: CfgNode) -> int:
        """Returns the number of steps of a config, which may state its length in epochs."""
        in_steps = cfg.clone()
        epochs_to_steps(in_steps, len(self.selection.labeled.samples))
        return in_steps.SOLVER.MAX_ITER
