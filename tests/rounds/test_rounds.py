"""A miniature of the egg paper's system."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from helpers import GUESSING, NARROW, ROOT, same_tensors
from typer.testing import CliRunner

import cst_d2
from cst_d2.commands.app import app
from cst_d2.config.schedule import epochs_to_steps, uses_unlabeled
from cst_d2.datasets.generated import write_shapes
from cst_d2.ensemble.ensemble import EGGS
from cst_d2.planning.description import describe_duration
from cst_d2.planning.timing import Speed
from cst_d2.pseudo_masks.corners import Corners
from cst_d2.rounds import duration, members, pipeline, stages
from cst_d2.rounds.data import read_images
from cst_d2.rounds.members import MemberPlan
from cst_d2.rounds.pipeline import run_rounds
from cst_d2.rounds.settings import load_settings
from cst_d2.runs.weight_files import read_weights
from cst_d2.utils.errors import UserError

SMALL = """
    MODEL.DEVICE cpu  SOLVER.MAX_ITER 2  TEST.EVAL_PERIOD 0  SOLVER.PROBE_PERIOD 0  TEST.DETECTIONS_PER_IMAGE 50
    INPUT.MAX_SIZE_TEST 64  MODEL.DENSE.NUM_CONVS 1  MODEL.ROI_MASK_HEAD.CONV_DIM 8
    MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION 4
"""
SETTINGS = [*NARROW, *GUESSING.split(), *SMALL.split()]
STAGES = [
    "masks/labeled",
    *(
        "round0/gfl",
        "round0/predictions/gfl",
        "round0/htc",
        "round0/predictions/htc",
        "round0/ensemble",
        "round0/masks",
    ),
    *("round1/gfl", "round1/predictions/gfl", "round1/htc", "round1/predictions/htc", "round1/ensemble"),
]


def settings_in(root, *more):
    data = {"LABELED": str(root / "labeled.json"), "UNLABELED": str(root / "pool"), "HOLD_OUT": 0.25}
    config = {
        "DATA": data,
        "ROUNDS": 1,
        "MASK_MODEL": "ellipse",
        "MEMBERS": {"gfl": {"PRESET": "paper", "METHOD": "cst"}, "htc": {"PRESET": "paper"}},
        "FINE_TUNE": {"LENGTH": 2},
        "FUSION": {"FALLBACK": "htc"},
    }
    (root / "rounds.yaml").write_text(yaml.safe_dump(config))
    return load_settings(root / "rounds.yaml", [*SETTINGS, *more])


def read(file):
    return json.loads(file.read_text())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("rounds")
    write_shapes(root / "labeled", 8, 0, size=64), write_shapes(root / "pool", 3, 1, size=64)
    run_rounds(settings_in(root), root / "run")
    return root


@pytest.fixture
def copy(finished, tmp_path):
    """The run and its data, in another place."""
    return shutil.copytree(finished, tmp_path / "moved")


@pytest.fixture
def worked(monkeypatch):
    """The stages whose work was started. `worked.stop` kills each once, when it is all but marked as done."""

    class Worked(list):
        stop = False

    def watched(self, name, inputs, work):
        def noted(folder):
            first = name not in names
            names.append(name)
            work(folder)
            if names.stop and first:
                raise KeyboardInterrupt

        return run(self, name, inputs, noted)

    names, run = Worked(), stages.Stages.run
    monkeypatch.setattr(stages.Stages, "run", watched)
    monkeypatch.setattr(members, "gflops", lambda detector: 1.0)  # these three only take time
    monkeypatch.setattr("cst_d2.report.trainer.write_report", lambda runs: None)
    monkeypatch.setattr(pipeline, "write_report", lambda runs: None)
    return names


def test_the_best_round_is_the_result_and_can_be_used(finished, tmp_path):
    run, command = (
        finished / "run",
        lambda *words: CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False),
    )
    summary, results = read(run / "rounds.json"), read(run / "results.json")
    by_round = [max(figures["AP"] for figures in each["scores"].values()) for each in summary["rounds"]]
    [default] = [name for name, figures in results.items() if figures.get("default")]
    assert summary["images"] == {"labeled": 6, "unlabeled": 3, "val": 2}
    assert len(by_round) == 2 and results[default]["AP"] == max(by_round) == by_round[summary["result"]] > 0

    scored = json.loads(command("eval", run, "--data", run / "data" / "val.json", "--json").stdout)
    assert {name: pytest.approx(own["AP"], abs=0.01) for name, own in scored.items()} == {
        name: own["AP"] for name, own in results.items()
    }
    assert scored[default]["default"]
    command("predict", run, finished / "pool", "--network", "fused", "--out", tmp_path / "out")
    labelled = read(run / f"round{summary['result']}" / "ensemble" / "pseudo_labels.json")["annotations"]
    predicted = read(tmp_path / "out" / "predictions.json")["annotations"]
    assert [pytest.approx(each["bbox"], abs=0.02) for each in predicted] == [each["bbox"] for each in labelled] != []
    assert cst_d2.load(run, "htc", threshold=0)(finished / "pool" / "0001.png").has("pred_masks")
    with pytest.raises(UserError, match="Name a member"):
        command("export", run, "--network", "fused", "--format", "onnx", "--out", tmp_path / "model.onnx")

    last = run / f"round{summary['result']}"
    command("fuse", last / "gfl", last / "htc", "--data", run / "data" / "val.json", "--out", tmp_path / "fused.json")
    again = json.loads(command("score", tmp_path / "fused.json", "--data", run / "data" / "val.json", "--json").stdout)
    assert again["AP"] == pytest.approx(results["fused"]["AP"], abs=0.01)

    page = (run / "report.html").read_text()
    for part in ("Table I", "Figure 3", "AP by round", "per class and size", "Boxes per image", "data:image/jpeg"):
        assert part in page
    assert f"<td>{results['fused']['mIoU']:.3f}</td>" in page


def test_a_member_is_fine_tuned_on_the_ensembles_boxes_with_masks_and_never_on_the_validation_images(finished):
    tuned = finished / "run" / "round1" / "htc"
    made, used = read(finished / "run/round0/ensemble/pseudo_labels.json"), read(tuned / "data" / "model_labeled.json")
    assert [pytest.approx(each["bbox"]) for each in used["annotations"]] == [a["bbox"] for a in made["annotations"]]
    assert all(each["segmentation"] for each in used["annotations"])
    held = {image["file_name"] for image in read(finished / "run" / "data" / "val.json")["images"]}
    assert (
        held.isdisjoint(read(tuned / "split.json")["labeled"])
        and read(tuned / "split.json")["model_labeled_images"] == 3
    )
    config = yaml.safe_load((tuned / "config.yaml").read_text())
    assert config["MODEL"]["WEIGHTS"].endswith("round0/htc/model_best.pth") and config["SOLVER"]["MAX_ITER"] == 4


def test_stopped_in_every_stage_it_repeats_no_finished_one(finished, tmp_path, worked):
    worked.stop = True
    for _ in STAGES:
        with pytest.raises(KeyboardInterrupt):
            run_rounds(settings_in(finished), tmp_path / "run")
    run_rounds(settings_in(finished), tmp_path / "run")
    assert worked == [name for name in STAGES for _ in range(2)]
    for name in ("gfl", "htc"):
        weights = (read_weights(str(root / "run/round1" / name / "model_final.pth")) for root in (finished, tmp_path))
        assert same_tensors(*(each.networks[0] for each in weights))


def test_a_stage_is_redone_if_and_only_if_its_inputs_changed(copy, worked):
    run = copy / "run"
    first = read(run / "results.json")
    run_rounds(settings_in(copy, "SOLVER.CHECKPOINT_PERIOD", "7"), run)
    assert worked == []
    run_rounds(settings_in(copy, "FUSION.THRESHOLD", "999e-3", "FUSION.FALLBACK", "gfl"), run)
    assert worked == STAGES[5:]
    worked.clear()
    run_rounds(settings_in(copy), run)  # what was superseded comes back
    assert worked == [] and read(run / "results.json") == first
    shutil.copy(copy / "pool" / "0001.png", copy / "pool" / "0002.png")
    run_rounds(settings_in(copy, "ROUNDS", "0"), run)
    assert worked == [name for name in STAGES[1:6] if name != "round0/htc"]  # only GFL trains on the unlabelled images
    assert not list(run.glob("round1/**/*.json")) and list(run.glob("superseded/round1-htc-*/model_final.pth"))
    worked.clear()
    run_rounds(settings_in(copy, "ROUNDS", "0", "MEMBERS.gfl.SETTINGS.TEST.FUSION_IOU", "0.1"), run)
    assert worked == ["round0/gfl", "round0/predictions/gfl", "round0/ensemble"]  # though its weights are the same


def test_with_corners_the_members_learn_from_the_moved_boxes(copy, worked, monkeypatch):
    segmenter = SimpleNamespace(mask_boxes=lambda _, boxes: boxes + np.tile(boxes[:, 2:] - boxes[:, :2], 2) / 16)
    monkeypatch.setattr("cst_d2.rounds.pipeline.Sam2", lambda _: segmenter)
    monkeypatch.setattr(Corners, "fit", lambda *given: Corners([[0] * 4] * given[2], [0.5] * given[2]))
    run_rounds(replace(settings_in(copy), corners=True), run := copy / "run")
    assert worked == ["round0/ensemble.corners", *STAGES[6:]]
    plain, moved = (
        np.array([each["bbox"] for each in read(run / "round0" / name / "pseudo_labels.json")["annotations"]])
        for name in ("ensemble", "ensemble.corners")
    )
    assert moved[:, :2] == pytest.approx(plain[:, :2] + plain[:, 2:] / 32, abs=0.01)


def test_a_later_round_that_is_worse_is_not_the_result(copy, worked):
    for number, ap in enumerate((60, 50)):
        (analysis := read(file := copy / f"run/round{number}/ensemble/analysis.json"))["scores"]["fused"]["AP"] = ap
        file.write_text(json.dumps(analysis))
    run_rounds(settings_in(copy), copy / "run")
    assert read(copy / "run" / "results.json")["fused"]["round"] == 0
    assert cst_d2.load(copy / "run", "htc").folder.path == copy / "run" / "round0" / "htc"


def test_trained_on_the_validation_images_a_round_has_no_scores(copy, caplog):
    run_rounds(settings_in(copy, "FINE_TUNE.WITH_VALIDATION", "True"), run := copy / "run")
    summary = read(run / "rounds.json")
    assert summary["result"] == 1 and [bool(each["scores"]) for each in summary["rounds"]] == [True, False]
    assert len(read(run / "round1" / "htc" / "split.json")["labeled"]) == 8
    assert not [*run.glob("results.json"), *run.glob("round1/*/results.json")]
    assert "trained on the validation images" in (run / "report.html").read_text()
    CliRunner().invoke(app, ["eval", str(run), "--data", str(run / "data" / "val.json")])
    assert "trained on 2 of these 2 images" in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("FUSION.IUO 0.5", "no setting named FUSION.IUO"),
        ("CORNERS True", "needs a SAM 2 model"),
        ("ROUNDS two", "ROUNDS takes a value like 1"),
        ("MEMBERS.tood.WEIGHT 2", "no setting named MEMBERS.tood.WEIGHT"),
        ("DATA labels.json", "DATA takes further keys"),
        ("DATA.VAL ${HOME}/v.json", r"missing:\n.*\$\{HOME\}/v.json"),
        ("FUSION.FALLBACK tood", "one of the MEMBERS"),
        ("MEMBERS.gfl.MODEL yolo", "MEMBERS.gfl.MODEL must be one of"),
        ("MEMBERS.gfl.WEIGHT -1", "weights must be zero or more"),
        ("MEMBERS.htc.SETTINGS.SOLVER.RATE 1", "no setting named SOLVER.RATE"),
        ("FINE_TUNE.SETTINGS.SOLVER.BASE_LR fast", "SOLVER.BASE_LR takes a value"),
        ("MEMBERS.gfl.SETTINGS.MODEL.MASK_ON True", "has no mask head"),
        ("SOLVER.MAX_ITER None", "SOLVER.MAX_ITER takes a value"),
        ("SEMISUPNET.BURN_UP_STEP 2", "member gfl fills its 2 steps"),
        ("DATASETS.TEST x", "cannot be set"),
        ("DATA.UNLABELED nowhere", "Data is missing"),
    ],
)
def test_a_mistake_stops_it_before_anything_is_written(finished, tmp_path, worked, words, message):
    with pytest.raises(UserError, match=message):
        run_rounds(settings_in(finished, *words.split()), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_gpus_that_are_not_there_are_refused_before_anything_is_written(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    del (settings := settings_in(finished)).settings["MODEL.DEVICE"]
    with pytest.raises(UserError, match=r"MODEL\.DEVICE cpu"):
        run_rounds(settings, tmp_path / "run", 8)
    assert not (tmp_path / "run").exists()


def test_names_that_yaml_reads_as_numbers_or_dates_are_names(tmp_path):
    (tmp_path / "rounds.yaml").write_text("{MEMBERS: {1: {MODEL: gfl}}, DATA: {LABELED: 2020-01-01, VAL: 2021}}")
    settings = load_settings(tmp_path / "rounds.yaml", ["MEMBERS.1.WEIGHT", "2"])
    assert (settings.members["1"].weight, settings.data.labeled, settings.data.val) == (2, "2020-01-01", "2021")


def test_a_folder_of_other_files_is_refused(finished):
    with pytest.raises(UserError, match="not empty"):
        run_rounds(settings_in(finished), finished / "pool")


def test_the_papers_config_has_the_papers_ensemble_and_schedule(finished):
    data = ["DATA.LABELED", str(finished / "labeled.json"), "DATA.UNLABELED", str(finished / "pool")]
    settings = load_settings(ROOT / "configs/eggs/rounds.yaml", [*data, "MEMBERS.gfl_r101.METHOD", "cst"])
    assert settings.rounds == 3 and settings.ensemble() == replace(EGGS, weights=[1] * 5, fallback=0)
    images = read_images(settings)
    for name in settings.members:
        cfg = MemberPlan(name, settings, images, 2).config(tuning=True)
        assert (cfg.SOLVER.EPOCHS, cfg.SOLVER.EPOCH_STEPS) == (5, (3, 4))
        epochs_to_steps(cfg, 1600)
        assert (cfg.SOLVER.MAX_ITER, uses_unlabeled(cfg)) == (500, name == "gfl_r101")
    first = MemberPlan("gfl_r101", settings, images, 2)
    assert first.config(tuning=False).SEMISUPNET.BURN_UP_STEP == 3  # of ten epochs of one step
    assert "SOLVER.IMG_PER_PASS" not in first.inputs(tuning=False)["settings"]
    assert list(load_settings(ROOT / "configs/quick/rounds.yaml").members) == ["gfl", "cascade", "htc"]


def test_the_expected_time_is_stated_first_and_leaves_out_finished_trainings(copy, monkeypatch, caplog):
    speed = Speed(read=0, encode_view=0, learn=1, label=0, encode_whole=30, detect=30)
    monkeypatch.setattr(duration, "measure_speed", lambda *_: speed)
    monkeypatch.setattr(Speed, "run_seconds", lambda _, cfg, *__: 60 * cfg.SOLVER.MAX_ITER)
    monkeypatch.setattr(pipeline._Pipeline, "run", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_rounds(settings_in(copy, "ROUNDS", "7"), copy / "run")
    # Six further rounds of two members, at 4 steps. Each predicts 5 images, with two teachers and with one.
    minutes = 6 * (2 * 4 + 5 * 1.5 + 5 * 1)
    assert f"Trainings to do: 12. Expected time: {describe_duration(60 * minutes)}." in caplog.text
