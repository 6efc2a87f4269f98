import json

import numpy as np
import pytest
from helpers import NARROW, ROOT, metrics
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from untrained_runs import onnx_session

from cst_d2.commands.train import Model
from cst_d2.config.files import load_config
from cst_d2.config.models import MODELS
from cst_d2.config.schedule import epochs_to_steps
from cst_d2.datasets.generated import write_shapes
from cst_d2.datasets.reading import read_labels
from cst_d2.engine.jobs import train
from cst_d2.evaluation.scores import score
from cst_d2.export.run import export_run
from cst_d2.inference.run import TrainedRun
from cst_d2.media.images import read_image
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.cost import gflops, trainable_parameters
from cst_d2.outputs.predict import predict_files
from cst_d2.planning.models import model_config
from cst_d2.planning.options import TrainOptions
from cst_d2.planning.pipeline import train_on_files
from cst_d2.structures.detections import Detections
from cst_d2.utils.errors import UserError

TABLE_I = {
    "gfl_r101": (52_334_448, 215.69),
    "tood_r101": (53_235_371, 179.85),
    "cascade_hrnet": (74_709_247, 312.83),
    "htc_hrnet": (82_717_472, 470.47),
    "htc_x101": (139_829_372, 629.3),
}
SHORT = [
    "MODEL.RESNETS.DEPTH",
    "50",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "False",
    "MODEL.ROI_MASK_HEAD.CONV_DIM",
    "8",
    "INPUT.MAX_SIZE_TEST",
    "64",
    "SOLVER.MAX_ITER",
    "3",
    "SEMISUPNET.BURN_UP_STEP",
    "2",
    "TEST.EVAL_PERIOD",
    "0",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    "0.001",
    "SEMISUPNET.BBOX_THRESHOLD",
    "0.001",
    "SEMISUPNET.UNSURE_THRESHOLD",
    "0.001",
    "TEST.DETECTIONS_PER_IMAGE",
    "20",
]


@pytest.fixture(scope="module")
def outlined(tmp_path_factory):
    """Generated shapes, each with its box as its mask."""
    file = write_shapes(tmp_path_factory.mktemp("outlined") / "shapes", 10, 0, size=64)
    content = json.loads(file.read_text())
    for entry in content["annotations"]:
        x, y, w, h = entry["bbox"]
        entry |= {"segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]], "area": w * h, "iscrowd": 0}
    file.write_text(json.dumps(content | {"info": {}}))
    return file


def test_the_command_offers_every_model():
    assert [each.value for each in Model] == [*MODELS]


@pytest.mark.parametrize("name", MODELS)
def test_the_listed_sizes_are_those_of_the_networks_and_of_table_i(name, monkeypatch):
    for draw in ("normal_", "uniform_"):  # random weights only take time
        monkeypatch.setattr(f"torch.Tensor.{draw}", lambda tensor, *_, **__: tensor.zero_())
    cfg = model_config(name, "small")
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 11
    detector = build_detector(cfg, fast=False)
    counted = trainable_parameters(detector), round(gflops(detector), 2), detector.has_masks
    assert counted == tuple(MODELS[name].description().values())[:3], "update cst_d2/config/models.py"
    if name in TABLE_I:
        assert counted[:2] == (TABLE_I[name][0], pytest.approx(TABLE_I[name][1], rel=0.01))


def test_the_egg_schedule_in_steps():
    for given, expected in ((0, (5850, (4095, 4680, 5265), 585)), (100, (100, (70, 80, 90), 10))):
        epochs_to_steps(cfg := load_config(ROOT / "configs/eggs/gfl_r101.yaml", ["SOLVER.MAX_ITER", given]), 9350)
        assert expected == (cfg.SOLVER.MAX_ITER, cfg.SOLVER.STEPS, cfg.TEST.EVAL_PERIOD)


def test_an_egg_config_trains_by_epochs_alone_or_in_the_cycle(outlined, tmp_path):
    data = ["DATASETS.TRAIN", (str(outlined),), "DATASETS.TEST", (), "DATALOADER.RANDOM_DATA_SEED_PATH", ""]
    cycle = "SEMISUPNET.UNSUP_LOSS_WEIGHT 1 SEMISUPNET.BURN_UP_STEP 1 DATALOADER.SUP_PERCENT 40 SOLVER.EPOCHS 1"
    settings = [*NARROW, *data, *cycle.split(), "MODEL.RESNETS.DEPTH", 50, "MODEL.RESNETS.NUM_GROUPS", 2]
    train(load_config(ROOT / "configs/eggs/htc_x101.yaml", [*settings, "OUTPUT_DIR", tmp_path]))
    first, last = metrics(tmp_path)
    assert first["student1/labeled/loss_mask_stage3"] > 0 and last["iteration"] == 2 and "loss/unlabeled" in last


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("gfl", "MODEL.RESNETS.DEFORM_ON_PER_STAGE [False,False,False,True]"),
        ("tood", "MODEL.DENSE.DEFORMABLE_CONVS 1 MODEL.DENSE.IN_FEATURES ['p3','p4']"),
        ("htc", "MODEL.BACKBONE.NAME build_pyramid MODEL.BACKBONE.NECK hrfpn"),
    ],
)
def test_from_training_to_an_export_that_finds_the_same(model, more, outlined, tmp_path):
    options = TrainOptions(labeled=outlined, model=model, preset="small", labeled_count=4)
    train_on_files(options, tmp_path / "run", overrides=[*NARROW, *SHORT, *more.split(), "SOLVER.BASE_LR", 0.02])
    run = TrainedRun(tmp_path / "run", "teacher1", threshold=0, tile=0)
    assert ("mask_AP" in run.folder.results.read_text()) == (model == "htc")
    with pytest.raises(UserError, match="Stock Detectron2 cannot build"):
        export_run(run, "detectron2", tmp_path / "stock")
    export_run(run, "onnx", tmp_path / "model.onnx")
    session = onnx_session(tmp_path / "model.onnx")
    image = read_image(next(outlined.parent.rglob("*.png")))
    for pixels in (image, np.asarray(Image.fromarray(image).resize((150, 70)))):
        expected, (boxes, scores, classes, *masks) = run.detect(pixels), session.run(None, {"image": pixels})
        assert scores == pytest.approx(expected.scores, abs=1e-4) and len(scores)
        nearest = np.abs(expected.boxes[:, None] - boxes).sum(2) + (expected.classes[:, None] != classes)
        assert np.median(nearest.min(1)) < 0.05  # equal scores may come in either order
        assert not masks or np.median(np.abs(masks[0][nearest.argmin(1)] * 255 - expected.masks)) < 1


def test_mask_ap_is_pycocotools_on_the_written_predictions(outlined, tmp_path):
    dataset, rng, found = read_labels(outlined), np.random.default_rng(0), {}
    for sample in dataset.samples:
        boxes = np.array([label.box for label in sample.objects]) + rng.uniform(-1, 1, (len(sample.objects), 4))
        grids = (255 * (rng.random((len(boxes), 6, 6)) < 0.85)).astype(np.uint8)
        classes = np.array([label.category for label in sample.objects])
        found[read_image(sample.file).tobytes()] = Detections(boxes.clip(0, 64), rng.random(len(boxes)), classes, grids)

    class Run:
        classes, network, threshold = dataset.classes, "teacher1", 0
        networks, thresholds = [network], np.zeros(len(classes))

        def detect_batch(self, images):
            return [found[image.tobytes()] for image in images]

    predict_files(Run(), [outlined.parent], tmp_path, ["coco"], pictures=True)
    written, truth = json.loads((tmp_path / "predictions.json").read_text())["annotations"], COCO(outlined)
    ids, names = sorted(truth.imgs), sorted(truth.cats)
    assert all(entry["area"] == coco.area(entry["segmentation"]) for entry in written)
    results = [
        entry | {"image_id": ids[entry["image_id"] - 1], "category_id": names[entry["category_id"] - 1]}
        for entry in written
    ]
    scorer = COCOeval(truth, truth.loadRes(results), "segm")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    figures = score(dataset, list(found.values()))
    assert 5 < figures["mask_AP"] < figures["AP"]
    assert [figures["mask_AP"], figures["mask_AP50"]] == pytest.approx(100 * scorer.stats[:2])


def test_a_mask_model_without_masks_finds_boxes_and_can_later_gain_masks(outlined, tmp_path, caplog):
    plain = write_shapes(tmp_path / "plain", 6, 0, size=64)
    train_on_files(
        TrainOptions(labeled=plain, model="htc", preset="small"), tmp_path / "a", overrides=[*NARROW, *SHORT]
    )
    assert "No labelled object has a mask" in caplog.text
    image = np.zeros((30, 40, 3), np.uint8)
    assert not TrainedRun(tmp_path / "a", threshold=0)(image).has("pred_masks")
    train_on_files(
        TrainOptions(labeled=outlined, init=str(tmp_path / "a")), tmp_path / "b", overrides=[*NARROW, *SHORT]
    )
    found = TrainedRun(tmp_path / "b", threshold=0)(image)
    assert found.pred_masks.to_bitmasks(found.pred_boxes, 30, 40).tensor.shape == (len(found), 30, 40)
