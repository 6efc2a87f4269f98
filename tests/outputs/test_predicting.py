"""`load`, `predict` and `eval` give one answer."""

import ctypes
import json
import shutil
from pathlib import Path
from unittest import mock

import cv2
import pytest
import torch
import yaml
from helpers import ROOT
from PIL import Image
from typer.testing import CliRunner
from untrained_runs import CLASSES, CROWDED, PIXELS, write_results, write_run

import cst_d2
from cst_d2.commands.app import app
from cst_d2.datasets.reading import list_splits
from cst_d2.ensemble.ensemble import Ensemble
from cst_d2.evaluation.rescore import score_run
from cst_d2.evaluation.score_file import score_file
from cst_d2.inference.fuse_files import fuse_files
from cst_d2.outputs.predict import predict_files
from cst_d2.utils.errors import UserError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_results(run := write_run(tmp_path_factory.mktemp("crowded") / "run", CROWDED["faster_rcnn"]), "teacher2")
    return run


@pytest.fixture(scope="module")
def detector(folder):
    return cst_d2.load(folder)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "photos" / "1.png")
    return tmp_path / "photos"


def one_label(folder):
    """Write a COCO file with one box in the folder's 1.png."""
    content = {
        "images": [{"id": 1, "file_name": "1.png", "width": 64, "height": 64}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES)],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 0, "bbox": [8, 8, 20, 20]}],
    }
    (folder / "labels.json").write_text(json.dumps(content))
    return folder / "labels.json"


def test_an_ensemble_keeps_all_boxes_of_a_crowded_image(folder, tmp_path):
    summary = {"members": [{"name": "only"}], "fusion": {"iou": 0.95}, "rounds": [{"threshold": 0}], "result": 0}
    (tmp_path / "rounds.json").write_text(json.dumps(summary | {"classes": CLASSES}))
    shutil.copytree(folder, tmp_path / "round0" / "only")
    assert len(cst_d2.load(tmp_path)(PIXELS)) == len(cst_d2.load(tmp_path, "only", threshold=0)(PIXELS)) > 100


@pytest.mark.parametrize(("cap", "floor"), [(3, 0.3), (120, 0)])
def test_a_number_of_boxes_that_the_user_asked_for_is_kept(cap, floor, tmp_path):
    settings = f"{CROWDED['faster_rcnn']} MODEL.ROI_HEADS.SCORE_THRESH_TEST {floor} TEST.DETECTIONS_PER_IMAGE {cap}"
    assert len(cst_d2.load(write_run(tmp_path / "run", settings), threshold=0)(PIXELS)) == cap


def test_a_number_of_proposals_that_the_user_asked_for_is_kept(tmp_path):
    run = write_run(tmp_path / "run", f"{CROWDED['faster_rcnn']} MODEL.RPN.POST_NMS_TOPK_TEST 20")
    assert 0 < len(cst_d2.load(run, threshold=0)(PIXELS)) <= 20 * len(CLASSES)


def test_eval_scores_what_predict_writes_at_the_runs_own_threshold(folder, detector, photos, tmp_path):
    everything = cst_d2.load(folder, threshold=0)
    predict_files(everything, [photos], tmp_path / "out", ["coco"], pictures=False)
    coco = json.loads((tmp_path / "out" / "predictions.json").read_text())
    boxes = [entry for entry in coco["annotations"] if min(entry["bbox"][2:]) > 2]
    coco["annotations"] = boxes[:20] + boxes[-20:]
    (labels := photos / "labels.json").write_text(json.dumps(coco))

    figures = score_run(folder, labels)["teacher2"]
    right = 40 * figures["recall"]
    assert (figures["threshold"], figures["default"]) == (0.5, True) and 20 <= right < 40
    assert figures["precision"] == pytest.approx(right / len(detector(PIXELS)))
    assert figures["tuned_F1"] > figures["F1"] and figures["tuned_threshold"] != 0.5
    written = score_file(tmp_path / "out" / "predictions.json", labels, threshold=0.5)
    assert [written[key] for key in ("AP", "F1")] == pytest.approx([figures[key] for key in ("AP", "F1")])


def test_the_default_network_is_the_marked_one_or_else_teacher1(tmp_path):
    folder = write_run(tmp_path / "run")
    for mark, expected in {"fused": ("fused", 0.4), None: ("teacher1", 0.6)}.items():
        write_results(folder, mark)
        assert (cst_d2.load(folder).network, cst_d2.load(folder).threshold) == expected


def test_a_note_added_to_the_results_does_not_stop_a_run_from_loading(folder, tmp_path):
    file = shutil.copytree(folder, tmp_path / "run") / "results.json"
    file.write_text(json.dumps({"note": "for the paper"} | json.loads(file.read_text())))
    assert cst_d2.load(file.parent).network == "teacher2"


def test_a_list_of_images_gives_a_list_on_the_chosen_device(folder, photos):
    detector = cst_d2.load(folder, device=torch.device("cpu"))
    first, second = detector([photos / "1.png", PIXELS])
    assert len(first) and torch.equal(first.scores, second.scores) and detector([]) == []
    with pytest.raises(UserError, match="not a Tensor"):
        detector(torch.zeros(3, 8, 8))
    with pytest.raises(UserError, match="cpu or cuda"):
        cst_d2.load(folder, device="tpu")


def test_predict_reads_a_named_file_of_any_suffix_and_never_its_own_output(detector, photos, tmp_path):
    def predicted(inputs, out):
        predict_files(detector, inputs, out, ["coco"], pictures=out.name == "first")
        return [image["file_name"] for image in json.loads((out / "predictions.json").read_text())["images"]]

    assert predicted([photos], first := photos / "first") == ["1.png"]
    assert predicted([photos], tmp_path / "second") == ["1.png"]
    assert predicted([photos / "1.png", first, first / "pictures" / "1.jpg"], tmp_path / "third") == ["1.png"]
    assert predicted([(photos / "1.png").rename(photos / "scan.0001")], tmp_path / "fourth") == ["scan.0001"]


def test_a_predict_that_reads_nothing_leaves_its_folder_free(detector, photos, tmp_path):
    (photos / "1.png").write_text("broken")
    with pytest.raises(UserError, match="None of the images"):
        predict_files(detector, [photos], tmp_path / "out", ["csv"], pictures=False)
    assert not (tmp_path / "out").exists()


def test_yolo_output_has_the_splits_that_ultralytics_needs_but_no_validation_set_of_ours(detector, photos, tmp_path):
    predict_files(detector, [photos], out := tmp_path / "out", ["yolo"], pictures=False)
    content = yaml.safe_load((out / "data.yaml").read_text())
    assert all((out / content[split] / "1.png").is_file() for split in ("train", "val"))
    assert list(content["names"].values()) == CLASSES and list_splits(out / "data.yaml") == ["train"]


def test_the_library_leaves_the_hosts_allocator_and_opencvs_threads_alone(folder, photos, tmp_path):
    thread_count = cv2.getNumThreads()
    with mock.patch("ctypes.CDLL", wraps=ctypes.CDLL) as open_library:
        cst_d2.predict(folder, photos, out=tmp_path / "out")
        cst_d2.evaluate(folder, one_label(photos))
    assert mock.call(None) not in open_library.mock_calls  # the C library, whose `mallopt` only the commands call
    assert cv2.getNumThreads() == thread_count


def test_the_command_prints_the_packages_version():
    name, version = CliRunner().invoke(app, ["--version"]).stdout.split()
    assert name == "cst-d2" and f'version = "{version}"' in (ROOT / "pyproject.toml").read_text()


def test_the_output_of_predict_is_no_truth_to_score_against_wherever_it_is_copied(folder, detector, photos, tmp_path):
    out = cst_d2.predict(detector, photos, out=tmp_path / "out")
    copy = shutil.copy(out / "predictions.json", photos / "labels.json")
    with pytest.raises(UserError, match="model-labelled and unchanged"):
        cst_d2.evaluate(folder, copy)
    with pytest.raises(UserError, match="model-labelled and unchanged"):
        cst_d2.score(out / "predictions.json", copy)


def test_score_says_that_the_output_of_predict_is_cut_at_its_threshold(folder, photos, tmp_path, caplog):
    labels = one_label(photos)
    out = cst_d2.predict(cst_d2.load(folder, threshold=0.02), photos, out=tmp_path / "out", pictures=False)
    figures = cst_d2.score(out / "predictions.json", labels)
    assert figures["cut_at"] == 0.02 and "cst-d2 eval" in figures["AP_note"] and figures["AP_note"] in caplog.text


def test_the_output_of_predict_is_never_joined_to_namesakes_in_silence(detector, tmp_path, caplog):
    outputs = {}
    for name, pixels in {"train": PIXELS, "test": PIXELS[::-1], "val": PIXELS, "monday": PIXELS[:, ::-1]}.items():
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray(pixels).save(folder / "1.png")
        one_label(folder)
        outputs[name] = predict_files(detector, [folder], tmp_path / f"of_{name}", pictures=False) / "predictions.json"

    def joined(predictions, split):
        caplog.clear()
        return score_file(predictions, tmp_path / "data" / split / "labels.json")["boxes"] > 0

    assert joined(outputs["train"], "train") and "differ" not in caplog.text
    assert joined(outputs["train"], "val") and "differ" not in caplog.text  # the very same image
    assert joined(outputs["monday"], "test") and "the two files differ" in caplog.text
    for predictions in (outputs["train"], Path(shutil.copy(outputs["train"], tmp_path / "moved.json"))):
        with pytest.raises(UserError, match="in another split"):
            joined(predictions, "test")
        with pytest.raises(UserError, match="in another split"):
            fuse_files([outputs["test"], predictions], tmp_path / "fused.json", Ensemble())

    train = tmp_path / "data" / "train"
    fuse_files([outputs["train"]], tmp_path / "of_file.json", Ensemble())
    fuse_files([outputs["train"]], tmp_path / "on_data.json", Ensemble(), data=train / "labels.json")
    fuse_files([detector.folder.path], tmp_path / "of_run.json", Ensemble(), images=train)
    for name in ("of_file.json", "on_data.json", "of_run.json"):
        assert joined(tmp_path / name, "train")
        with pytest.raises(UserError, match="in another split"):
            joined(tmp_path / name, "test")
