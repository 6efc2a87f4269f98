"""Which checkpoint, network, data and settings a run's figures are of."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from detectron2.utils.events import EventStorage
from helpers import GUESSING, metrics, same_tensors, tiny_config

from cst_d2.datasets.generated import write_shapes
from cst_d2.engine.hooks import ProgressHook
from cst_d2.engine.jobs import evaluate_weights, train
from cst_d2.evaluation import diagnostics, evaluate
from cst_d2.report import evidence
from cst_d2.report.trainer import train_and_report

pytestmark = pytest.mark.usefixtures("shapes")


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr("cst_d2.report.trainer.write_report", lambda runs: None)
    return lambda settings: tiny_config(f"SEMISUPNET.BURN_UP_STEP 9 {settings}", "OUTPUT_DIR", tmp_path)


@pytest.fixture
def scored(monkeypatch):
    """A list of the APs to come, in the order of the evaluations and their networks."""
    values, score = [], evaluate.score
    monkeypatch.setattr(evaluate, "score", lambda *given: score(*given) | {"AP": float(values.pop(0))})
    return values


def read(file):
    return json.loads(file.read_text())


@pytest.mark.parametrize(("result", "default", "best"), [("best", "teacher2", (1, 40)), ("last", "teacher1", (2, 20))])
def test_the_best_network_chooses_the_checkpoint_unless_the_run_is_the_papers(result, default, best, config, scored):
    scored += [10, 40, 30, 20, 25, 35]
    folder = train_and_report(config(f"SOLVER.MAX_ITER 2 TEST.EVAL_PERIOD 1 TEST.RESULT {result}")).folder
    results, saved, shown = read(folder.results), torch.load(folder.best), read(folder.evidence)["validation"]
    assert [network for network in results if results[network].get("default")] == [default]
    assert (saved["step"], saved["AP"]) == (results[default]["step"], results[default]["AP"]) == best
    assert (shown["network"], shown["scores"]["AP"]) == (default, best[1]) and default in shown["examples"][0]


def test_a_resume_with_another_test_size_scores_the_best_checkpoint_again(config, scored):
    common = "SEMISUPNET.PAIRS 1 SEMISUPNET.DCR.ENABLED False TEST.RESULT best TEST.EVAL_PERIOD 1 SOLVER.MAX_ITER 2"
    scored += [84, 50]
    first = train(config(common))
    best = torch.load(first.folder.best)["model"]
    scored += [41, 30]
    again = train(config(f"{common} INPUT.MIN_SIZE_TEST 32"), resume=True)
    figures = read(again.folder.results)["teacher1"]
    assert (figures["step"], figures["AP"]) == (1, 41) and same_tensors(torch.load(again.folder.best)["model"], best)
    assert same_tensors(again.model.state_dict(), first.model.state_dict())

    scored += [30, 45]  # with unchanged settings, only the last step and the new one are scored
    train(config(f"{common} INPUT.MIN_SIZE_TEST 32 SOLVER.MAX_ITER 3"), resume=True)
    assert not scored and read(again.folder.results)["teacher1"]["AP"] == 45

    scored += [7]
    evaluate_weights(config(f"{common} MODEL.WEIGHTS {again.folder.best}"))
    assert read(again.folder.results)["teacher1"]["AP"] == 45
    assert read(again.folder.path / "eval" / "model_best" / "results.json")["teacher1"]["AP"] == 7


def test_training_images_help_to_set_the_thresholds_of_an_earlier_best_checkpoint(config, scored, monkeypatch):
    monkeypatch.setattr("cst_d2.engine.evaluation._STEPS_PER_SEARCH", 1)
    tune = evaluate.tune_thresholds

    def noting_images(dataset, detections, trained):
        return tune(dataset, detections, trained) | {"trained": len(set(trained.object_images))}

    monkeypatch.setattr(evaluate, "tune_thresholds", noting_images)
    scored += [84, 50, 84]
    settings = "SEMISUPNET.PAIRS 1 SEMISUPNET.DCR.ENABLED False TEST.RESULT best TEST.EVAL_PERIOD 1 SOLVER.MAX_ITER 2"
    folder = train_and_report(config(settings)).folder
    figures = read(folder.results)["teacher1"]
    assert (figures["step"], figures["trained"], figures["images"]) == (1, 2, 5)
    assert "teacher1" not in folder.log.read_text()


def test_each_test_set_is_scored_by_itself(config, tmp_path):
    cfg = config(f"{GUESSING} SOLVER.MAX_ITER 1 DATASETS.TEST ('coco_2017_val','coco_2017_train')")
    folder = train(cfg).folder
    val, other = (read(tmp_path / "inference" / name / "results.json") for name in cfg.DATASETS.TEST)
    assert (val["fused"]["images"], other["fused"]["images"]) == (5, 8) and val == read(folder.results)
    line = metrics(tmp_path)[1]
    assert val["fused"]["AP"] == line["fused/AP"] != line["coco_2017_train/fused/AP"] == other["fused"]["AP"]


def test_a_tiled_run_audits_and_shows_the_pseudo_labels_of_tiles(tmp_path, monkeypatch):
    data = [[str(write_shapes(tmp_path / name, 2, seed, size=192))] for seed, name in enumerate(("train", "val"))]
    settings = "INPUT.TILES.SIZE 96 INPUT.MAX_SIZE_TRAIN 96 SEMISUPNET.BURN_UP_STEP 0 SOLVER.MAX_ITER 1"
    settings += " SEMISUPNET.PAIRS 1 SEMISUPNET.DCR.ENABLED False"
    cfg = tiny_config(settings, "DATASETS.TRAIN", data[0], "DATASETS.TEST", data[1], "OUTPUT_DIR", tmp_path / "run")
    sizes, pseudo_label = {"audit": set(), "gallery": set()}, diagnostics.pseudo_label
    for use, module in (("audit", diagnostics), ("gallery", evidence)):

        def noting_size(cfg, model, image, use=use):
            sizes[use].add(image.shape[:2])
            return pseudo_label(cfg, model, image)

        monkeypatch.setattr(module, "pseudo_label", noting_size)
    monkeypatch.setattr("cst_d2.report.trainer.write_report", lambda runs: None)
    train_and_report(cfg)
    assert sizes == {"audit": {(96, 96)}, "gallery": {(96, 96)}}


def test_the_time_left_does_not_follow_a_slow_evaluation(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("cst_d2.engine.hooks.time", SimpleNamespace(monotonic=lambda: clock.now))
    cfg = tiny_config("SOLVER.MAX_ITER 10 SEMISUPNET.UNSUP_LOSS_WEIGHT 0")
    hook, trainer = (
        ProgressHook(),
        SimpleNamespace(start_iter=0, cfg=cfg, step=0, max_iter=10, data_seconds=0, log_due=True),
    )
    hook.trainer, trainer.device = trainer, torch.device("cpu")
    with EventStorage() as trainer.storage, ExitStack() as trainer.cleanup:
        hook.before_train()
        for step in (1, 2):
            hook.before_step()
            trainer.step, clock.now = step, clock.now + 3
            hook.after_step()
            clock.now += 600
    assert trainer.storage.latest()["eta_seconds"][0] == 8 * 3
