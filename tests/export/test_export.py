"""Exports against the teacher that they were made from."""

import json
import re
import shutil
from unittest.mock import ANY

import numpy as np
import onnx
import pytest
import yaml
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from helpers import DETECTORS, ROOT, random_image, run_python
from PIL import Image
from torch.nn.functional import adaptive_avg_pool2d
from untrained_runs import CLASSES, CROWDED, PIXELS, onnx_session, write_results, write_run

from cst_d2.data.images import read_image  # the name that docs/export.md gives
from cst_d2.export import onnx_resize
from cst_d2.export.run import FORMATS, export_run, load_for_export
from cst_d2.inference.run import TrainedRun
from cst_d2.media.images import scaled_size
from cst_d2.tiling.detecting import DetectorInput
from cst_d2.utils.errors import UserError

# Landscape and shrunk; portrait and enlarged; so long that the limit on the long side decides.
IMAGES = [random_image(*size).permute(1, 2, 0).numpy() for size in [(217, 333), (75, 50), (101, 610)]]
RESNET_18 = "MODEL.RESNETS.DEPTH 18 MODEL.RESNETS.STEM_OUT_CHANNELS 64 MODEL.RESNETS.RES2_OUT_CHANNELS 64"
STOCK_PREDICTOR = """
import sys
sys.modules["cst_d2"] = None  # importing it fails
import numpy as np
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor

cfg = get_cfg()
cfg.merge_from_file(sys.argv[1])
predictor = DefaultPredictor(cfg)
for name, bgr in np.load("images.npz").items():
    found = predictor(bgr)["instances"].to("cpu")
    np.savez(name, found.pred_boxes.tensor, found.scores, found.pred_classes)
"""


def make_run(folder, settings="", network="teacher2", threshold=0.0):
    sizes = "INPUT.MIN_SIZE_TEST 120 INPUT.MAX_SIZE_TEST 250 TEST.DETECTIONS_PER_IMAGE 20"
    return TrainedRun(write_run(folder, f"{sizes} {settings}"), network, threshold)


def assert_own_detections(run, image, boxes, scores, classes):
    wanted = run.predictor(np.ascontiguousarray(image), run.network)[run.network]
    assert len(wanted) > 1
    np.testing.assert_array_equal(classes, wanted.classes)
    np.testing.assert_allclose(scores, wanted.scores, atol=5e-5, rtol=0)
    np.testing.assert_allclose(boxes, wanted.boxes, atol=1e-2, rtol=0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("export") / "run", "MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.1", threshold=0.6)


def test_stock_detectron2_gives_the_teachers_detections(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = export_run(run, "detectron2", (tmp_path / "new" / "ünï code").relative_to(tmp_path))
    assert sorted(files) == sorted(files[0].parent.iterdir())
    _, config, classes = (file.resolve() for file in files)
    assert json.loads(classes.read_text()) == {"classes": CLASSES, "threshold": 0.6, "thresholds": [0.6] * 3}
    assert yaml.safe_load(config.read_text()).keys() == {"VERSION", "MODEL", "INPUT", "TEST"}

    (elsewhere := tmp_path / "elsewhere").mkdir()
    np.savez(elsewhere / "images.npz", *(image[..., ::-1] for image in IMAGES))
    result = run_python("-c", STOCK_PREDICTOR, config, cwd=elsewhere)
    assert result.returncode == 0, result.stderr
    for index, image in enumerate(IMAGES):
        assert_own_detections(run, image, *np.load(elsewhere / f"arr_{index}.npz").values())


@pytest.mark.parametrize(
    "settings",
    [
        # Anchors for every level of the pooler, and a cap that lets all of them through.
        "MODEL.ANCHOR_GENERATOR.SIZES [[16],[64],[128],[256],[512]] INPUT.MIN_SIZE_TEST 480 INPUT.MAX_SIZE_TEST 700 "
        "MODEL.RPN.PRE_NMS_TOPK_TEST 8 MODEL.RPN.POST_NMS_TOPK_TEST 40 TEST.DETECTIONS_PER_IMAGE 200",
        f"{RESNET_18} INPUT.FORMAT RGB "
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG True MODEL.ROI_BOX_HEAD.POOLER_TYPE ROIAlign INPUT.MIN_SIZE_TEST 0 "
        "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO 2 MODEL.FPN.OUT_CHANNELS 64 MODEL.FPN.NORM GN",
    ],
    ids=["r50-bgr", "r18-rgb-variants"],
)
def test_onnx_is_written_in_silence_and_gives_the_teachers_detections(settings, tmp_path, capfd, recwarn):
    run = make_run(tmp_path / "run", settings)
    (file,) = export_run(run, "onnx", tmp_path / "model.onnx")
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list
    session = onnx_session(file)
    for image in IMAGES:
        assert_own_detections(run, image, *session.run(None, {"image": image}))


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """A run that takes everything for background, and its ONNX file."""
    folder = tmp_path_factory.mktemp("blind")
    run = make_run(folder / "run", "MODEL.PROPOSAL_GENERATOR.MIN_SIZE 4", threshold=0.6)
    predictor = run.teachers[1].roi_heads.box_predictor
    predictor.cls_score.weight.zero_()
    predictor.cls_score.bias[-1] = 20
    return run, *export_run(run, "onnx", folder / "new" / "model.onnx")


def test_onnx_gives_empty_arrays_without_detections_or_proposals(blind):
    run, file = blind
    session = onnx_session(file)
    for image in (IMAGES[0], IMAGES[2][:1]):  # one row is too thin for any proposal
        assert len(run.predictor(image, run.network)[run.network]) == 0
        assert [output.shape for output in session.run(None, {"image": image})] == [(0, 4), (0,), (0,)]


def test_onnx_is_standard_and_describes_itself(blind):
    model = onnx.load(blind[1])
    assert [value.name for value in model.graph.input] == ["image"]
    about = {entry.key: entry.value for entry in model.metadata_props}
    assert about.pop("channel_order") == "RGB"
    assert {key: json.loads(value) for key, value in about.items()} == {
        "classes": CLASSES,
        "threshold": 0.6,
        "thresholds": [0.6] * 3,
        "resize": {"in_graph": True, "filter": "bilinear", "short_side": 120, "max_side": 250},
        "tiles": {"size": -1, "learned": 0, "object_sizes": ANY, "short_side": 120, "max_side": 250},
    }
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    inner = onnx.shape_inference.infer_shapes(model).graph.value_info
    types = {onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type) for value in inner}
    assert types == {"FLOAT", "INT64", "BOOL"}


@pytest.mark.parametrize(("short", "longest"), [(32, 32), (25, 42)])
def test_the_graph_scales_images_as_predict_does_also_where_a_side_ends_in_a_half(short, longest):
    sizes = [(side, other) for side in (10, 50, 64, 84) for other in range(3, 130, 2)]
    for size in sizes + [size[::-1] for size in sizes[::9]]:
        image = random_image(*size).permute(1, 2, 0)
        wanted = DetectorInput(image.numpy(), scaled_size(*size, short, longest)).scaled()
        batch = image.float()[None]
        resized = onnx_resize.resize(batch, onnx_resize.scaled_size_of(batch, short, longest))
        np.testing.assert_array_equal(resized[0], wanted)


@pytest.mark.parametrize("detector", CROWDED)
def test_onnx_loses_nothing_to_the_caps(detector, tmp_path):
    run = TrainedRun(write_run(tmp_path / "run", CROWDED[detector]), threshold=0)
    assert export_run(run, "onnx", tmp_path / "model.onnx") == [tmp_path / "model.onnx"]
    _, scores, _ = onnx_session(tmp_path / "model.onnx").run(None, {"image": PIXELS})
    assert len(scores) > 100
    np.testing.assert_allclose(scores, run.detect(PIXELS).scores, atol=5e-5, rtol=0)


def test_onnx_compares_unclipped_boxes_in_nms_if_the_detector_does(tmp_path):
    settings = f"{DETECTORS['gfl']} MODEL.DENSE.IN_FEATURES ['p3'] MODEL.DENSE.CLIP_BEFORE_NMS False"
    settings += " MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.001 TEST.DETECTIONS_PER_IMAGE 99"
    run = make_run(tmp_path / "run", settings)
    (file,) = export_run(run, "onnx", tmp_path / "model.onnx")
    _, scores, _ = onnx_session(file).run(None, {"image": PIXELS})
    np.testing.assert_allclose(scores, run.detect(PIXELS).scores, atol=1e-6, rtol=0)
    run.detectors[0].clips_before_nms = True
    assert len(run.detect(PIXELS)) != len(scores)


def test_stock_detectron2_loses_nothing_to_the_caps(tmp_path):
    run, cfg = TrainedRun(write_run(tmp_path / "run", CROWDED["faster_rcnn"]), threshold=0), get_cfg()
    cfg.merge_from_file(str(export_run(run, "detectron2", tmp_path / "stock")[1]))
    scores = DefaultPredictor(cfg)(PIXELS[..., ::-1])["instances"].scores.numpy()
    assert len(scores) > 100
    np.testing.assert_allclose(scores, run.detect(PIXELS).scores, atol=5e-5, rtol=0)


def test_the_documented_call_reads_images_as_predict_does(tmp_path):
    code, names = re.search(r"(import cv2\n.*?)session = ", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1], {}
    exec(code.replace("import onnxruntime\n", ""), names)
    deep = np.random.default_rng(0).integers(900, 4000, (40, 60, 3), dtype=np.uint16)
    hot, exif = deep[..., 0].copy(), Image.Exif()
    hot[5, 5], exif[0x0112] = 65535, 6
    Image.fromarray(deep[..., 0]).save(tmp_path / "grey.tif")
    Image.fromarray(hot).save(tmp_path / "hot pixel.png")
    names["cv2"].imwrite(str(tmp_path / "colour.png"), deep)
    Image.fromarray(deep[..., 0] / np.float32(7)).save(tmp_path / "float.tif")
    Image.fromarray(PIXELS).save(tmp_path / "turned.jpg", exif=exif)
    Image.fromarray(np.dstack([PIXELS, PIXELS[..., 0]])).save(tmp_path / "transparent.png")
    for file in tmp_path.iterdir():
        np.testing.assert_array_equal(names["read_image"](str(file)), read_image(file), file.name)


def test_an_export_takes_the_default_network_but_for_detectron2_the_better_teacher_of_a_fusion(run, tmp_path, caplog):
    folder = shutil.copytree(run.folder.path, tmp_path / "run")
    write_results(folder, default="fused")
    with caplog.at_level("INFO", "cst_d2"):
        chosen = load_for_export(folder, None, "detectron2")
    assert (chosen.network, chosen.threshold) == ("teacher2", 0.5) and "Exporting teacher2" in caplog.text
    assert [load_for_export(folder, name).network for name in ("teacher1", None)] == ["teacher1", "fused"]


@pytest.mark.parametrize("format", FORMATS)
def test_nothing_is_overwritten(run, format, tmp_path):
    folder = shutil.copytree(run.folder.path, tmp_path / "run")
    (folder / "link").symlink_to("nowhere")
    before = {file: file.lstat().st_mtime_ns for file in folder.iterdir()}
    for target in (folder, folder / "model_final.pth", folder / "link"):
        with pytest.raises(UserError, match="already exists"):
            export_run(run, format, target)
    assert {file: file.lstat().st_mtime_ns for file in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "operator"),
    [("cummax", lambda image: image.cummax(0)[0]), ("adaptive", lambda image: adaptive_avg_pool2d(image.float(), 5))],
)
def test_an_operator_that_onnx_lacks_is_named_in_one_line(name, operator, run, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("cst_d2.export.onnx_graph._Network.forward", lambda self, image, size: (operator(image),) * 3)
    with pytest.raises(UserError, match=rf"ONNX lacks: .*{name}.*\Z"):
        export_run(run, "onnx", tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_a_fusion_for_detectron2_and_an_unknown_format_are_refused(run, tmp_path):
    with pytest.raises(UserError, match="holds one detector"):
        export_run(TrainedRun(run.folder.path, "fused", 0.5), "detectron2", tmp_path / "out")
    with pytest.raises(UserError, match="detectron2 or onnx"):
        export_run(run, "tflite", tmp_path / "out")
    assert not any(tmp_path.iterdir())
