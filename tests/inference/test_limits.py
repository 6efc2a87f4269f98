"""Caps on crowded images: raised where the config says so, and never after validation has used fixed ones."""

import json

import numpy as np
import pytest
from PIL import Image
from untrained_runs import CLASSES, CROWDED, PIXELS, write_run

import cst_d2
from cst_d2.config.files import load_config
from cst_d2.datasets.snapshot import write_coco
from cst_d2.evaluation.evaluate import evaluate
from cst_d2.evaluation.results import save_results
from cst_d2.inference.limits import Caps, make_room
from cst_d2.inference.predictor import Predictor
from cst_d2.structures.dataset import Annotation, Dataset, Sample

FIXED = "TEST.CROWDED_SCORE 0.0"
UNCAPPED = "TEST.DETECTIONS_PER_IMAGE 5000 MODEL.RPN.PRE_NMS_TOPK_TEST 5000 MODEL.RPN.POST_NMS_TOPK_TEST 2000"
UNCAPPED += " MODEL.DENSE.TOPK_PER_LEVEL 7500"


@pytest.mark.parametrize("name", CROWDED)
def test_a_crowded_image_gets_the_boxes_of_a_model_without_caps(name, tmp_path):
    run = cst_d2.load(write_run(tmp_path / "run", CROWDED[name]), threshold=0)
    uncapped = cst_d2.load(write_run(tmp_path / "uncapped", f"{CROWDED[name]} {UNCAPPED}"), threshold=0)
    results, wanted = run.predictor(PIXELS), uncapped.predictor(PIXELS)
    for network in run.networks:
        assert len(results[network]) > 100
        np.testing.assert_allclose(results[network].boxes, wanted[network].boxes, atol=1e-3)

    # The same teachers still keep to the config's caps in training and under the paper's protocol.
    cfg = load_config(run.folder.config, FIXED.split())
    assert all(len(detections) <= 100 for detections in Predictor(cfg, run.teachers)(PIXELS).values())
    make_room(cfg, 3)  # as `cst-d2 train` does
    assert len(Predictor(cfg, run.teachers)(PIXELS, "teacher1")["teacher1"]) == len(results["teacher1"])


@pytest.mark.parametrize("crowded_score", [0.0, 0.3])
def test_a_stored_run_scores_what_it_scored_in_validation(crowded_score, tmp_path):
    folder = write_run(tmp_path / "run", f"{CROWDED['faster_rcnn']} TEST.CROWDED_SCORE {crowded_score}")
    unvalidated = cst_d2.load(folder, threshold=0)
    assert len(unvalidated(PIXELS)) > 100
    cfg = load_config(folder / "config.yaml")
    detections = Predictor(cfg, unvalidated.teachers)(PIXELS)["teacher1"]  # as labels, so that other caps score worse
    rows = zip(detections.boxes.astype(float).tolist(), detections.classes.tolist(), strict=True)
    labels = tuple(Annotation(tuple(box), category) for box, category in rows if min(np.subtract(box[2:], box[:2])) > 2)
    Image.fromarray(PIXELS).save(tmp_path / "1.png")
    dataset = Dataset("val", CLASSES, [Sample(str(tmp_path / "1.png"), 64, 64, labels)])
    write_coco(dataset, tmp_path / "val.json")

    validation = evaluate(cfg, unvalidated.teachers, dataset)
    save_results(unvalidated.folder, [validation], 1, "teacher1")
    assert validation.results["teacher1"]["F1"] > 0.5
    results = cst_d2.evaluate(folder, tmp_path / "val.json")
    for network, figures in validation.results.items():
        assert [results[network][key] for key in ("AP", "F1")] == pytest.approx([figures["AP"], figures["F1"]])


@pytest.mark.parametrize(("threshold", "warns"), [(0.3, True), (0.99999, False)])
def test_a_run_that_was_validated_within_fixed_caps_says_how_to_raise_them(threshold, warns, tmp_path, caplog):
    folder = write_run(tmp_path / "run", f"{CROWDED['faster_rcnn']} {FIXED}")
    (folder / "results.json").write_text(json.dumps({"teacher1": {"threshold": threshold, "step": 1}}))
    assert 0 < len(cst_d2.load(folder, threshold=0)(PIXELS)) <= 100
    assert ("set TEST.CROWDED_SCORE" in caplog.text) == warns


def test_many_boxes_with_low_scores_are_not_reported_as_too_many_objects(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Caps, "room", lambda self, detector: 20)
    for name in ("gfl", "faster_rcnn"):  # the first scores all its boxes near 0.01
        cst_d2.load(write_run(tmp_path / name, CROWDED[name]))(PIXELS)
        assert ("seems to hold" in caplog.text) == (name == "faster_rcnn")
