"""`cst-d2 rounds`: in each round, every member is trained and predicts, and the predictions are fused."""

import logging
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from cst_d2.datasets.listing import Listing
from cst_d2.datasets.snapshot import write_coco
from cst_d2.ensemble.joining import place
from cst_d2.ensemble.prediction_files import read_predictions, write_predictions
from cst_d2.evaluation.scores import format_results
from cst_d2.inference.run import load_member
from cst_d2.pseudo_masks.corners import Corners
from cst_d2.pseudo_masks.segmenters import Sam2
from cst_d2.report import write_report
from cst_d2.rounds.analysis import ByMember, against_threshold, fuse_all, score_round
from cst_d2.rounds.data import fingerprint, model_labeled, read_images, with_masks
from cst_d2.rounds.members import MemberPlan
from cst_d2.rounds.settings import Settings
from cst_d2.rounds.stages import Stages
from cst_d2.runs.folder import FORMAT_VERSION, FUSED, RunFolder, read_rounds
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.console import logging_to_file
from cst_d2.utils.digests import file_digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json
from cst_d2.utils.locking import locked, visible

logger = logging.getLogger(__name__)


def run_rounds(settings: Settings, out: Path, processes: int = 1) -> None:
    folder = RunFolder(out)
    with locked(out, "training"):
        if not read_rounds(folder) and visible(out):
            raise UserError(f"{out} is not empty, and was not made by `cst-d2 rounds`. Choose another --out.")
        pipeline = _Pipeline(settings, folder, processes)
        pipeline.write_summary()  # without the rounds of an earlier start, whose stages may be out of date
        with logging_to_file(folder.log):
            pipeline.run()
            logger.info("Round %d is the result. The report: %s", pipeline.result, folder.report)


class _Pipeline:
    def __init__(self, settings: Settings, folder: RunFolder, processes: int) -> None:
        """Reads and checks everything, and writes nothing."""
        self._settings, self._folder, self._ensemble = settings, folder, settings.ensemble()
        self._images = read_images(settings, folder.data / "val.json")
        self._plans = {name: MemberPlan(name, settings, self._images, processes) for name in settings.members}
        self._members = {name: plan.describe() for name, plan in self._plans.items()}
        for plan in self._plans.values():
            plan.config(tuning=True)
        self._stages = Stages(folder.path)
        self._rounds: list[dict[str, Any]] = []
        self._checkpoints: dict[str, Path] = {}  # of the last round that was trained

    def run(self) -> None:
        images, tune = self._images, self._settings.fine_tune
        self._folder.data.mkdir(exist_ok=True)
        write_coco(images.val, self._folder.data / "val.json")
        labeled, pseudo = self._with_masks("masks/labeled", images.labeled), None
        val: Dataset | None = images.val
        for number in range(self._settings.rounds + 1):
            if number == 1 and tune.with_validation:
                added, val = self._with_masks("masks/val", images.val), None
                labeled = replace(labeled, samples=labeled.samples + added.samples)
            if pseudo:
                pseudo = self._with_masks(f"round{number - 1}/masks", pseudo)
            parts = {"val": val, "unlabeled": images.unlabeled}
            shown = {part: Listing.of(dataset) for part, dataset in parts.items() if dataset and dataset.samples}
            for name in self._plans:
                self._train(number, name, labeled, pseudo, val)
                self._predict(number, name, shown)
            pseudo = self._fuse(number, shown)
            self.write_summary()
            write_report([self._folder.path])
        self._stages.shelve_others()

    def _with_masks(self, stage: str, dataset: Dataset) -> Dataset:
        if not any(member["masks"] for member in self._members.values()):
            return dataset
        return with_masks(self._stages, stage, dataset, self._settings.mask_model)

    def _train(self, number: int, name: str, labeled: Dataset, pseudo: Dataset | None, val: Dataset | None) -> None:
        plan, member, start = self._plans[name], self._members[name], self._checkpoints.get(name)
        unlabeled = self._images.unlabeled if member["method"] != "supervised" else None
        datasets = {"TRAIN_LABEL": labeled, "MODEL_LABELED": pseudo, "TRAIN_UNLABEL": unlabeled, "TEST": val}
        seen = {key: fingerprint(dataset, masks=member["masks"]) for key, dataset in datasets.items()}
        inputs = [plan.inputs(tuning=number > 0), seen, start and file_digest(start)]
        out = self._stages.run(f"round{number}/{name}", inputs, partial(plan.train, datasets=datasets, start=start))
        self._checkpoints[name] = RunFolder(out).result_checkpoint(plan.config(tuning=number > 0).TEST.RESULT)

    def _predict(self, number: int, name: str, shown: dict[str, Listing]) -> None:
        """Write the member's boxes for each image set in `shown`, whose keys are "val" and "unlabeled"."""

        def work(out: Path) -> None:
            run = load_member(self._folder.member(number, name))
            for part, listing in shown.items():
                write_predictions(out / f"{part}.json", "labels", listing, run.detect_all(listing.dataset.samples))

        images = {part: fingerprint(listing.dataset) for part, listing in shown.items()}
        made_by = [file_digest(self._checkpoints[name]), self._plans[name].inputs(tuning=number > 0)]
        self._stages.run(f"round{number}/predictions/{name}", [made_by, images], work)

    def _fuse(self, number: int, shown: dict[str, Listing]) -> Dataset | None:
        """Score the round, and return the images that its ensemble labelled."""
        predicted = self._folder.member(number, "predictions")
        earlier = self._rounds[-1]["threshold"] if "val" not in shown else None

        def found(part: str) -> ByMember:
            return {name: _read(predicted / name / f"{part}.json", shown[part]) for name in self._plans}

        def work(out: Path) -> None:
            record: dict[str, Any] = {"threshold": earlier, "scores": None, "pseudo_labels": None}
            if "val" in shown:
                record |= score_round(self._ensemble, shown["val"].dataset, found("val"))
            if "unlabeled" in shown:
                unlabeled = found("unlabeled")
                labels = fuse_all(replace(self._ensemble, threshold=record["threshold"]), unlabeled)
                write_predictions(out / "pseudo_labels.json", "labels", shown["unlabeled"], labels)
                record["against_threshold"] = against_threshold(self._ensemble, unlabeled)
                record["pseudo_labels"] = {"boxes": sum(map(len, labels)), "images": sum(map(bool, labels))}
            write_json(out / "analysis.json", record, indent=None)

        files = [[name, file_digest(predicted / name / f"{part}.json")] for name in self._plans for part in shown]
        inputs = [asdict(self._ensemble), files, fingerprint(self._images.val), earlier]
        out = self._stages.run(f"round{number}/ensemble", inputs, work)
        record = load_json(out / "analysis.json")
        self._rounds.append({key: record[key] for key in ("threshold", "scores", "pseudo_labels")})
        scores = record["scores"] and format_results(record["scores"])
        logger.info("\nRound %d:\n%s\n", number, scores or "It has no scores: it was trained on the validation images.")
        if "unlabeled" not in shown:
            return None
        labels = out / "pseudo_labels.json"
        if self._settings.corners and number < self._settings.rounds:
            labels = self._snap(number, labels, shown)
        pseudo = model_labeled(self._images.unlabeled, _read(labels, shown["unlabeled"]))
        if not pseudo.samples:
            logger.warning("No fused box scores %.2f, so this round gives no pseudo-labels.", record["threshold"])
        return pseudo

    def _snap(self, number: int, labels: Path, shown: dict[str, Listing]) -> Path:
        """The file of the pseudo-labels after SAM 2 has moved them, as far as it helps the ensemble in validation."""
        pool, val, model = shown["unlabeled"], Listing.of(self._images.val), self._settings.mask_model
        scored = number if "val" in shown else 0  # later rounds may have trained on the validation images
        files = [self._folder.member(scored, "predictions") / name / "val.json" for name in self._plans]
        ensemble = replace(self._ensemble, threshold=self._rounds[scored]["threshold"])

        def work(out: Path) -> None:
            fused = fuse_all(ensemble, {name: _read(file, val) for name, file in zip(self._plans, files, strict=True)})
            by_file = {sample.file: found for sample, found in zip(val.dataset.samples, fused, strict=True)}
            sam, classes = Sam2(model), val.dataset.classes
            corners = Corners.fit(
                val.dataset.samples, lambda sample, _: by_file[sample.file], len(classes), sam.mask_boxes
            )
            logger.info("%s", corners.describe(classes))
            snapped = corners.snap_all(_read(labels, pool), pool.dataset.samples, sam.mask_boxes)
            write_predictions(out / labels.name, "labels", pool, snapped)

        inputs = [model, asdict(ensemble), list(map(file_digest, [labels, *files])), fingerprint(self._images.val)]
        return self._stages.run(f"round{number}/ensemble.corners", inputs, work) / labels.name

    @property
    def result(self) -> int | None:
        """The round whose ensemble has the highest AP; the last, if it could not be scored."""
        if not self._rounds:
            return None
        if not self._rounds[-1]["scores"]:
            return len(self._rounds) - 1
        return max(range(len(self._rounds)), key=lambda number: self._rounds[number]["scores"][FUSED]["AP"])

    def write_summary(self) -> None:
        images, result = self._images, self.result
        counts = {part: len(getattr(images, part).samples) for part in ("labeled", "unlabeled", "val")}
        summary = {
            "cst_d2_format": FORMAT_VERSION,
            "classes": images.labeled.classes,
            "images": counts,
            "objects_per_image": sum(len(sample.objects) for sample in images.labeled.samples) / counts["labeled"],
            "members": list(self._members.values()),
            "fusion": asdict(self._ensemble),
            "planned_rounds": self._settings.rounds,
            "rounds": self._rounds,
            "result": result,
            "settings": asdict(self._settings),
        }
        write_json(self._folder.rounds, summary)
        if result is not None and (scores := self._rounds[result]["scores"]):
            results = {name: own | {"round": result} for name, own in scores.items()}
            results[FUSED]["default"] = True
            write_json(self._folder.results, results)
        else:
            self._folder.results.unlink(missing_ok=True)


def _read(file: Path, listing: Listing) -> list[Detections]:
    return place(read_predictions(file), listing)
