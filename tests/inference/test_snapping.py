"""`--corners`, with a run whose boxes are all too large and a segmenter that knows the objects."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from untrained_runs import write_run

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.snapshot import write_coco
from cst_d2.inference.run import TrainedRun
from cst_d2.media.images import read_image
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
