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
from cst_d2.inference.default_network import best_of_rounds
from cst_d2.inference.run import load_member
from cst_d2.planning.description import describe_duration
from cst_d2.pseudo_masks.corners import Corners
from cst_d2.pseudo_masks.segmenters import Sam2
from cst_d2.report import write_report
from cst_d2.rounds.analysis import DetectionsByMember, against_threshold, fuse_all, score_round
from cst_d2.rounds.data import fingerprint, model_labeled, read_images, with_masks
from cst_d2.rounds.duration import expected_seconds
from cst_d2.rounds.members import MemberPlan
from cst_d2.rounds.settings import Settings
from cst_d2.rounds.stages import Stages
from cst_d2.runs.folder import FORMAT_VERSION, RunFolder, read_rounds
from cst_d2.structures.dataset import Dataset
from cst_d2.structures.detections import Detections
from cst_d2.utils.console import logging_to_file
from cst_d2.utils.digests import file_digest
from cst_d2.utils.errors import UserError
from cst_d2.utils.files import load_json, write_json
from cst_d2.utils.locking import locked, visible

logger = logging.getLogger(__name__)
_PSEUDO_LABELS = "pseudo_labels.json"


type ImageSets = dict[str, Listing]  # the images that members predict on: "val", "unlabeled" or both


def run_rounds(settings: Settings, out: Path, processes: int = 1) -> None:
    """Runs all rounds into the folder `out`, and skips the stages that an earlier start has finished there.

    Args:
        settings: The config of the rounds.
        out: A new folder, or that of an earlier start.
        processes: The number of processes that train each member.
    """
    folder = RunFolder(out)
    with locked(out, "training"):
        if not read_rounds(folder) and visible(out):
            raise UserError(f"{out} is not empty, and was not made by `cst-d2 rounds`. Choose another --out.")
        pipeline = _Pipeline(settings, folder, processes)
        pipeline.write_summary()  # without the rounds of an earlier start, whose stages may be out of date
        with logging_to_file(folder.log):
            pipeline.state_expected_time()
            pipeline.run()
            best = best_of_rounds(read_rounds(folder))
            logger.info(
                "Round %d is the result, with the network %s. The report: %s", pipeline.result, best, folder.report
            )


class _Pipeline:
    """The stages of all rounds. Making one reads and checks everything, and writes nothing."""

    def __init__(self, settings: Settings, folder: RunFolder, processes: int) -> None:
        self._settings = settings
        self._folder = folder
        self._ensemble = settings.ensemble()
        self._images = read_images(settings, folder)
        self._plans = {name: MemberPlan(name, settings, self._images, processes) for name in settings.members}
        self._members = {name: plan.describe() for name, plan in self._plans.items()}
        for plan in self._plans.values():
            plan.config(tuning=True)  # a mistake in FINE_TUNE shows now, and not after round 0
        self._stages = Stages(folder.path)
        self._rounds: list[dict[str, Any]] = []  # the threshold, scores and counts of each finished round
        self._checkpoints: dict[str, Path] = {}  # of each member, in the last round that trained it

    def state_expected_time(self) -> None:
        """Logs how long the trainings that no earlier start has finished will take."""
        trainings = [
            (plan, round_number)
            for round_number in range(self._settings.rounds + 1)
            for name, plan in self._plans.items()
            if not self._stages.is_done(f"round{round_number}/{name}")
        ]
        seconds = expected_seconds(trainings)
        if seconds is not None:
            has_masks = any(member["masks"] for member in self._members.values())
            extra = " Making masks and learning from them comes on top." if has_masks else ""
            logger.info("Trainings to do: %d. Expected time: %s.%s", len(trainings), describe_duration(seconds), extra)

    def run(self) -> None:
        """Trains, predicts and fuses, round after round."""
        images = self._images
        self._folder.data.mkdir(exist_ok=True)
        write_coco(images.val, self._folder.data / "val.json")
        labeled = self._with_masks("masks/labeled", images.labeled)
        pseudo_labeled: Dataset | None = None
        val: Dataset | None = images.val

        for round_number in range(self._settings.rounds + 1):
            if round_number == 1 and self._settings.fine_tune.with_validation:
                former_val = self._with_masks("masks/val", images.val)
                labeled = replace(labeled, samples=labeled.samples + former_val.samples)
                val = None
            if pseudo_labeled:
                pseudo_labeled = self._with_masks(f"round{round_number - 1}/masks", pseudo_labeled)
            datasets = {"val": val, "unlabeled": images.unlabeled}
            image_sets = {
                part: Listing.of(dataset) for part, dataset in datasets.items() if dataset and dataset.samples
            }

            for name in self._plans:
                self._train(round_number, name, labeled, pseudo_labeled, val)
                self._predict(round_number, name, image_sets)
            self._fuse(round_number, image_sets)
            if "unlabeled" in image_sets:
                pseudo_labeled = self._pseudo_labels(round_number, image_sets)
            self.write_summary()
            write_report([self._folder.path])
        self._stages.shelve_others()

    @property
    def result(self) -> int | None:
        """The round with the highest AP of any network; the last one, if that could not be scored."""
        if not self._rounds:
            return None
        if not self._rounds[-1]["scores"]:
            return len(self._rounds) - 1
        best_aps = [max(figures["AP"] for figures in entry["scores"].values()) for entry in self._rounds]
        return best_aps.index(max(best_aps))

    def write_summary(self) -> None:
        """Writes rounds.json for the rounds so far, and the result's scores as results.json."""
        images = self._images
        labeled = images.labeled.samples
        result = self.result
        summary = {
            "cst_d2_format": FORMAT_VERSION,
            "classes": images.labeled.classes,
            "images": {
                "labeled": len(labeled),
                "unlabeled": len(images.unlabeled.samples),
                "val": len(images.val.samples),
            },
            "objects_per_image": sum(len(sample.objects) for sample in labeled) / len(labeled),
            "members": list(self._members.values()),
            "fusion": asdict(self._ensemble),
            "planned_rounds": self._settings.rounds,
            "rounds": self._rounds,
            "result": result,
            "settings": asdict(self._settings),
        }
        write_json(self._folder.rounds, summary)

        scores = None if result is None else self._rounds[result]["scores"]
        if scores:
            results = {network: figures | {"round": result} for network, figures in scores.items()}
            results[best_of_rounds(summary)]["default"] = True
            write_json(self._folder.results, results)
        else:
            self._folder.results.unlink(missing_ok=True)

    def _with_masks(self, stage: str, dataset: Dataset) -> Dataset:
        """Returns `dataset` with masks, if any member learns from them."""
        if not any(member["masks"] for member in self._members.values()):
            return dataset
        return with_masks(self._stages, stage, dataset, self._settings.mask_model)

    def _train(
        self, round_number: int, name: str, labeled: Dataset, pseudo_labeled: Dataset | None, val: Dataset | None
    ) -> None:
        """Runs the stage that trains one member, from its checkpoint of the round before."""
        plan = self._plans[name]
        member = self._members[name]
        start = self._checkpoints.get(name)
        tuning = round_number > 0
        unlabeled = self._images.unlabeled if member["method"] != "supervised" else None
        datasets = {"TRAIN_LABEL": labeled, "MODEL_LABELED": pseudo_labeled, "TRAIN_UNLABEL": unlabeled, "TEST": val}

        fingerprints = {key: fingerprint(dataset, masks=member["masks"]) for key, dataset in datasets.items()}
        inputs = [plan.inputs(tuning=tuning), fingerprints, start and file_digest(start)]
        train = partial(plan.train, datasets=datasets, start=start)
        run_folder = self._stages.run(f"round{round_number}/{name}", inputs, train)
        self._checkpoints[name] = RunFolder(run_folder).result_checkpoint(plan.config(tuning=tuning).TEST.RESULT)

    def _predict(self, round_number: int, name: str, image_sets: ImageSets) -> None:
        """Runs the stage that writes one member's boxes for each set of images."""

        def predict(out: Path) -> None:
            detector = load_member(self._folder.member(round_number, name))
            for part, listing in image_sets.items():
                write_predictions(out / f"{part}.json", "labels", listing, detector.detect_all(listing.dataset.samples))

        network = [file_digest(self._checkpoints[name]), self._plans[name].inputs(tuning=round_number > 0)]
        fingerprints = {part: fingerprint(listing.dataset) for part, listing in image_sets.items()}
        self._stages.run(f"round{round_number}/predictions/{name}", [network, fingerprints], predict)

    def _prediction_file(self, round_number: int, name: str, part: str) -> Path:
        return self._folder.member(round_number, "predictions") / name / f"{part}.json"

    def _detections(self, round_number: int, part: str, listing: Listing) -> DetectionsByMember:
        """Reads what the members have predicted for one set of images."""
        return {name: _read(self._prediction_file(round_number, name, part), listing) for name in self._plans}

    def _fuse(self, round_number: int, image_sets: ImageSets) -> None:
        """Runs the stage that scores a round and writes its pseudo-labels, and records the round."""
        # A round that has trained on the validation images keeps the threshold of the one before.
        earlier_threshold = None if "val" in image_sets else self._rounds[-1]["threshold"]

        def fuse(out: Path) -> None:
            analysis: dict[str, Any] = {"threshold": earlier_threshold, "scores": None, "pseudo_labels": None}
            if "val" in image_sets:
                val = image_sets["val"]
                analysis |= score_round(self._ensemble, val.dataset, self._detections(round_number, "val", val))
            if "unlabeled" in image_sets:
                pool = image_sets["unlabeled"]
                detections = self._detections(round_number, "unlabeled", pool)
                labels = fuse_all(replace(self._ensemble, threshold=analysis["threshold"]), detections)
                write_predictions(out / _PSEUDO_LABELS, "labels", pool, labels)
                analysis["against_threshold"] = against_threshold(self._ensemble, detections)
                analysis["pseudo_labels"] = {"boxes": sum(map(len, labels)), "images": sum(map(bool, labels))}
            write_json(out / "analysis.json", analysis, indent=None)

        predictions = [
            [name, file_digest(self._prediction_file(round_number, name, part))]
            for name in self._plans
            for part in image_sets
        ]
        inputs = [asdict(self._ensemble), predictions, fingerprint(self._images.val), earlier_threshold]
        out = self._stages.run(f"round{round_number}/ensemble", inputs, fuse)

        analysis = load_json(out / "analysis.json")
        self._rounds.append({key: analysis[key] for key in ("threshold", "scores", "pseudo_labels")})
        if analysis["scores"]:
            logger.info("\nRound %d:\n%s\n", round_number, format_results(analysis["scores"]))
        else:
            logger.info("\nRound %d:\nIt has no scores: it was trained on the validation images.\n", round_number)

    def _pseudo_labels(self, round_number: int, image_sets: ImageSets) -> Dataset:
        """Returns the images that a round's ensemble has labelled, with those labels."""
        label_file = self._folder.member(round_number, "ensemble") / _PSEUDO_LABELS
        if self._settings.corners and round_number < self._settings.rounds:
            label_file = self._correct_corners(round_number, label_file, image_sets)
        pseudo_labeled = model_labeled(self._images.unlabeled, _read(label_file, image_sets["unlabeled"]))
        if not pseudo_labeled.samples:
            threshold = self._rounds[round_number]["threshold"]
            logger.warning("No fused box scores %.2f, so this round gives no pseudo-labels.", threshold)
        return pseudo_labeled

    def _correct_corners(self, round_number: int, label_file: Path, image_sets: ImageSets) -> Path:
        """Runs the stage that moves pseudo-boxes towards SAM 2's masks, as far as that helps in validation.

        Returns:
            The file of the moved pseudo-labels.
        """
        pool = image_sets["unlabeled"]
        val = Listing.of(self._images.val)
        model = self._settings.mask_model
        scored_round = round_number if "val" in image_sets else 0  # later ones have trained on the validation images
        ensemble = replace(self._ensemble, threshold=self._rounds[scored_round]["threshold"])

        def correct(out: Path) -> None:
            fused = fuse_all(ensemble, self._detections(scored_round, "val", val))
            fused_by_file = {sample.file: boxes for sample, boxes in zip(val.dataset.samples, fused, strict=True)}
            sam = Sam2(model)
            classes = val.dataset.classes
            corners = Corners.fit(
                val.dataset.samples, lambda sample, _: fused_by_file[sample.file], len(classes), sam.mask_boxes
            )
            logger.info("%s", corners.describe(classes))
            moved = corners.snap_all(_read(label_file, pool), pool.dataset.samples, sam.mask_boxes)
            write_predictions(out / _PSEUDO_LABELS, "labels", pool, moved)

        val_files = [self._prediction_file(scored_round, name, "val") for name in self._plans]
        file_digests = [file_digest(file) for file in (label_file, *val_files)]
        inputs = [model, asdict(ensemble), file_digests, fingerprint(self._images.val)]
        return self._stages.run(f"round{round_number}/ensemble.corners", inputs, correct) / _PSEUDO_LABELS


def _read(prediction_file: Path, listing: Listing) -> list[Detections]:
    """Returns the detections that a prediction file holds for each image of `listing`."""
    return place(read_predictions(prediction_file), listing)
