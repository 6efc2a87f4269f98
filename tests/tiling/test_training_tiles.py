import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import TINY_ENCODER, tiny_config
from PIL import Image

import cst_d2
from cst_d2.data.build import build_mapper
from cst_d2.data.splits import TrainingData
from cst_d2.datasets.generated import write_shapes
from cst_d2.datasets.reading import read_labels
from cst_d2.media.images import read_image
from cst_d2.planning.plan import plan_run
from cst_d2.planning.selection import Selection
from cst_d2.structures.dataset import Annotation, Dataset, Sample
from cst_d2.structures.masks import Polygons
from cst_d2.tiling.cutting import TiledData, as_trained, random_tile
from cst_d2.tiling.sizes import labeled_sides, unlabeled_sides

TILED = "INPUT.MAX_SIZE_TRAIN 64 INPUT.TILES.LEARNED 128 INPUT.TILES.OBJECT_SIZES (0.1,0.15) INPUT.RANDOM_FLIP none"


def scene(width, height, *boxes, file="x.png"):
    return Sample(str(file), width, height, tuple(Annotation(box, 0) for box in boxes))


def planned(*samples, overrides=()):
    dataset = Dataset("x", ["a"], list(samples))
    selection = Selection(dataset, replace(dataset, samples=[]), dataset)
    return plan_run(selection, "small", "supervised", 1, ["MODEL.DEVICE", "cpu", *overrides], "frozen_vit").INPUT


def test_tiles_are_planned_where_the_objects_need_them_whatever_the_number_of_pixels():
    wide, strip = planned(scene(5000, 4000, (0, 0, 64, 64))), planned(scene(9000, 256, (0, 0, 64, 64)))
    for each in (wide, strip):
        assert 64 * each.MAX_SIZE_TEST / each.TILES.LEARNED == 32
    assert strip.CACHE.VIEW_SIZE == 160  # for tiles of 256×128 pixels, where the whole would have 512×15
    assert planned(scene(5000, 4000, (0, 0, 640, 640))).TILES.LEARNED == 5000
    assert planned(scene(5000, 4000, (0, 0, 64, 64), (0, 0, 3000, 3000))).TILES.LEARNED == 5000
    assert planned(scene(5000, 4000, (0, 0, 64, 64)), overrides=["INPUT.TILES.SIZE", 0]).MAX_SIZE_TEST == 512
    assert planned(scene(5000, 4000, (0, 0, 64, 64)), overrides=["INPUT.TILES.SIZE", 800]).MAX_SIZE_TEST == 384


def test_with_the_sizes_of_an_earlier_run_the_tiles_are_the_same():
    first = planned(wide := scene(5000, 2000, (0, 0, 64, 64)))
    sizes = [each for key in ("MIN_SIZE_TEST", "MAX_SIZE_TEST") for each in (f"INPUT.{key}", first[key])]
    assert planned(wide, overrides=sizes).TILES.LEARNED == first.TILES.LEARNED


def test_each_labelled_image_is_cut_by_the_size_of_its_own_objects():
    samples = [scene(1024, 900, (0, 0, side, side)) for side in (20, 40, 160)] + [scene(1024, 900), scene(190, 99)]
    assert labeled_sides(tiny_config(TILED), samples) == [128, 256, 1024, 128, 190]
    assert as_trained(tiny_config(), samples) == samples  # as with a paper's config


def test_the_labels_of_tiles_lie_on_their_objects_and_those_mostly_cut_off_are_ignored(tmp_path):
    boxes = [(10, 10, 30, 30), (124, 60, 144, 80), (600, 100, 620, 120)]
    image = np.zeros((128, 2048, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        cv2.fillConvexPoly(image, np.array([[x1, y1], [x2, y1], [x1, y2]]), (255, 255, 255))
    Image.fromarray(image).save(tmp_path / "x.png")
    labels = [Annotation(box, 0, mask=Polygons.of([np.take(box, [0, 1, 2, 1, 0, 3])])) for box in boxes]
    cfg = tiny_config(f"{TILED} MODEL.MASK_ON True MODEL.DETECTOR CascadeRCNN", "OUTPUT_DIR", tmp_path)
    tiled = TiledData(cfg, TrainingData(["a"], [Sample(str(tmp_path / "x.png"), 2048, 128, tuple(labels))], []))
    assert [len(tile.objects) for tile in tiled.data.labeled] == [2, 1, 1, 1, 0, 0, 0, 0]  # of 20 tiles
    with tiled.written():
        views = [build_mapper(cfg).read(each, np.random.default_rng(0)) for each in tiled.data.labeled]
    assert not (tmp_path / ".tiles").exists()
    assert views[0][1].gt_boxes.tensor.tolist() == [[5, 5, 15, 15], [62, 30, 64, 40]]
    assert views[0][1].gt_ignore.tolist() == [False, True] and not views[1][1].has("gt_ignore")
    for pixels, own in views[:3]:
        x1, y1, x2, y2 = own.gt_boxes.tensor[0].int().tolist()
        shown = cv2.resize(pixels[y1:y2, x1:x2, 0], own.gt_masks.shape[1:]) > 127
        assert (shown == own.gt_masks[0].numpy()).mean() > 0.85


def test_a_random_tile_shows_its_labels_and_marks_those_that_it_cuts_as_crowds():
    boxes = [(x, 40, x + 20, 60) for x in range(10, 1000, 50)]
    image = np.zeros((128, 1024, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    cfg, layouts = tiny_config(TILED), set()
    for number in range(12):
        tile, pixels = random_tile(cfg, scene(1024, 128, *boxes, file=f"{number}.png"), image)
        assert pixels.shape == (64, 64, 3) and tile.objects
        for label in tile.annotations:
            x1, y1, x2, y2 = label.box
            assert label.crowd == (x1 < 0 or x2 > 64)
            assert label.crowd or pixels[round(y1) : round(y2), round(x1) : round(x2)].mean() > 200
        layouts.add(tile.annotations)
    assert len(layouts) > 3 and any(label.crowd for labels in layouts for label in labels)
    small = scene(128, 128, boxes[0])
    assert random_tile(cfg, small, image[:, :128])[0] is small


@pytest.fixture(scope="module")
def shapes_data(tmp_path_factory):
    """A folder with four wide scenes and the labels of three, and the small pictures that they are made of."""
    root = tmp_path_factory.mktemp("wide")
    parts = read_labels(write_shapes(root / "parts", 48, 0, size=64)).samples
    images, labels = [], []
    for number in range(4):
        canvas = np.zeros((195, 259, 3), np.uint8)
        for slot, part in enumerate(parts[12 * number :][:12]):
            x, y = 64 * (slot % 4) + 3, 64 * (slot // 4) + 3
            canvas[y : y + 64, x : x + 64] = read_image(part.file)
            for each in part.objects:
                box = [each.box[0] + x, each.box[1] + y, *np.subtract(each.box[2:], each.box[:2]).tolist()]
                labels.append({"id": len(labels) + 1, "image_id": number, "category_id": 1, "bbox": box})
        Image.fromarray(canvas).save(root / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 259, "height": 195})
    for name, numbers in {"labeled": (0, 1), "val": (2,)}.items():
        content = {"images": [images[at] for at in numbers], "categories": [{"id": 1, "name": "shape"}]}
        content["annotations"] = [each for each in labels if each["image_id"] in numbers]
        (root / f"{name}.json").write_text(json.dumps(content))
    return root, parts


def test_unlabelled_wide_scenes_are_cut_up_and_close_ups_are_not(shapes_data, tmp_path):
    root, parts = shapes_data
    cfg, labeled = tiny_config("INPUT.TILES.LEARNED 64"), [(part, 64) for part in parts[:8]]
    for number in range(4):
        Image.open(parts[20 + number].file).resize((256, 256)).save(tmp_path / f"{number}.png")
    close = [scene(256, 256, file=tmp_path / f"{number}.png") for number in range(4)]
    wide = [scene(259, 195, file=root / f"{number}.png") for number in range(4)]
    assert unlabeled_sides(cfg, close, labeled) == [256] * 4 and unlabeled_sides(cfg, wide, labeled) == [64] * 4
    assert unlabeled_sides(cfg, wide, [*labeled, (close[0], 256)]) == [259] * 4  # as the labelled ones of that size


def test_a_run_on_large_images_trains_on_tiles_and_is_scored_on_whole_images(shapes_data, tmp_path):
    root, _ = shapes_data
    settings = {"MODEL.BACKBONE.BODY": TINY_ENCODER, "MODEL.WEIGHTS": "", "MODEL.FPN.OUT_CHANNELS": 16}
    settings |= {"INPUT.MAX_SIZE_TEST": 64, "SOLVER.AMP.ENABLED": False, "DATALOADER.NUM_WORKERS": 0}
    settings |= {"SOLVER.MAX_ITER": 40, "SEMISUPNET.BURN_UP_STEP": 38, "SOLVER.BASE_LR": 0.01, "TEST.EVAL_PERIOD": 0}
    data = {"labeled": root / "labeled.json", "val": root / "val.json", "unlabeled": root / "3.png"}
    run = cst_d2.train(**data, method="ut", out=tmp_path, settings=settings)
    results = json.loads((run / "results.json").read_text())["teacher1"]
    assert results["images"] == 1 and results["AP"] == cst_d2.evaluate(run, data["val"])["teacher1"]["AP"]
    assert results["AP50"] > 10 + cst_d2.evaluate(run, data["val"], tile=0)["teacher1"]["AP50"]
    assert json.loads((run / "split.json").read_text())["labeled"] == [str(root / "0.png"), str(root / "1.png")]
    assert "Cutting 3 large images" in (run / "log.txt").read_text() and not (run / ".tiles").exists()


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", ".png"), ("P", ".png"), ("L", ".tif")])
def test_a_large_image_that_is_converted_in_strips_has_the_same_pixels(mode, suffix, tmp_path, monkeypatch):
    noise, exif = np.random.default_rng(0).integers(256, size=(37, 20, 4), dtype=np.uint8), Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    Image.fromarray(noise).convert(mode).save(file := tmp_path / f"x{suffix}", exif=exif)
    whole = read_image(file)
    monkeypatch.setattr("cst_d2.media.images.STRIP_VALUES", 30)
    assert whole.shape == (20, 37, 3) and (read_image(file) == whole).all()
