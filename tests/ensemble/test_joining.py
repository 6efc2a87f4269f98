"""Predictions are scored on the right images, in the right pixels and with the right classes."""

import json

import numpy as np
import pytest
from helpers import detections, noisy_detections, sample
from PIL import Image

from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.evaluation.coco import coco_ap
from cst_d2.evaluation.score_file import score_file
from cst_d2.evaluation.scores import score
from cst_d2.inference.fuse_files import fuse_files
from cst_d2.structures.dataset import Dataset, Sample
from cst_d2.utils.errors import UserError

BOX = np.array([8, 6, 16, 12])


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def coco(name="1.png", scale=1):
    """One box in an image of 80 × 60 pixels times `scale`; as labels or as predictions."""
    return {
        "categories": [{"id": 1, "name": "nut"}],
        "images": [{"id": 1, "file_name": name, "width": int(80 * scale), "height": int(60 * scale)}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": (BOX * scale).tolist(), "score": 0.9}],
    }


def picture(file, size=(80, 60), colour="grey"):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(file)
    return file


@pytest.mark.parametrize("folders", [("train", "test"), ("Train/images", "valid/images")])
def test_an_image_is_not_taken_for_its_namesake_in_another_split(folders, tmp_path):
    first, second = (saved(tmp_path / f"{at}.json", coco(f"{folder}/1.png")) for at, folder in enumerate(folders))
    with pytest.raises(UserError, match="in another split"):
        score_file(first, second)
    with pytest.raises(UserError, match="in another split"):
        fuse_files([first, second], tmp_path / "out.json", Ensemble())


def test_a_join_across_other_folders_is_announced(tmp_path, caplog):
    figures = score_file(saved(tmp_path / "p.json", coco("day/1.png")), saved(tmp_path / "d.json", coco("night/1.png")))
    assert figures["boxes"] == 1 and "day/1.png is taken for night/1.png" in caplog.text


@pytest.mark.parametrize("on_disk", [None, 1, 0.5, 3])
def test_predictions_and_labels_are_compared_in_one_frame(on_disk, tmp_path):
    if on_disk:
        picture(tmp_path / "1.png", (int(80 * on_disk), int(60 * on_disk)))
    labels = saved(tmp_path / "labels.json", coco())
    without_sizes = [coco(scale=scale)["annotations"] for scale in (1, on_disk or 1)]
    for content in (coco(), coco(scale=2), *without_sizes):
        assert score_file(saved(tmp_path / "p.json", content), labels)["AP"] == pytest.approx(100)

    inputs = [saved(tmp_path / f"{scale}.json", coco(scale=scale)) for scale in (2, 4)]
    fuse_files(inputs, tmp_path / "fused.json", Ensemble(), file_format="coco", data=labels)
    assert [each["bbox"] for each in json.loads((tmp_path / "fused.json").read_text())] == [pytest.approx(BOX)]


def test_predictions_for_a_turned_image_are_refused(tmp_path):
    (turned := coco())["images"][0] |= {"width": 60, "height": 80}
    with pytest.raises(UserError, match="turned on its side"):
        score_file(saved(tmp_path / "p.json", turned), saved(tmp_path / "labels.json", coco()))


@pytest.mark.parametrize(("classes", "first_id"), [((0, 1), 1), ((1, 2), 1), ((1, 2), 0)])
def test_yolo_classes_are_found_whether_the_results_count_them_from_0_or_1(classes, first_id, tmp_path, caplog):
    picture(tmp_path / "images" / "val" / "7.png", (100, 100))
    (tmp_path / "labels" / "val").mkdir(parents=True)
    (tmp_path / "labels/val/7.txt").write_text("".join(f"{at} {0.2 + 0.3 * at} 0.5 0.2 0.2\n" for at in classes))
    (tmp_path / "data.yaml").write_text("val: images/val\nnames: [nut, bolt, washer]")
    boxes = [
        {"image_id": 7, "category_id": at + first_id, "bbox": [10 + 30 * at, 40, 20, 20], "score": 0.9}
        for at in classes
    ]
    assert score_file(saved(tmp_path / "p.json", boxes), tmp_path / "data.yaml")["AP"] == pytest.approx(100)
    assert ("seem to count from 1" in caplog.text) == (first_id == 1)


def test_a_crowded_image_scores_in_parts_as_it_does_whole(monkeypatch):
    rng = np.random.default_rng(0)
    rows = [[*corner, *(corner + rng.uniform(15, 25, 2)), rng.integers(2)] for corner in rng.uniform(0, 90, (150, 2))]
    samples = [Sample("x", 99, 99, sample(*rows).annotations + sample([0, 0, 40, 40, 0], crowd=True).annotations)]
    found = noisy_detections(samples, 2, seed=0)
    whole = coco_ap(samples, found, ["a", "b"])
    monkeypatch.setattr("cst_d2.structures.boxes._AT_ONCE", 20)
    assert coco_ap(samples, found, ["a", "b"]) == whole and 10 < whole["AP"] < 90


def test_scoring_never_compares_all_pairs_of_a_crowded_image(monkeypatch):
    monkeypatch.setattr("cst_d2.structures.boxes._MOST_PAIRS", 300_000)
    grid = [[x, y, x + 4, y + 4] for x in range(0, 250, 5) for y in range(0, 250, 5)]

    def scored(boxes):
        found = detections(*([*box, 0.9, 0] for box in boxes))
        return score(Dataset("x", ["a"], [sample(*([*box, 0] for box in boxes))]), [found])

    figures = scored(grid)
    assert (figures["AP"], figures["F1"]) == pytest.approx((100, 1))
    with pytest.raises(UserError, match="300,000 pairs, which is the limit"):
        scored(grid[:1] * 2500)
