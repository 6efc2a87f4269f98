"""The warning about teachers that label too few objects."""

from statistics import fmean

import pytest
from helpers import TINY_VIT, liven, metrics, same_tensors, tiny_config

from cst_d2.data.samples import readable
from cst_d2.engine.jobs import build_trainer, train
from cst_d2.engine.starvation import StarvationWatch, matching_threshold
from cst_d2.evaluation.diagnostics import pseudo_label

pytestmark = pytest.mark.usefixtures("shapes")
ONE_PAIR = "SEMISUPNET.PAIRS 1 SEMISUPNET.DCR.ENABLED False DATASETS.TEST () SOLVER.IMG_PER_BATCH_LABEL 4"


def config(folder, settings=""):
    return tiny_config(f"{ONE_PAIR} INPUT.MAX_SIZE_TRAIN 64 {settings}", "OUTPUT_DIR", folder)


def objects_per_image(trainer):
    return fmean(len(sample.objects) for sample in trainer.data.labeled)


def test_a_starved_run_says_so_and_trains_as_it_would_unwatched(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("cst_d2.engine.starvation._JUDGED_STEPS", 1)
    settings = "SEMISUPNET.BBOX_THRESHOLD 0.9 SOLVER.MAX_ITER 5"
    watched = train(config(tmp_path / "watched", settings))
    lines = metrics(tmp_path / "watched")
    assert [line.get("pseudo/starved") for line in lines] == [None, None, 1, 1, 1]
    assert lines[2]["boxes_per_image/labeled"] == objects_per_image(watched)
    assert (
        f"step 3: an unlabelled image gets 0.00 pseudo-labels, and a labelled one has {objects_per_image(watched):.2f}"
        in caplog.text
    )
    assert f"BBOX_THRESHOLD from 0.9: {lines[2]['pseudo/matching_threshold']:.2g} would match" in caplog.text

    monkeypatch.setattr(StarvationWatch, "judge", lambda *_: {})
    unwatched = train(config(tmp_path / "unwatched", settings))
    assert same_tensors(watched.model.state_dict(), unwatched.model.state_dict())


@pytest.mark.parametrize(
    "settings",
    [
        "SEMISUPNET.BBOX_THRESHOLD 0.01",
        "SEMISUPNET.BBOX_THRESHOLD 0.01 SEMISUPNET.CLASS_QUOTA 0.1",
        f"{TINY_VIT} SEMISUPNET.BBOX_THRESHOLD 0.001 SEMISUPNET.CLASS_QUOTA 0.1",
    ],
    ids=["paper", "quota", "cached"],
)
def test_a_run_with_enough_boxes_is_silent_though_its_quota_labels_few(settings, tmp_path, caplog):
    train(config(tmp_path, settings))
    assert metrics(tmp_path)[-1]["pseudo/starved"] == 0
    assert "starved" not in caplog.text


def test_the_matching_threshold_gives_as_many_pseudo_labels_as_there_are_objects(tmp_path):
    trainer = build_trainer(config(tmp_path, "TEST.DETECTIONS_PER_IMAGE 20"))
    teacher = liven(trainer.model.teachers[0])
    unlabeled = trainer.data.unlabeled
    trainer.model.labeler.threshold = matching_threshold(trainer.cfg, teacher, unlabeled, 2.5) - 1e-7
    counts = [len(pseudo_label(trainer.cfg, trainer.model, image)[0]) for _, image in readable(unlabeled)]
    assert fmean(counts) == 2.5
    assert matching_threshold(trainer.cfg, teacher, unlabeled, 21) == 0


@pytest.mark.parametrize(
    ("pseudo_labels", "with_unsure", "warned_steps"),
    [(2.0, 2.0, []), (1.9, 1.9, [200, 1000, 4200, 5000]), (0.4, 3.0, []), (0.0, 3.0, [200, 1000, 4200, 5000])],
)
def test_the_warning_comes_below_half_and_ever_more_seldom(pseudo_labels, with_unsure, warned_steps, tmp_path):
    trainer = build_trainer(config(tmp_path, "SOLVER.MAX_ITER 5000 SOLVER.LOG_PERIOD 100"))
    watch = StarvationWatch(trainer.cfg, trainer.model.teachers[0], trainer.data)
    means = {"pseudo/per_image": pseudo_labels, "boxes_per_image/unlabeled": with_unsure, "boxes_per_image/labeled": 4}
    figures = {step: watch.judge(step, means) for step in range(100, 5001, 100)}
    assert [step for step in figures if "pseudo/matching_threshold" in figures[step]] == warned_steps
