"""`--corners`, with a run whose boxes are all too large and a segmenter that knows the objects."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from untrained_runs import write_run

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.snapshot import write_coco
from cst_d2.inference.run import TrainedRun
from cst_d2.media.images import read_image
from cst_d2.pseudo_masks.corners import Corners
from cst_d2.runs.folder import RunFolder
from cst_d2.runs.history import record_images
from cst_d2.structures.boxes import box_iou
from cst_d2.structures.dataset import as_arrays
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError


@pytest.fixture
def val(tmp_path, monkeypatch):
    write_run(tmp_path / "run", "")
    classes = TrainedRun(tmp_path / "run").classes
    shapes = read_labels(write_shapes(tmp_path / "val", 6, 0, size=128))
    shapes = replace(shapes.map_annotations(lambda label: replace(label, category=0)), classes=classes)
    (tmp_path / "run" / "data").mkdir(exist_ok=True)
    write_coco(shapes, tmp_path / "run" / "data" / "val.json")
    truth = {read_image(sample.file).tobytes(): as_arrays(sample.objects)[0] for sample in shapes.samples}

    def detect(image):
        boxes = truth[image.tobytes()]
        larger = boxes + 0.1 * np.tile(boxes[:, 2:] - boxes[:, :2], 2) * (-1, -1, 1, 1)
        return Detections(larger, np.full(len(boxes), 0.9), np.zeros(len(boxes), int))

    class Segmenter:
        def __init__(self, *_):
            self.mask_boxes = lambda image, boxes: (own := truth[image.tobytes()])[box_iou(boxes, own).argmax(axis=1)]

    monkeypatch.setattr("cst_d2.inference.snapping.Sam2", Segmenter)
    monkeypatch.setattr(
        TrainedRun, "detect_batch", lambda run, images: [detect(each).above(run.threshold) for each in images]
    )
    monkeypatch.setattr(
        TrainedRun,
        "detect_by_network",
        lambda run, samples: {run.network: [detect(read_image(each.file)) for each in samples]},
    )
    return shapes


def test_eval_shows_the_gain_as_a_further_network(val, tmp_path):
    scores = cst_d2.evaluate(tmp_path / "run", tmp_path / "run/data/val.json", corners=True)
    assert scores["teacher1"]["AP75"] < 10 and scores["teacher1+corners"]["AP75"] == 100


def test_once_fitted_it_needs_no_validation_images(val, tmp_path):
    image, truth = read_image(val.samples[0].file), as_arrays(val.samples[0].objects)[0]
    assert not len(cst_d2.load(tmp_path / "run", threshold=0.95, corners=True)(image))  # which must not spoil the fit
    first = cst_d2.load(tmp_path / "run", corners=True)(image).pred_boxes.tensor
    assert box_iou(first.numpy(), truth).diagonal().min() > 0.9
    assert next(iter(json.loads((tmp_path / "run/corners.json").read_text()).values()))["weights"][0] == 0.75
    shutil.rmtree(tmp_path / "val")
    assert (cst_d2.load(tmp_path / "run", corners=True)(image).pred_boxes.tensor == first).all()
    (tmp_path / "run/corners.json").unlink()
    with pytest.raises(UserError, match="needs the validation images"):
        cst_d2.load(tmp_path / "run", corners=True)


def fitted_files(folder, monkeypatch):
    """Load with corners, and return the names of the images that the fit was given and the runs that detected."""
    names, runs = [], set()
    detect_batch = TrainedRun.detect_batch
    monkeypatch.setattr(
        TrainedRun, "detect_batch", lambda run, images: runs.add(run.folder.path) or detect_batch(run, images)
    )

    def fit(samples, detect, class_count, _):
        names.extend(Path(sample.file).name for sample in samples)
        detect(samples[0], read_image(samples[0].file))
        return Corners([[0] * 4] * class_count, [0] * class_count)

    monkeypatch.setattr(Corners, "fit", fit)
    cst_d2.load(folder, corners=True)
    return sorted(names), runs


def test_the_fit_takes_the_val_split_less_what_was_trained_on(val, tmp_path, monkeypatch):
    for number, sample in enumerate(val.samples):
        split = "train" if number < 3 else "val"
        for kind in ("images", "labels"):
            (tmp_path / "set" / kind / split).mkdir(parents=True, exist_ok=True)
        shutil.copy(sample.file, tmp_path / "set/images" / split / f"{split}{number}.png")
        (tmp_path / "set/labels" / split / f"{split}{number}.txt").write_text("0 0.5 0.5 0.2 0.2")
    (data := tmp_path / "set/data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat]")
    run = write_run(tmp_path / "other", f"DATASETS.TEST ('{data}',)")
    record_images(RunFolder(run), val.samples[:4], [], [])
    assert fitted_files(run, monkeypatch)[0] == ["val4.png", "val5.png"]


@pytest.mark.parametrize(("scores", "fitted_round"), [(None, "round0"), ({"fused": {"AP": 50}}, "round1")])
def test_rounds_that_trained_on_validation_are_fitted_by_round_0(scores, fitted_round, val, tmp_path, monkeypatch):
    rounds = tmp_path / "rounds"
    shutil.copytree(tmp_path / "run/data", rounds / "data")
    for name in ("round0", "round1"):
        shutil.copytree(tmp_path / "run", rounds / name / "only")
    results = [{"threshold": 0.5, "scores": {"fused": {"AP": 40}}}, {"threshold": 0.5, "scores": scores}]
    summary = {"members": [{"name": "only"}], "fusion": {}, "rounds": results, "result": 1, "classes": val.classes}
    (rounds / "rounds.json").write_text(json.dumps(summary))
    assert fitted_files(rounds, monkeypatch)[1] == {rounds / fitted_round / "only"}


def test_thresholds_that_are_set_later_hold_with_corners(val, tmp_path, monkeypatch):
    run, image = cst_d2.load(tmp_path / "run", corners=True), read_image(val.samples[0].file)
    detections = run.detect(image)
    monkeypatch.setattr(
        TrainedRun, "detect_batch", lambda inner, _: [detections.above(inner.thresholds[detections.classes])]
    )
    run.thresholds = np.ones(len(run.classes))
    assert len(detections) and not len(run.detect(image))
