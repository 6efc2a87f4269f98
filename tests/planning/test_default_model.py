"""The frozen ViT through `train`, `--resume`, `--init`, `load` and export, with a tiny encoder from random weights."""

import json
import logging
import shutil
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import NARROW, TINY_DEFAULT, TINY_ENCODER, TINY_VIT, random_image, same_tensors, tiny_config
from untrained_runs import onnx_session

import cst_d2
from cst_d2.config.files import load_config
from cst_d2.datasets.generated import write_shapes
from cst_d2.evaluation.rescore import score_run
from cst_d2.export.run import export_run
from cst_d2.media.images import read_image
from cst_d2.modeling.build import build_detector
from cst_d2.modeling.sharing import StemCache
from cst_d2.planning.options import TrainOptions
from cst_d2.planning.start import choose_start
from cst_d2.planning.timing import Speed
from cst_d2.runs.weight_files import BACKBONE, Weights, read_file
from cst_d2.utils.errors import UserError

TINY = TINY_DEFAULT | {"INPUT.MAX_SIZE_TEST": 64, "SOLVER.AMP.ENABLED": False, "DATALOADER.NUM_WORKERS": 0}
TINY |= {"SEMISUPNET.VOTE_ZOOMS": (1.0, 0.75)}
SPEED = Speed(read=0, encode_view=0.1, learn=0.02, label=0.01, encode_whole=0.2, detect=0.01, cached_tiles=1000)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    return {name: write_shapes(root / name, 8, seed, size=64) for seed, name in enumerate(("labeled", "val"))}


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    settings = TINY | {"SOLVER.MAX_ITER": 40, "SEMISUPNET.BURN_UP_STEP": 34, "SOLVER.BASE_LR": 0.01}
    settings |= {"SEMISUPNET.BBOX_THRESHOLD": 0.1, "TEST.EVAL_PERIOD": 20, "SOLVER.CHECKPOINT_PERIOD": 36}
    return cst_d2.train(**data, labeled_count=6, out=tmp_path_factory.mktemp("run"), settings=settings)


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_it_learns_and_ends_with_a_verdict_in_the_log_and_the_report(run):
    assert load_config(run / "config.yaml").MODEL.DETECTOR == "LightGFL" and results(run)["teacher1"]["AP50"] > 5
    assert all("cst-d2 predict" in (run / name).read_text() for name in ("log.txt", "report.html"))


def test_eval_gives_the_scores_of_the_cached_validation_images(run, data):
    again = score_run(run, data["val"])
    assert {name: each["AP"] for name, each in again.items()} == {n: each["AP"] for n, each in results(run).items()}


def test_a_run_resumed_in_the_cycle_ends_bit_for_bit_the_same(run, tmp_path):
    shutil.copytree(run, copy := tmp_path / "run")
    (copy / "model_final.pth").unlink()
    assert read_file(copy / "model_previous.pth")["step"] == 36
    cst_d2.train(out=copy, resume=True)
    assert same_tensors(*(read_file(each / "model_final.pth")["model"] for each in (run, copy)))


def test_a_run_can_be_lengthened_with_other_test_settings(run, tmp_path):
    shutil.copytree(run, copy := tmp_path / "run")
    cst_d2.train(out=copy, resume=True, settings={"SOLVER.MAX_ITER": 41, "TEST.DETECTIONS_PER_IMAGE": 20})
    assert read_file(copy / "model_final.pth")["step"] == 41


def test_init_refuses_a_model_of_another_family_before_the_data_is_read(run, tmp_path):
    torch.save({"backbone.fpn_lateral2.weight": torch.ones(64)}, other := tmp_path / "other.pth")
    for init, model, held in ((run, "gfl", "holds a frozen_vit"), (other, "frozen_vit", "holds no frozen_vit")):
        with pytest.raises(UserError, match=held):
            cst_d2.train(labeled=tmp_path / "absent.json", init=init, model=model, out=tmp_path / "run")


@pytest.mark.parametrize(("name", "model"), [(TINY_ENCODER, "frozen_vit"), ("resnet18", "faster_rcnn")])
def test_a_vit_of_timms_as_init_is_the_default_detectors_encoder(name, model, monkeypatch):
    weights = Weights(f"timm://{name}", [{f"{BACKBONE}weight": torch.ones(1)}], timm_config={"architecture": name})
    monkeypatch.setattr("cst_d2.planning.start.read_weights", lambda _: weights)
    start = choose_start(TrainOptions(init=weights.source), {})
    assert start.model == model and start.settings.get("MODEL.BACKBONE.BODY", "resnet18") == name


def test_a_checkpoint_of_mmdetection_as_init_brings_its_own_model(tmp_path):
    state = {"neck.fpn_convs.0.conv.weight": torch.ones(1), "bbox_head.gfl_cls.weight": torch.ones(2, 1, 3, 3)}
    torch.save({"meta": {}, "state_dict": state}, tmp_path / "gfl.pth")
    start = choose_start(TrainOptions(init=tmp_path / "gfl.pth"), {})
    assert (start.model, start.preset) == ("gfl_r101", "paper")


def test_onnx_finds_what_load_finds_at_any_size(run, data, tmp_path, monkeypatch):
    monkeypatch.setattr("cst_d2.inference.encoding.reduced_dtype", lambda _: None)  # an export is in fp32
    monkeypatch.setattr("cst_d2.inference.encoding.EightBitLinears", nullcontext)
    detector = cst_d2.load(run, "teacher1", threshold=0.1)
    export_run(detector, "onnx", tmp_path / "model.onnx")
    session, image = (
        onnx_session(tmp_path / "model.onnx"),
        read_image(data["val"].parent / "val/0001.png"),
    )
    for pixels in (image, np.ascontiguousarray(image[:28]), np.ascontiguousarray(image[:, :25])):
        boxes, scores, classes = session.run(None, {"image": pixels})
        found, kept = detector.detect(pixels), scores >= 0.1
        assert len(found) and found.classes.tolist() == classes[kept].tolist()
        assert np.allclose(found.boxes, boxes[kept], atol=0.01) and np.allclose(found.scores, scores[kept], atol=1e-4)


def test_a_checkpoint_holds_one_encoder_in_half_precision_and_loses_nothing(run, data, tmp_path):
    settings = {"SOLVER.MAX_ITER": 1, "SOLVER.BASE_LR": 0, "DATALOADER.NUM_WORKERS": 0}
    state = read_file(
        cst_d2.train(**data, labeled_count=6, init=run, out=tmp_path, settings=settings) / "model_final.pth"
    )
    weights = [value for key, value in state["model"].items() if key.endswith("blocks_0.attn.qkv.weight")]
    assert len(weights) == 8 and {(each.dtype, each.data_ptr()) for each in weights} == {
        (torch.half, weights[0].data_ptr())
    }
    assert results(tmp_path)["teacher1"]["AP"] == pytest.approx(results(run)["teacher1"]["AP"], abs=0.5)


@pytest.mark.parametrize("source", ["run", "checkpoint alone", "export"])
def test_without_learning_a_run_from_init_detects_as_its_source_does(source, data, tmp_path):
    """The new data has another class order, and other sizes, from which other anchors would be planned."""
    short = ["SOLVER.MAX_ITER", 1, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0, "TEST.DETECTIONS_PER_IMAGE", 5]
    first = cst_d2.train(**data, preset="paper", out=tmp_path / "first", settings=[*NARROW, *short])
    init = shutil.copy(first / "model_best.pth", tmp_path) if source == "checkpoint alone" else first
    if source == "export":
        export_run(cst_d2.load(first), "detectron2", init := tmp_path / "export")
    larger, settings = write_shapes(tmp_path / "more", 3, 7, size=200), [*short, "SOLVER.BASE_LR", 0]
    coco = json.loads(larger.read_text())
    coco["categories"] = [
        each | {"name": other["name"]} for each, other in zip(coco["categories"], coco["categories"][::-1], strict=True)
    ]
    larger.write_text(json.dumps(coco))
    second = cst_d2.train(labeled=larger, val=data["val"], init=init, out=tmp_path / "second", settings=settings)
    before, after = (cst_d2.load(each, threshold=0, tile=0)(tmp_path / "more" / "0001.png") for each in (first, second))
    assert len(before) and torch.equal(before.pred_boxes.tensor, after.pred_boxes.tensor)


def test_minutes_set_the_length_and_bound_the_validation(data, tmp_path, monkeypatch, caplog):
    speed, planned = replace(SPEED, encode_whole=1.0), []
    monkeypatch.setattr("cst_d2.planning.pipeline.measure_speed", lambda *_: speed)
    monkeypatch.setattr("cst_d2.planning.pipeline.time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr("cst_d2.planning.pipeline._train", lambda cfg, *_: planned.append(cfg))
    val, images = write_shapes(tmp_path / "many", 50, 5, size=32), []
    for minutes in (3, 30):
        with caplog.at_level(logging.INFO):
            out = cst_d2.train(
                labeled=data["labeled"], val=val, minutes=minutes, out=tmp_path / str(minutes), settings=TINY
            )
        images.append(len(json.loads((out / "data" / "val.json").read_text())["images"]))
        assert 0.95 * 60 * minutes < speed.run_seconds(planned[-1], images[-1], 1) <= 60 * minutes
        assert f"about {minutes} minutes on this machine" in caplog.text
    assert images[0] < images[1] == 50


@pytest.mark.parametrize(("minutes", "method", "pairs"), [(3, None, 1), (3, "cst", 2), (30, None, 2)])
def test_too_few_minutes_go_to_the_labelled_images_unless_a_method_is_named(
    minutes, method, pairs, data, tmp_path, monkeypatch
):
    speed, planned = SPEED, []
    monkeypatch.setattr("cst_d2.planning.pipeline.measure_speed", lambda *_: speed)
    monkeypatch.setattr("cst_d2.planning.pipeline._train", lambda cfg, *_: planned.append(cfg.SEMISUPNET))
    cst_d2.train(**data, labeled_count=4, minutes=minutes, method=method, out=tmp_path, settings=TINY)
    assert (pairs, pairs - 1) == (planned[0].PAIRS, planned[0].UNSUP_LOSS_WEIGHT)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minutes": 0}, "above 0"),
        ({"minutes": 5, "settings": {"SOLVER.MAX_ITER": 9}}, "both give the length"),
        ({"settings": {"MODEL.RESNETS.DEPTH": 18}}, "no effect on frozen_vit"),
        ({"settings": {"MODEL.BACKBONE.BODY": "no_such_vit"}}, "one of timm's ViTs"),
        ({"settings": {"INPUT.BLEND_PROB": 0.5}}, "does not work on cached views"),
        ({"model": "frozen_vit", "preset": "paper"}, "small, medium, large"),
    ],
)
def test_a_wrong_option_is_refused_before_the_data_is_read(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        cst_d2.train(labeled=tmp_path / "absent.json", out=tmp_path / "run", **options)


@pytest.mark.parametrize("body", [TINY_ENCODER, "test_vit3", "eva02_tiny_patch14_224"])
def test_the_tokens_are_those_of_timms_own_forward(body):
    import timm

    detector = build_detector(tiny_config(f"{TINY_VIT} MODEL.BACKBONE.BODY {body}"))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stock = timm.create_model(body, dynamic_img_size=True).eval()
    stock.load_state_dict({key: each.half() if each.dim() > 1 else each for key, each in stock.state_dict().items()})
    side, patch = stock.patch_embed.img_size[0], stock.patch_embed.patch_size[0]
    images = torch.ones(1, 3, side * 16 // patch, side * 16 // patch)
    last = stock.forward_intermediates(images[..., :side, :side], 1, norm=True, intermediates_only=True)[0]
    tokens = detector.backbone.forward_frozen(images)["tokens"]
    assert tokens.shape[1] == 4 * last.shape[1] and torch.allclose(tokens[:, -last.shape[1] :], last, atol=1e-4)


def test_a_kept_box_is_the_weighted_mean_of_itself_and_its_weaker_neighbours():
    detector = build_detector(tiny_config(TINY_VIT))
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 8], [0, 0, 10, 9], [20, 0, 30, 9]], dtype=torch.float32)
    merged = detector.merge_boxes(
        torch.tensor([0]), boxes, torch.tensor([0.8, 0.5, 0.7, 0.6]), torch.tensor([0, 0, 1, 0])
    )
    assert merged[0].tolist() == pytest.approx([0, 0, 10, (0.8 * 10 + 0.5 * 0.8 * 8) / (0.8 + 0.5 * 0.8)])


def test_the_stem_cache_knows_images_by_content_and_keeps_within_its_room():
    detector, calls = build_detector(tiny_config(TINY_VIT)), []
    size = sum(each.nbytes for each in detector.stem([random_image()]).maps.values())
    detector.stem_cache = StemCache(2.5 * size / 1e6)
    detector.backbone.detail.register_forward_hook(lambda *_: calls.append(1))
    for seed in (0, 1, 2, 0, 1, 2):
        detector.stem([random_image(seed=seed)])
    assert len(calls) == 4
