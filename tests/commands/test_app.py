"""The commands, from a user's files to a deployed detector."""

import csv
import json
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import GUESSING, NARROW, ROOT, metrics, run_python, same_tensors
from PIL import Image

import cst_d2
from cst_d2 import CycleTrainer
from cst_d2.commands.app import main
from cst_d2.config.files import load_config
from cst_d2.datasets.generated import write_shapes
from cst_d2.datasets.reading import read_labels
from cst_d2.engine.jobs import train
from cst_d2.structures.dataset import as_arrays

CLASSES = ["=1+1", "<script>", "ไข่ พยาธิ"]
SMALL = [*NARROW, *GUESSING.split(), "SOLVER.BASE_LR", "0.002", "INPUT.MAX_SIZE_TEST", "64", "SOLVER.MAX_ITER", "4"]
SMALL += ["SEMISUPNET.BBOX_THRESHOLD", "0.2", "MODEL.RPN.POST_NMS_TOPK_TEST", "300", "MODEL.DEVICE", "cpu"]


def cli(*arguments):
    """Runs the command. Gives its error message, or None."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(sys, "argv", ["cst-d2", *map(str, arguments)])
        main()
    return stop.value.code or None


def read(file):
    return json.loads(file.read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "Données de l'été"
    for seed, (name, count) in enumerate({"train": 10, "val": 3, "pool": 4}.items()):
        coco = read(file := write_shapes(folder / name, count, seed, size=96))
        for category, label in zip(coco["categories"], CLASSES, strict=True):
            category["name"] = label
        file.write_text(json.dumps(coco))
    return folder


def train_command(data, out, *options, settings=()):
    return cli(
        "train", "--labeled", data / "train.json", "--out", out, "--preset", "paper", *options, *SMALL, *settings
    )


@pytest.fixture(scope="module")
def run(data):
    out = data.parent / "my run"
    assert train_command(data, out, "--unlabeled", data / "pool", "--val", data / "val.json") is None
    return out


def test_eval_repeats_the_runs_results_and_they_are_the_best_checkpoints(run, data, capsys):
    assert cli("eval", run, "--data", data / "val.json", "--json") is None
    printed, results = json.loads(capsys.readouterr().out), read(run / "results.json")
    assert [printed[name]["AP50"] for name in results] == [figures["AP50"] for figures in results.values()]
    best = max(line.get(f"{name}/AP", 0) for line in metrics(run) for name in results)
    assert (
        [own["AP"] for each in (printed, results) for own in each.values() if own.get("default")]
        == [best] * 2
        != [0, 0]
    )
    assert (run / "model_final.pth").exists()
    assert "&lt;script&gt;" in (page := (run / "report.html").read_text())
    assert "<script>" not in page


def test_eval_takes_the_labels_as_they_are_now_whatever_their_numbers(run, data, tmp_path, capsys):
    def score(coco):
        (tmp_path / "labels.json").write_text(json.dumps(coco))
        assert cli("eval", run, "--data", tmp_path / "labels.json", "--images", data, "--json") is None
        return json.loads(capsys.readouterr().out)["fused"]["AP50"]

    coco = read(data / "val.json")
    clean = score(coco)
    for number, label in enumerate(coco["annotations"]):
        label.update(id=number, category_id=3 - label["category_id"])
        del label["iscrowd"], label["area"]
    for category in coco["categories"]:
        category["id"] = 3 - category["id"]
    assert score(coco) == clean > 0
    for label in coco["annotations"]:
        label["bbox"] = [0, 0, 2, 2]
    assert score(coco) == 0


def test_eval_says_when_it_scores_training_images(run, data, caplog):
    assert cli("eval", run, "--data", data / "train.json") is None
    assert "trained on 10 of these 10 images" in caplog.text


def test_train_net_takes_the_saved_config_and_makes_the_same_run(run, tmp_path):
    train(load_config(run / "config.yaml", ["OUTPUT_DIR", tmp_path, "MODEL.DEVICE", "cpu"]))
    assert same_tensors(*(torch.load(folder / "model_final.pth")["model"] for folder in (run, tmp_path)))


def test_a_stopped_run_can_be_moved_and_resumed_but_not_changed_or_overwritten(run, data, tmp_path, monkeypatch):
    options, run_step = ("--unlabeled", data / "pool", "--val", data / "val.json"), CycleTrainer.run_step

    def stopping(self):
        run_step(self) if self.step < 3 else sys.exit("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(CycleTrainer, "run_step", stopping)
        assert train_command(data, tmp_path / "a", *options, "--resume") == "stopped"
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert "not empty. Go on with --resume" in train_command(data, moved, *options)
    assert "started with --method cst" in train_command(data, moved, *options, "--resume", "--method", "ut")
    assert train_command(data, moved, *options, "--resume") is None
    assert same_tensors(*(torch.load(folder / "model_final.pth")["model"] for folder in (run, moved)))
    assert "not empty" in train_command(data, data, "--resume")


def test_a_run_follows_its_data_to_another_place_but_takes_no_other_data(run, data, tmp_path, monkeypatch, caplog):
    def resume(root, pool="pool"):
        return train_command(root, tmp_path / "run", "--unlabeled", root / pool, "--val", root / "val.json", "--resume")

    def stopping(self):
        run_step(self) if self.step < 3 else sys.exit("stopped")

    run_step, first = CycleTrainer.run_step, shutil.copytree(data, tmp_path / "node1")
    (link := tmp_path / "link").symlink_to(first)
    with monkeypatch.context() as patch:
        patch.setattr(CycleTrainer, "run_step", stopping)
        assert resume(link) == "stopped"
        link.unlink()
        assert resume(first) == "stopped"
    lists = {file: file.read_bytes() for file in (tmp_path / "run" / "data").iterdir()}
    write_shapes(first / "namesakes", 4, 7, size=96), write_shapes(first / "more", 5, 2, size=96)
    (first / "pool").rename(first / "away")
    assert "namesakes/0001.png in place of" in resume(first, "namesakes")
    assert "more/0005.png, are new" in resume(first, "more")
    edited = shutil.copytree(data, tmp_path / "edited")
    (coco := read(data / "val.json"))["annotations"].pop()
    (edited / "val.json").write_text(json.dumps(coco))
    assert "its validation data would have other classes or labels" in resume(edited)
    assert all(file.read_bytes() == content for file, content in lists.items())

    shutil.rmtree(first)
    assert resume(data) is None and "Resuming after step 3" in caplog.text
    assert cli("eval", tmp_path / "run", "--data", data / "train.json") is None
    assert "trained on 10 of these 10 images" in caplog.text
    assert same_tensors(*(torch.load(folder / "model_final.pth")["model"] for folder in (run, tmp_path / "run")))


def test_one_switch_trains_the_baseline_on_the_same_images(data, tmp_path):
    for method in ("supervised", "ut"):
        assert train_command(data, tmp_path / method, "--method", method, "--labeled-count", 3) is None
    assert read(tmp_path / "ut" / "split.json")["labeled"] == read(tmp_path / "supervised" / "split.json")["labeled"]
    assert read(tmp_path / "ut" / "split.json")["unlabeled_images"] == 10 - 2 - 3
    assert not any("loss/unlabeled" in line for line in metrics(tmp_path / "supervised"))
    assert list(read(tmp_path / "ut" / "results.json")) == ["teacher1"]


def test_init_takes_a_detector_for_other_classes(run, tmp_path, caplog):
    write_shapes(tmp_path / "train", 5, seed=9, size=64)
    assert train_command(tmp_path, tmp_path / "run", "--init", run) is None
    assert "start anew: roi_heads.box_predictor.cls_score.weight" in caplog.text


def test_mistakes_are_one_message_and_leave_nothing_in_the_way(data, tmp_path):
    out = tmp_path / "run"
    assert "needs unlabelled images" in train_command(data, out, "--method", "cst")
    assert "between 1 and 8" in train_command(data, out, "--labeled-count", 9)
    assert "nowhere does not exist" in train_command(data, out, "--unlabeled", tmp_path / "nowhere")
    assert "no setting named SOLVER.LR" in train_command(data, out, settings=["SOLVER.LR", 1])
    assert "DATASETS.TEST cannot be set" in train_command(data, out, settings=["DATASETS.TEST", "()"])
    assert "gone.pth does not exist" in train_command(data, out, settings=["MODEL.WEIGHTS", "gone.pth"])
    assert "not a run's folder" in cli("predict", tmp_path, data, "--out", tmp_path / "p")
    assert train_command(data, out) is None


def test_predictions_in_every_format_agree_and_read_back(run, data, tmp_path, caplog):
    inputs, out = shutil.copytree(data / "pool", tmp_path / "in" / "images"), tmp_path / "out"
    Image.open(inputs / "0001.png").resize((300, 200)).save(inputs / "0001.JPG")
    (inputs / "broken.png").write_bytes(b"not a picture")
    formats = ["--format", "coco", "--format", "yolo", "--format", "csv"]
    assert (
        cli("predict", run, inputs.parent, data / "val" / "0001.png", "--out", out, *formats, "--threshold", 0.1)
        is None
    )
    assert "broken.png" in caplog.text
    assert len(list((out / "pictures").rglob("*.jpg"))) == 6

    detector = cst_d2.load(run, threshold=0.1)
    for labels in (out / "predictions.json", out / "data.yaml"):
        dataset = read_labels(labels)
        assert (dataset.classes, len(dataset.samples)) == (CLASSES, 6)
        for sample in dataset.samples:
            found, (boxes, classes) = detector(sample.file), as_arrays(sample.annotations)
            assert classes.tolist() == found.pred_classes.tolist() != []
            np.testing.assert_allclose(boxes, found.pred_boxes.tensor, atol=0.02)
    with (out / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(read(out / "predictions.json")["annotations"])
    assert {row["class"] for row in rows} == {"'=1+1", *CLASSES[1:]}

    assert "not empty" in cli("predict", run, inputs, "--out", out)
    assert cli("train", "--labeled", out / "data.yaml", "--out", tmp_path / "next", "--preset", "paper", *SMALL) is None


@pytest.mark.parametrize("network", ["teacher1", "fused"])
def test_the_default_threshold_is_the_networks_own(network, run, data):
    detector, threshold = cst_d2.load(run, network), read(run / "results.json")[network]["threshold"]
    everything = cst_d2.load(run, network, threshold=0)(data / "val" / "0001.png")
    assert detector.threshold == threshold
    reaches_threshold = everything.scores >= torch.from_numpy(detector.thresholds)[everything.pred_classes]
    assert len(detector(data / "val" / "0001.png")) == reaches_threshold.sum() < len(everything)


def test_a_rotated_photo_gets_the_boxes_of_the_upright_one(run, data, tmp_path):
    upright, exif = Image.open(data / "val" / "0001.png").resize((150, 90)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    detector = cst_d2.load(run, threshold=0)
    found = detector(tmp_path / "phone.png")
    assert found.image_size == (90, 150)
    assert torch.equal(found.pred_boxes.tensor, detector(np.asarray(upright)).pred_boxes.tensor)


def test_predict_in_a_process_of_its_own_prints_no_warning_of_a_library(run, data, tmp_path):
    script = "from cst_d2.commands.app import main; main()"
    done = run_python("-c", script, "predict", run, data / "val", "--out", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "nanobind" not in done.stderr and "Warning" not in done.stderr and "triton not" not in done.stderr


def test_the_demo_ends_with_scores_and_a_picture(tmp_path, monkeypatch):
    monkeypatch.setattr("cst_d2.planning.demo_data._IMAGE_COUNTS", {"labeled": 4, "unlabeled": 2, "val": 2})
    settings = ["SOLVER.MAX_ITER", 2, "INPUT.MAX_SIZE_TEST", 64, "MODEL.WEIGHTS", "", "INPUT.CACHE.FIRST_VIEWS", 1]
    monkeypatch.setattr("cst_d2.planning.demo._SETTINGS", settings)
    assert cli("demo", "--out", tmp_path) is None
    assert list(read(tmp_path / "results.json")) == ["teacher1", "teacher2", "fused", "supervised"]
    assert np.asarray(Image.open(tmp_path / "detections.png")).any()


@pytest.mark.parametrize("command", ["help", "check", "report", "demo"])
def test_without_detectron2_only_the_commands_that_need_it_ask_for_it(command, run, data, tmp_path):
    arguments = {
        "help": ["--help"],
        "check": ["check", data / "val.json", "--json"],
        "report": ["report", run, "--out", tmp_path / "page.html"],
        "demo": ["demo"],
    }[command]
    bare = "import sys; sys.modules.update(torch=None, detectron2=None); from cst_d2.commands.app import main; main()"
    done = run_python("-c", bare, *arguments, cwd=ROOT)
    assert done.returncode == (command == "demo"), done.stderr
    assert (done.stderr.count("\n"), "cst-d2 setup" in done.stderr) == (command == "demo",) * 2
    if command == "check":
        assert list(json.loads(done.stdout)["boxes_per_class"]) == CLASSES
