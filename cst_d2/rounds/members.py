"""One member of the ensemble: its config for a round, and its training."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from cst_d2.config.files import choose_device, load_config, override_config, read_config_file
from cst_d2.config.schedule import epochs_to_steps
from cst_d2.datasets.snapshot import write_coco
from cst_d2.engine.jobs import train
from cst_d2.engine.launch import launch
from cst_d2.inference.limits import make_room
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.cost import gflops, trainable_parameters
from cst_d2.planning.plan import METHODS, plan_run
from cst_d2.planning.selection import Selection
from cst_d2.rounds.settings import Settings
from cst_d2.runs.changes import MACHINE
from cst_d2.runs.folder import RunFolder
from cst_d2.structures.dataset import Dataset
from cst_d2.utils.digests import file_digest
from cst_d2.utils.dotted import as_pairs, flatten
from cst_d2.utils.errors import UserError

_REPLACED = ("DATASETS.", "OUTPUT_DIR")


@dataclass(frozen=True)
class MemberPlan:
    name: str
    settings: Settings
    selection: Selection
    processes: int

    def _overrides(self, tuning: bool) -> dict[str, Any]:
        member, tune = self.settings.members[self.name], self.settings.fine_tune
        given = (
            {"SEED": self.settings.seed} | self.settings.settings | member.settings | (tune.settings if tuning else {})
        )
        if fixed := [key for key in given if key.startswith(_REPLACED + ("SOLVER.EPOCHS",) * (not member.config))]:
            raise UserError(f"{fixed[0]} cannot be set for the member {self.name}.")
        return given

    def config(self, *, tuning: bool) -> CfgNode:
        """For round 0, or with `tuning` for the later rounds, whose schedule is FINE_TUNE.LENGTH times as long."""
        member, tune = self.settings.members[self.name], self.settings.fine_tune
        if not tuning:
            return self._config(self._overrides(False))
        first = self.config(tuning=False)
        solver = first.SOLVER
        shorter: dict[str, Any] = {
            "SOLVER.MAX_ITER": math.ceil(solver.MAX_ITER * tune.length),
            "SEMISUPNET.BURN_UP_STEP": int(first.SEMISUPNET.BURN_UP_STEP * tune.length),
            "DATALOADER.LABELED_SHARE": tune.labeled_share,
        }
        if member.config:  # its learning rate steps are stated, not planned from the length
            for key, cuts in (("STEPS", solver.STEPS), ("EPOCH_STEPS", solver.EPOCH_STEPS)):
                shorter[f"SOLVER.{key}"] = tuple(sorted({int(cut * tune.length) for cut in cuts} - {0}))
            shorter["SOLVER.EPOCHS"] = math.ceil(solver.EPOCHS * tune.length)
        planned: dict[str, Any] = {}
        if first.INPUT.CACHE.MEGABYTES and not member.config:
            planned["INPUT.CACHE.VIEWS_PER_STEP"] = self._views_per_step(first, shorter["SOLVER.MAX_ITER"])
        return self._config(planned | self._overrides(True) | shorter | tune.settings)

    def _views_per_step(self, first: CfgNode, steps: int) -> float:
        """Enough to encode an epoch of the labelled and model-labelled images, but no more than a batch's worth."""
        labeled, pool = len(self.selection.labeled.samples), len(self.selection.unlabeled.samples)
        epoch = labeled + pool / (1 - self.settings.fine_tune.labeled_share)
        return max(first.INPUT.CACHE.VIEWS_PER_STEP, min(round(epoch / steps, 3), first.SOLVER.IMG_PER_BATCH_LABEL))

    def _config(self, overrides: dict[str, Any]) -> CfgNode:
        member, labeled = self.settings.members[self.name], self.selection.labeled
        if not member.config:
            pairs = as_pairs({"SEMISUPNET.CONTROL": False} | overrides)  # the ensemble takes the teachers alone
            return plan_run(self.selection, member.preset, member.method, self.processes, pairs, member.model)
        cfg = load_config(member.config)
        make_room(cfg, max(len(sample.objects) for sample in labeled.samples + self.selection.val.samples))
        cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS &= not self.settings.data.empty_is_background
        if member.method:
            override_config(cfg, as_pairs(overrides))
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
        epochs_to_steps(fitted := cfg.clone(), len(self.selection.labeled.samples))
        return fitted.SOLVER.MAX_ITER

    def inputs(self, *, tuning: bool) -> dict[str, Any]:
        """The settings that its stage depends on: those that the user gave. Planned ones follow the device count."""
        member, tune = self.settings.members[self.name], self.settings.fine_tune
        weights = Path(self.config(tuning=False).MODEL.WEIGHTS)
        asked = dict(flatten(read_config_file(Path(member.config)))) if member.config else {}
        asked |= self._overrides(tuning)
        return {
            "kind": [member.model, member.preset, member.method],
            "settings": {key: str(asked[key]) for key in asked if not key.startswith(MACHINE + _REPLACED)},
            "start": [tune.length, tune.labeled_share] if tuning else weights.is_file() and file_digest(weights),
        }

    def describe(self) -> dict[str, Any]:
        """Its method, parameters and GFLOPs, for the paper's Table I. Refuses settings that cannot be trained here."""
        cfg = self.config(tuning=False)
        choose_device(self.processes, as_pairs(self._overrides(False)), self.settings.members[self.name].config)
        detector, semi = build_detector(cfg, fast=False), cfg.SEMISUPNET
        if semi.UNSUP_LOSS_WEIGHT and self._steps(cfg) <= semi.BURN_UP_STEP:
            raise UserError(f"SEMISUPNET.BURN_UP_STEP of the member {self.name} fills its {self._steps(cfg)} steps.")
        if semi.UNSUP_LOSS_WEIGHT and not self.selection.unlabeled.samples:
            raise UserError(f"The member {self.name} self-trains, but there are no unlabelled images.")
        return {
            "name": self.name,
            "method": "supervised" if not semi.UNSUP_LOSS_WEIGHT else "cst" if semi.PAIRS > 1 else "ut",
            "masks": detector.has_masks,
            "parameters": trainable_parameters(detector),
            "gflops": round(gflops(detector), 2),
        }

    def train(self, out: Path, datasets: dict[str, Dataset | None], start: Path | None) -> None:
        """Train or resume in `out`. `datasets` are by their key in DATASETS; `start` is a checkpoint to fine-tune."""
        folder, tuning = RunFolder(out.resolve()), start is not None
        cfg = self.config(tuning=tuning)
        if folder.config.exists():  # as it was planned at its start
            free = {key: value for key, value in flatten(cfg) if key in MACHINE}
            cfg = load_config(folder.config, as_pairs(free))
        cfg.OUTPUT_DIR, cfg.DATASETS.CROSS_DATASET = str(folder.path), True
        cfg.TEST.RESULT = cfg.TEST.RESULT if datasets["TEST"] else "last"
        cfg.MODEL.WEIGHTS = str(start.resolve()) if start else cfg.MODEL.WEIGHTS
        folder.data.mkdir(exist_ok=True)
        for key, dataset in datasets.items():
            cfg.DATASETS[key] = ()
            if dataset and dataset.samples:
                write_coco(dataset, file := folder.data / f"{key.lower()}.json", masks=cfg.MODEL.MASK_ON)
                cfg.DATASETS[key] = (str(file),)
        launch(partial(train, cfg, resume=True), cfg.MODEL.DEVICE, self.processes)
