import base64
import copy
import io
import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from helpers import detections, instances, liven, same_tensors, sample, tiny_config
from PIL import Image

from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.scores import score
from cst_d2.media.drawing import class_colour, draw
from cst_d2.report.evidence import save_evidence
from cst_d2.runs.folder import RunFolder
from cst_d2.structures.dataset import Annotation, Dataset, Sample

CLASSES = ["cat", "dog", "fox"]
CAT, DOG, FOX, BACKGROUND = range(4)


def evidence(folder, cfg=None, model=None, evaluation=None, unlabeled=()):
    cfg = cfg or tiny_config()
    save_evidence(RunFolder(folder), cfg, model, evaluation, None, list(unlabeled), CLASSES)
    return json.loads((folder / "evidence.json").read_text())


def image_files(folder, count, size=(100, 100)):
    for index in range(count):
        Image.new("RGB", size, (index, 0, 0)).save(folder / f"{index}.png")
    return [Sample(str(folder / f"{index}.png"), *size) for index in range(count)]


def evaluated(samples, found, threshold=0.5):
    dataset = Dataset("val", CLASSES, samples)
    return Evaluation(dataset, {"teacher1": found}, {"teacher1": score(dataset, found) | {"threshold": threshold}})


def pixels(item):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(item["jpeg"])))).astype(int)


def test_confusion_matrix_and_mistakes_worked_by_hand(tmp_path):
    labels = [
        sample([0, 0, 20, 20, CAT], [40, 40, 70, 70, DOG]).annotations,
        (*sample([0, 0, 50, 50, FOX], [60, 0, 70, 10, CAT]).annotations, Annotation((0, 60, 99, 99), DOG, crowd=True)),
        sample([0, 0, 20, 20, DOG]).annotations,
    ]
    found = [
        detections([0, 0, 20, 20, 0.9, CAT], [1, 1, 20, 20, 0.8, CAT], [40, 40, 70, 70, 0.7, FOX]),
        detections([0, 0, 50, 50, 0.3, FOX], [10, 70, 20, 80, 0.9, DOG], [80, 20, 90, 30, 0.6, DOG]),
        detections([0, 0, 20, 20, 0.95, CAT], [0, 0, 20, 20, 0.55, DOG]),  # the right class wins, though it scores less
    ]
    samples = [replace(each, annotations=own) for each, own in zip(image_files(tmp_path, 3), labels, strict=True)]
    result = evidence(tmp_path, evaluation=evaluated(samples, found))["validation"]
    assert result["confusion"] == [
        [CAT, CAT, 1],
        [CAT, BACKGROUND, 1],
        [DOG, DOG, 1],
        [DOG, FOX, 1],
        [FOX, BACKGROUND, 1],
        [BACKGROUND, CAT, 2],
        [BACKGROUND, DOG, 1],
    ]
    assert [(item["class"], item["cause"]) for item in result["false_positives"]] == [
        (CAT, "score 0.95, labelled as dog"),
        (CAT, "score 0.80, duplicate"),
        (FOX, "score 0.70, labelled as dog"),
        (DOG, "score 0.60, no label here"),
    ]
    assert [(item["class"], item["cause"]) for item in result["misses"]] == [
        (FOX, "scored only 0.30"),
        (DOG, "detected as fox"),
        (CAT, "not detected"),
    ]


def test_an_unreadable_image_is_skipped_and_no_image_fills_the_page(tmp_path):
    labels = sample(*([0, 10 * row, 100, 10 * row + 1, CAT] for row in range(5))).annotations
    samples = [replace(each, annotations=labels) for each in image_files(tmp_path, 2)]
    (tmp_path / "0.png").write_text("no image")
    cfg = tiny_config()
    result = evidence(tmp_path, cfg, build_model(cfg), evaluated(samples, [detections()] * 2), samples)
    assert result["validation"]["confusion"] == [[CAT, BACKGROUND, 10]]
    assert [item["file"] for item in result["validation"]["misses"]] == [samples[1].file] * 2
    assert [item["file"] for item in result["gallery"]] == [samples[1].file]


@pytest.mark.parametrize("partner", ["other_teacher", "own_student"])
def test_the_gallery_is_the_same_each_time_and_leaves_no_trace(partner, tmp_path):
    cfg = tiny_config(f"SEMISUPNET.DCR.PARTNER {partner}")
    model = build_model(cfg).train()
    liven(model.teachers[0])
    unlabeled = image_files(tmp_path, 15)
    weights, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    random_state = torch.get_rng_state()
    result = evidence(tmp_path, cfg, model, unlabeled=unlabeled)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert same_tensors(model.state_dict(), weights)
    assert [module.training for module in model.modules()] == modes
    assert result["validation"] is None
    assert [item["file"] for item in result["gallery"]] == [each.file for each in unlabeled[::2]]
    assert all(len(item["consistency"]) == len(item["classes"]) > 0 for item in result["gallery"])
    assert evidence(tmp_path, cfg, model, unlabeled=unlabeled) == result


def test_the_gallery_draws_boxes_in_place_without_ignored_ones(tmp_path):
    cfg = tiny_config("SEMISUPNET.DCR.ENABLED False")
    model = build_model(cfg)
    labels = instances([[32, 16, 96, 48], [0, 0, 8, 8]], [DOG, FOX], (64, 128), gt_weights=[1, 1], scores=[0.9, 0.4])
    labels.gt_ignore = torch.tensor([False, True])
    model.labeler = lambda *_: [[labels]]
    (item,) = evidence(tmp_path, cfg, model, unlabeled=image_files(tmp_path, 1, (200, 100)))["gallery"]
    assert (item["classes"], item["consistency"]) == ([DOG], None)
    rows, columns = np.nonzero(np.abs(pixels(item) - class_colour(DOG)).max(axis=2) < 60)
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == pytest.approx([100, 50, 300, 150], abs=1)


@pytest.mark.parametrize(
    "caption",
    ["<script>", "$x^$", "ไข่พยาธิ", "虫卵 0.50", "بيضة", "🥚", "a\nb\0c", "\udcff", "\u0301", "x" * 2_000_000],
    ids=len,
)
def test_any_caption_can_be_drawn(caption):
    image = np.zeros((60, 80, 3), np.uint8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        picture = draw(image, detections([10, 30, 50, 50, 0.5, 0]), [caption])
    assert np.asarray(picture)[:29].any()
