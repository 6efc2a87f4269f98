import json
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import DETECTORS, SHARED, needs_shared, tiny_config
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO

from cst_d2.data.build import build_mapper
from cst_d2.data.catalog import load_dataset
from cst_d2.datasets.reading import read_labels
from cst_d2.datasets.snapshot import write_coco
from cst_d2.modeling.roi_heads.mask_head import mask_targets
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.structures.masks import Polygons, Runs

TRIANGLE = [20, 10, 70, 10, 20, 50]


def pixels(mask, height=60, width=80):
    return coco.decode(mask.encoded(height, width)).astype(bool)


def coco_file(folder, segmentations, size=(80, 60), exif=None, stated=None):
    Image.new("RGB", size).save(folder / "a.jpg", exif=exif or Image.Exif())
    entries = [
        {"id": at, "image_id": 1, "category_id": 1, "bbox": [20, 10, 50, 40 + at], "segmentation": each}
        for at, each in enumerate(segmentations)
    ]
    width, height = stated or size
    images = [{"id": 1, "file_name": "a.jpg", "width": width, "height": height}]
    content = {"images": images, "annotations": entries, "categories": [{"id": 1, "name": "x"}]}
    (folder / "labels.json").write_text(json.dumps(content))
    return folder / "labels.json"


@pytest.mark.parametrize("seed", range(20))
def test_any_part_of_a_run_length_code_is_what_pycocotools_decodes(seed):
    rng = np.random.default_rng(seed)
    whole = np.kron(rng.random((6, 9)) < rng.random(), np.ones((rng.integers(2, 40), 7), bool))
    runs = Runs.of(Runs.from_pixels(whole).as_coco())
    assert np.array_equal(runs.pixels(*whole.shape), coco.decode(runs.as_coco()))
    assert np.array_equal(runs.crop((5, 2, 15, 12), whole.shape, 10), whole[2:12, 5:15])


def test_every_format_gives_the_same_mask_and_a_snapshot_keeps_it(tmp_path):
    expected = pixels(Polygons.of([TRIANGLE]))
    runs = Runs.from_pixels(expected)
    plain = {"size": [60, 80], "counts": runs._lengths().tolist()}
    datasets = [
        read_labels(
            coco_file(tmp_path, [[TRIANGLE], TRIANGLE, np.reshape(TRIANGLE, (3, 2)).tolist(), runs.as_coco(), plain])
        )
    ]
    write_coco(datasets[0], tmp_path / "again.json")
    assert read_labels(tmp_path / "again.json").samples == datasets[0].samples
    for folder in ("labelme", "yolo/images", "yolo/labels"):
        (tmp_path / folder).mkdir(parents=True)
    for folder in ("labelme", "yolo/images"):
        Image.new("RGB", (80, 60)).save(tmp_path / folder / "a.jpg")
    shape = {"label": "x", "shape_type": "polygon", "points": np.reshape(TRIANGLE, (3, 2)).tolist()}
    (tmp_path / "labelme/a.json").write_text(json.dumps({"shapes": [shape], "imagePath": "a.jpg"}))
    (tmp_path / "yolo/labels/a.txt").write_text("0 " + " ".join(map(str, np.divide(TRIANGLE, [80, 60] * 3))))
    (tmp_path / "yolo/data.yaml").write_text("train: images\nnames: [x]")
    datasets += [read_labels(tmp_path / "labelme"), read_labels(tmp_path / "yolo/data.yaml")]
    masks = [label.mask for dataset in datasets for label in dataset.samples[0].annotations]
    assert len(masks) == 7 and all(np.array_equal(pixels(mask), expected) for mask in masks)


@pytest.mark.parametrize(
    "broken", [{"size": [60, 80], "counts": "0"}, {"counts": []}, [[1, 2, 3, 4, 1e30, 6]], "x" * 8, 7]
)
def test_a_broken_mask_is_named_and_costs_no_box(broken, tmp_path):
    dataset = read_labels(coco_file(tmp_path, [broken]))
    assert dataset.samples[0].annotations[0].box == (20, 10, 70, 50) and not dataset.samples[0].annotations[0].mask
    assert "annotation 0 has a mask that cannot be read" in dataset.problems[0].message


@pytest.mark.parametrize(("orientation", "turns"), [(6, -1), (8, 1), (1, 0)])
def test_masks_follow_their_boxes_onto_a_rotated_or_resized_image(orientation, turns, tmp_path):
    (exif := Image.Exif())[0x0112] = orientation
    drawn = pixels(Polygons.of([TRIANGLE]))
    size = (80, 60) if turns else (160, 120)
    file = coco_file(tmp_path, [[TRIANGLE], Runs.from_pixels(drawn).as_coco()], size, exif, (80, 60))
    expected = np.rot90(drawn, turns) if turns else np.kron(drawn, np.ones((2, 2), bool))
    for label in read_labels(file).samples[0].annotations:
        assert (pixels(label.mask, *expected.shape) != expected).sum() < 0.06 * expected.sum()


@pytest.mark.parametrize("seed", range(15))
def test_masks_and_boxes_move_with_the_image(seed, tmp_path):
    shape = pixels(mask := Polygons.of([TRIANGLE]))
    Image.fromarray(shape.astype(np.uint8) * 255).convert("RGB").save(tmp_path / "a.png")
    settings = "INPUT.AFFINE.PROB 1 INPUT.AFFINE.DEGREES 180 INPUT.RANDOM_FLIP both INPUT.ZOOM (0.8,1.2)"
    cfg = tiny_config(
        f"{DETECTORS['htc']} {settings} MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION 14 INPUT.MIN_SIZE_TRAIN (120,)"
    )
    label = Annotation((20, 10, 70, 50), 0, mask=mask if seed % 2 else Runs.from_pixels(shape))
    views = build_mapper(cfg).labeled(Sample(str(tmp_path / "a.png"), 80, 60, (label,)), np.random.default_rng(seed))
    shown, labels = views.weak[0] > 160, views.weak_labels
    whole = mask_targets(labels, torch.tensor([0]), torch.tensor([[0.0, 0, 200, 200]]), 200)[0].bool()
    target = whole[: shown.shape[0], : shown.shape[1]]
    assert (target & shown).sum() / (target | shown).sum() > 0.85
    rows, columns = shown.nonzero().T
    x1, y1, x2, y2 = labels.gt_boxes.tensor[0].tolist()
    assert x1 - 2 <= columns.min() and columns.max() <= x2 + 2 and y1 - 2 <= rows.min() and rows.max() <= y2 + 2


def test_hundreds_of_masks_in_a_large_image_take_little_memory(tmp_path):
    Image.new("RGB", (2000, 1500)).save(tmp_path / "a.jpg")
    labels = []
    for at in range(600):
        x, y = at % 30 * 60, at // 30 * 70
        code = Polygons.of([[x, y, x + 50, y, x + 50, y + 50]]).encoded(1500, 2000)
        labels.append(Annotation((x, y, x + 50, y + 50), 0, mask=Runs(1500, 2000, code["counts"].decode())))
    mapper = build_mapper(tiny_config(f"{DETECTORS['htc']} MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION 14"))
    tracemalloc.start()
    views = mapper.labeled(Sample(str(tmp_path / "a.jpg"), 2000, 1500, tuple(labels)), np.random.default_rng(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # as bitmaps of the image's size they would take 1,800 MB
    assert views.weak_labels.gt_masks.float().mean((1, 2)).tolist() == pytest.approx([0.5] * 600, abs=0.05)


@pytest.mark.parametrize("stray", [[[0.2, 0.1, 0.9, 0.1, 0.2, 0.8]], {"size": [60, 80], "counts": [4800]}])
def test_a_mask_that_is_not_where_its_box_is_is_left_out(stray, tmp_path):
    dataset = read_labels(coco_file(tmp_path, [stray]))
    assert not dataset.samples[0].annotations[0].mask and "does not fit its box" in dataset.problems[0].message


@needs_shared
def test_cocos_own_masks_are_read_with_its_crowds(use_datasets):
    use_datasets(SHARED)
    truth = COCO(file := SHARED / "coco/annotations/instances_val2017.json")
    expected = sorted(truth.annToRLE(entry)["counts"] for entry in truth.anns.values())
    assert any(entry["iscrowd"] for entry in truth.anns.values())
    for dataset in (load_dataset("coco_2017_val", masks=True), read_labels(file)):
        masks = (pixels(label.mask, each.height, each.width) for each in dataset.samples for label in each.annotations)
        assert sorted(Runs.from_pixels(mask).counts.encode() for mask in masks) == expected
