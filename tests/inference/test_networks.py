"""A run's named networks, and batches of images."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import DETECTORS, random_image
from PIL import Image
from untrained_runs import CLASSES, CROWDED, PIXELS, write_results, write_run

import cst_d2
from cst_d2.datasets.snapshot import write_coco
from cst_d2.inference import batches
from cst_d2.inference.batches import batched, read_batches
from cst_d2.inference.run import load_member
from cst_d2.structures.dataset import Annotation, Dataset, Sample


@pytest.mark.parametrize(("controls", "twin"), [((1,), "teacher2"), ((0, 1), "fused")])
def test_the_controls_in_a_checkpoint_are_the_network_supervised(controls, twin, tmp_path):
    file = write_run(tmp_path / "run") / "model_final.pth"
    model = (content := torch.load(file))["model"]
    for at, teacher in enumerate(controls):
        prefix = f"teachers.{teacher}."
        model |= {key.replace(prefix, f"controls.{at}."): model[key] for key in model if key.startswith(prefix)}
    torch.save(content, file)
    (file.parent / "results.json").write_text('{"supervised": {"default": true, "threshold": 0, "step": 1}}')
    run = cst_d2.load(file.parent)
    assert (run.network, run.networks) == ("supervised", ["teacher1", "teacher2", "fused", "supervised"])
    found = run.detect(PIXELS)
    assert len(found)
    np.testing.assert_array_equal(found.boxes, run.predictor(PIXELS)[twin].boxes)
    assert load_member(file.parent).network == "fused"


@pytest.mark.parametrize("settings", [CROWDED["gfl"], DETECTORS["htc"]], ids=["crowded", "masks"])
def test_an_image_has_the_same_detections_in_a_batch_as_alone(settings, tmp_path):
    run = cst_d2.load(write_run(tmp_path / "run", settings), "teacher1", threshold=0)
    run.predictor._batch_pixels = 10**6  # as on a GPU
    images = [PIXELS, random_image(50, 90).permute(1, 2, 0).contiguous().numpy(), PIXELS[::-1].copy()]
    for together, alone in zip(run.detect_batch(images), map(run.detect, images), strict=True):
        assert len(alone)
        np.testing.assert_allclose(together.scores, alone.scores, atol=1e-5)
        np.testing.assert_allclose(np.sort(together.boxes, axis=0), np.sort(alone.boxes, axis=0), atol=1e-2)
        assert alone.masks is None or np.abs(together.masks.astype(int) - alone.masks).max() <= 1


def test_batches_keep_to_their_pixels():
    assert list(batched([3, 4, 4, 20, 1, 9, 2], int, 10)) == [[3, 4], [4], [20], [1, 9], [2]]
    assert list(map(len, batched([0] * 40, int))) == [16, 16, 8]


def test_files_come_in_order_without_the_broken_ones_and_a_huge_one_is_not_read_ahead(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(batches, "_MOST_PIXELS", 1000)
    monkeypatch.setattr(batched, "__defaults__", (1000,))
    files, opened = [tmp_path / f"{number}.png" for number in range(20)], []
    for number, file in enumerate(files):
        Image.new("L", (80, 70) if number == 18 else (4, 4), number).save(file)
    files[3].write_text("broken")
    read = batches.read_image
    monkeypatch.setattr(batches, "read_image", lambda file, at_least: opened.append(file) or read(file))
    seen = []
    for images in read_batches(files):
        seen += [image[0, 0, 0] for image in images.values()]
        assert (files[18] in opened) == (18 in seen)
    assert seen == [number for number in range(20) if number != 3] and "3.png" in caplog.text


@pytest.fixture(scope="module")
def rounds_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounds")
    (folder / "round0").mkdir()
    write_results(write_run(folder / "round0" / "a"))
    shutil.copytree(folder / "round0" / "a", folder / "round0" / "b")
    Image.fromarray(PIXELS).save(folder / "1.png")
    sample = Sample(str(folder / "1.png"), 64, 64, (Annotation((5, 5, 30, 30), 0),))
    write_coco(Dataset("val", CLASSES, [sample]), folder / "val.json")
    return folder


@pytest.mark.parametrize(
    ("aps", "best"), [((10, 16.2, 12.2), "b"), ((10, 11, 12.2), "fused"), ((12, 11, 12), "fused"), (None, "fused")]
)
def test_rounds_default_to_the_network_that_was_best_in_validation(aps, best, rounds_folder):
    scores = aps and {name: {"AP": ap} for name, ap in zip(("a", "b", "fused"), aps, strict=True)}
    summary = {"members": [{"name": "a"}, {"name": "b"}], "fusion": {}, "classes": CLASSES, "result": 0}
    (rounds_folder / "rounds.json").write_text(json.dumps(summary | {"rounds": [{"threshold": 0.1, "scores": scores}]}))
    run = cst_d2.load(rounds_folder)
    expected = (rounds_folder, 0.1) if best == "fused" else (rounds_folder / "round0" / best, 0.4)
    assert (run.folder.path, run.threshold) == expected
    assert cst_d2.load(rounds_folder, "fused").members.keys() == {"a", "b"}
    results = cst_d2.evaluate(rounds_folder, rounds_folder / "val.json")
    assert {name: "default" in figures for name, figures in results.items()} == {
        name: name == best for name in ("a", "b", "fused")
    }


@pytest.mark.parametrize("network", ["a", "fused"])
def test_each_class_is_cut_at_its_own_threshold(network, rounds_folder):
    summary = {"members": [{"name": "a"}, {"name": "b"}], "fusion": {}, "classes": CLASSES, "result": 0}
    (rounds_folder / "rounds.json").write_text(json.dumps(summary | {"rounds": [{"threshold": 0.1, "scores": None}]}))
    run = cst_d2.load(rounds_folder, network, threshold=0)
    everything = run.detect(PIXELS)
    commonest = np.bincount(everything.classes).argmax()
    run.thresholds[commonest] = 1
    assert run.detect(PIXELS).classes.tolist() == [category for category in everything.classes if category != commonest]


def test_a_run_takes_the_thresholds_in_its_results_unless_it_is_given_one(tmp_path):
    folder = write_run(tmp_path / "run")
    figures = {"threshold": 0.4, "thresholds": {CLASSES[1]: 0.7}, "step": 1}
    (folder / "results.json").write_text(json.dumps({"teacher1": figures}))
    assert cst_d2.load(folder).thresholds[:2].tolist() == [0.4, 0.7]
    assert set(cst_d2.load(folder, threshold=0.2).thresholds) == {0.2}
